//! The descriptors that events are read from. All are `O_NONBLOCK`, so that waiting is a choice.

use std::{os::fd::BorrowedFd, time::Duration};

use ibvrs_core::{Doing, Errno, Result};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, ppoll},
};

pub fn never_block(fd: BorrowedFd<'_>) -> Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).doing("set O_NONBLOCK")
}

/// The event that was read, if there was one.
pub fn if_ready<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.errno() == Errno::EAGAIN => Ok(None),
        read => read.map(Some),
    }
}

/// Waits until there may be an event, the time is up, or a signal comes.
pub fn wait(fd: BorrowedFd<'_>, time: Option<Duration>) -> Result<()> {
    match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], time.map(Into::into), None) {
        Err(Errno::EINTR) => Ok(()),
        waited => waited.map(drop).doing("wait for an event"),
    }
}
