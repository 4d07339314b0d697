//! Copies that the kernel makes, so that a bad address is an error and not a signal.

use std::os::fd::{AsFd, AsRawFd};

use ibvrs_core::Errno;
use nix::fcntl::OFlag;

/// A range of addresses, laid out as an `iovec`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Span {
    pub address: usize,
    pub length: usize,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// `process_vm_writev` or `process_vm_readv`, with one remote span. Returns how much was copied.
///
/// # Safety
///
/// The spans that are written may be written.
pub unsafe fn process_vm(
    thread: u32,
    direction: Direction,
    local: *const [Span],
    remote: *const Span,
) -> Result<usize, Errno> {
    let call = match direction {
        Direction::ToPeer => libc::process_vm_writev,
        Direction::FromPeer => libc::process_vm_readv,
    };
    // SAFETY: a `Span` is an `iovec`, and this function's contract lets the destination be written.
    let done = unsafe { call(thread as _, local.cast(), local.len() as _, remote.cast(), 1, 0) };
    Errno::result(done).map(isize::cast_unsigned)
}

/// Copies between `local` and this process's own memory at `address`, whatever `mprotect` has made of
/// that. Returns how much was copied.
///
/// # Safety
///
/// The range that is written may be written.
pub unsafe fn force(direction: Direction, local: Span, address: usize) -> Result<usize, Errno> {
    let file = super::open("/proc/thread-self/mem", OFlag::O_RDWR).map_err(|_| Errno::EPERM)?;
    let (fd, at) = (file.as_fd().as_raw_fd(), address as i64);
    // SAFETY: this function's contract lets the destination be written.
    let done = unsafe {
        match direction {
            Direction::ToPeer => libc::pwrite(fd, local.address as _, local.length, at),
            Direction::FromPeer => libc::pread(fd, local.address as _, local.length, at),
        }
    };
    Errno::result(done).map(isize::cast_unsigned)
}
