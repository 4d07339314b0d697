//! System calls, and their errors.
//!
//! This crate makes its socket and `epoll` calls with rustix, which bypasses the C library.
//! `librspreload.so` replaces the C library's, and would lead them back here.

use std::{
    fmt::Display,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use ibvrs_core::{Doing, Result, errno_of};
use libc::{c_int, epoll_event};

/// `epoll_wait`. It fails only if a debugger interrupts it, and then nothing is ready.
///
/// rustix's leaves an argument undefined, which Valgrind reports. The preload leaves this one alone.
#[allow(unsafe_code)]
pub fn epoll_wait(epoll: impl AsFd, most: usize, time: Option<Duration>) -> Vec<epoll_event> {
    let mut ready = vec![epoll_event { events: 0, u64: 0 }; most.min(256)];
    let ms =
        time.map_or(-1, |time| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX));
    let (room, size) = (ready.as_mut_ptr(), ready.len() as c_int);
    // SAFETY: there is room for that many.
    let count =
        unsafe { libc::epoll_pwait(epoll.as_fd().as_raw_fd(), room, size, ms, std::ptr::null()) };
    ready.truncate(count.try_into().unwrap_or(0));
    ready
}

/// [`Doing`], for rustix's errors.
pub trait Trying<T> {
    fn trying(self, what: impl Display) -> Result<T>;
}

impl<T> Trying<T> for rustix::io::Result<T> {
    fn trying(self, what: impl Display) -> Result<T> {
        self.map_err(|errno| errno_of(errno.raw_os_error())).doing(what)
    }
}
