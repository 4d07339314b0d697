//! `pthread_cancel`, which programs use to stop a thread that waits for an event.
//!
//! Cancellation unwinds the thread from inside a system call's wrapper. That may pass through Rust
//! frames only if they own nothing and catch nothing, so a thread can be cancelled in
//! the `cancellable_*` functions here, and nowhere else in these libraries. A call that owns things
//! while it waits reaches them through [`cancellation_point`](crate::cancellation_point).

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    time::Duration,
};

use nix::libc::{nfds_t, pollfd, sigset_t, timespec};

use crate::Errno;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

// The `libc` crate declares these as never unwinding.
unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    fn write(fd: c_int, buffer: *const c_void, length: usize) -> isize;
    fn ppoll(
        fds: *mut pollfd,
        count: nfds_t,
        time: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// Runs `body` with any cancellation of this thread deferred. It costs no system call.
pub fn uncancellable<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(c_int);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the state is one that the C library gave.
            unsafe { pthread_setcancelstate(self.0, &raw mut self.0) };
        }
    }

    let mut restore = Restore(0);
    // SAFETY: the pointer is to an `int`.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut restore.0) };
    body()
}

/// `read`. No caller up to the C boundary may hold a value with a destructor.
pub fn cancellable_read(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize, Errno> {
    // SAFETY: the buffer has that length.
    let length = unsafe { read(fd.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len()) };
    usize::try_from(length).map_err(|_| crate::last_errno())
}

/// Waits, as `read` would, until a socket has a datagram, and leaves it there. Callers are bound as for
/// [`cancellable_read`].
pub fn cancellable_peek(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut byte = 0u8;
    // SAFETY: the buffer has that length.
    let length =
        unsafe { recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, nix::libc::MSG_PEEK) };
    (Errno::result(length)? == 1).then_some(()).ok_or(Errno::EIO)
}

/// `write`, of a command that waits. Callers are bound as for [`cancellable_read`].
pub fn cancellable_write(fd: BorrowedFd<'_>, buffer: &[u8]) -> Result<usize, Errno> {
    // SAFETY: the buffer has that length.
    let length = unsafe { write(fd.as_raw_fd(), buffer.as_ptr().cast(), buffer.len()) };
    usize::try_from(length).map_err(|_| crate::last_errno())
}

/// `poll`, for ever if there is no `time`. Callers are bound as for [`cancellable_read`].
pub fn cancellable_poll(fds: &mut [pollfd], time: Option<Duration>) -> Result<usize, Errno> {
    let time = time.map(|time| timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    });
    let time = time.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array has that length.
    let ready = unsafe { ppoll(fds.as_mut_ptr(), fds.len() as nfds_t, time, ptr::null()) };
    Errno::result(ready).map(|ready| ready as usize)
}
