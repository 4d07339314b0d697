//! Descriptors, in a process that is not ours.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};

use crate::Errno;

/// Moves a new descriptor off 0, 1 and 2. A program that was started with those closed still prints
/// to them, or puts `/dev/null` there later.
pub fn above_standard(fd: OwnedFd) -> Result<OwnedFd, Errno> {
    const FIRST: i32 = libc::STDERR_FILENO + 1;

    if fd.as_raw_fd() >= FIRST {
        return Ok(fd);
    }
    match fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(FIRST)) {
        // SAFETY: the call has just made it, so nothing else owns it.
        Ok(moved) => Ok(unsafe { OwnedFd::from_raw_fd(moved) }),
        // The limit is 3 or less.
        Err(Errno::EINVAL) => Err(Errno::EMFILE),
        Err(errno) => Err(errno),
    }
}

/// A descriptor of the [`Keeper`](crate::Keeper)'s table, which is closed without the C library.
///
/// A preloaded library that replaces `close`, `read`, `write`, `fcntl` or `poll` knows only one table.
/// `librspreload.so` would take our number for the program's rsocket of the same number, and read or
/// close that. So such calls on a private descriptor must be bare system calls.
pub struct PrivateFd(ManuallyDrop<OwnedFd>);

impl From<OwnedFd> for PrivateFd {
    fn from(fd: OwnedFd) -> Self {
        Self(ManuallyDrop::new(fd))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor, and the `OwnedFd` is never dropped.
        unsafe { libc::syscall(libc::SYS_close, self.0.as_raw_fd()) };
    }
}
