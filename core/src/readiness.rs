//! How the two Rust APIs wait for the descriptors that events are read from. They make each
//! `O_NONBLOCK`, so that waiting is a choice.

use std::{os::fd::BorrowedFd, time::Duration};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, ppoll},
};

#[cfg(feature = "tokio")]
pub use self::watch::Watch;
use crate::{Doing, Errno, Result};

/// Makes reading fail with `EAGAIN` where it would wait.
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
pub fn wait<const N: usize>(fds: [BorrowedFd<'_>; N], time: Option<Duration>) -> Result<()> {
    match ppoll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), time.map(Into::into), None) {
        Err(Errno::EINTR) => Ok(()),
        waited => waited.map(drop).doing("wait for an event"),
    }
}

#[cfg(feature = "tokio")]
mod watch {
    use std::os::fd::{AsFd, OwnedFd};

    use tokio::io::{Interest, unix::AsyncFd};

    use crate::{Doing, Result};

    /// A descriptor in tokio's reactor. It is a duplicate, so that one source can have several.
    #[derive(Debug)]
    pub struct Watch(AsyncFd<OwnedFd>);

    impl Watch {
        /// The files of a device that has been removed signal only an error.
        const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

        /// Registers a duplicate of `source`.
        #[allow(unsafe_code)]
        pub fn new(source: impl AsFd) -> Result<Self> {
            // SAFETY: the descriptor is owned, and is never handed out.
            let register = |fd| Ok(unsafe { AsyncFd::register_with_interest(fd, Self::INTEREST) }?);
            let watch = source.as_fd().try_clone_to_owned().and_then(register);
            watch.map(Self).doing("watch a descriptor")
        }

        /// Returns once there may be an event that came after the last return. The caller looks
        /// afterwards, so it misses none.
        pub async fn changed(&self) -> Result<()> {
            let ready = self.0.ready(Self::INTEREST).await.map(|mut ready| ready.clear_ready());
            ready.doing("wait for an event")
        }
    }
}
