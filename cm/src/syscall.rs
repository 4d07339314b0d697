//! The system calls that must bypass the C library. Every other goes through nix.
//!
//! rdma-core's `librspreload.so` replaces the C library's socket, `epoll`, `read`, `write` and `fcntl`
//! functions. It passes on most calls on a descriptor that it did not make, but that leaves three cases:
//!
//! - Its `socket` makes an rsocket, so a datagram rsocket could not get its UDP socket.
//! - Its `epoll_create1`, `epoll_ctl` and `epoll_wait` always call `repoll_*`, which leads back here.
//! - It would take the number of a [`PrivateFd`] for the program's rsocket of the same number.
//!
//! Only [`epoll_wait`] is a cancellation point, and no caller can be cancelled there.

#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    time::Duration,
};

use ibvrs_core::{Errno, PrivateFd};
use libc::{c_int, c_long, epoll_event, syscall};
use nix::sys::epoll::{EpollFlags, EpollOp};

/// Takes the result of a call that makes a descriptor.
///
/// # Safety
///
/// `result` is -1, or a descriptor that nothing else owns.
unsafe fn new_fd(result: c_long) -> Result<OwnedFd, Errno> {
    // SAFETY: it is not -1, so by this function's contract it is open and has no other owner.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// `socket`, for UDP.
pub fn udp_socket(family: c_int) -> Result<OwnedFd, Errno> {
    // SAFETY: the call takes no pointer, and returns a new descriptor.
    unsafe { new_fd(syscall(libc::SYS_socket, family, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0)) }
}

/// `epoll_create1`.
pub fn epoll_create() -> Result<OwnedFd, Errno> {
    // SAFETY: the call takes no pointer, and returns a new descriptor.
    unsafe { new_fd(syscall(libc::SYS_epoll_create1, libc::EPOLL_CLOEXEC)) }
}

/// `epoll_ctl`. The kernel refuses an `fd` that is not open.
pub fn epoll_ctl(
    epoll: impl AsFd,
    operation: EpollOp,
    fd: RawFd,
    events: EpollFlags,
    data: u64,
) -> Result<(), Errno> {
    let event = epoll_event { events: events.bits().cast_unsigned(), u64: data };
    let (epoll, operation) = (epoll.as_fd().as_raw_fd(), operation as c_int);
    // SAFETY: the kernel only reads the event, and only during the call.
    let result = unsafe { syscall(libc::SYS_epoll_ctl, epoll, operation, fd, &raw const event) };
    Errno::result(result).map(drop)
}

/// `epoll_wait`, by way of `epoll_pwait`, which the preload leaves alone. It fails only if a debugger
/// interrupts it, and then nothing is ready.
pub fn epoll_wait(epoll: impl AsFd, most: usize, time: Option<Duration>) -> Vec<epoll_event> {
    let mut ready = vec![epoll_event { events: 0, u64: 0 }; most.min(256)];
    let ms =
        time.map_or(-1, |time| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX));
    let (room, size) = (ready.as_mut_ptr(), ready.len() as c_int);
    // SAFETY: the vector has room for `size` events.
    let count =
        unsafe { libc::epoll_pwait(epoll.as_fd().as_raw_fd(), room, size, ms, std::ptr::null()) };
    ready.truncate(count.try_into().unwrap_or(0));
    ready
}

pub(crate) fn read(fd: &PrivateFd, into: &mut [u8]) -> Result<usize, Errno> {
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: the kernel writes no more than the slice's length.
    let result = unsafe { syscall(libc::SYS_read, fd, into.as_mut_ptr(), into.len()) };
    Errno::result(result).map(|length| length as usize)
}

pub(crate) fn write(fd: &PrivateFd, bytes: &[u8]) -> Result<usize, Errno> {
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: the kernel reads no more than the slice's length.
    let result = unsafe { syscall(libc::SYS_write, fd, bytes.as_ptr(), bytes.len()) };
    Errno::result(result).map(|length| length as usize)
}

/// A copy of `fd`, with the first free number from `lowest` on.
pub(crate) fn duplicate(fd: &PrivateFd, lowest: RawFd) -> Result<PrivateFd, Errno> {
    let (fd, lowest) = (fd.as_fd().as_raw_fd(), c_long::from(lowest));
    // SAFETY: the call takes no pointer, and returns a new descriptor.
    unsafe { new_fd(syscall(libc::SYS_fcntl, fd, libc::F_DUPFD_CLOEXEC, lowest)) }.map(Into::into)
}
