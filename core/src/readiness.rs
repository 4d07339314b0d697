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
    use std::{
        fmt,
        os::fd::{AsFd, AsRawFd, RawFd},
    };

    use tokio::io::{Interest, unix::AsyncFd};

    use crate::{Doing, Result};

    const DOING: &str = "watch a descriptor";

    /// A descriptor in tokio's reactor.
    pub struct Watch {
        /// Before its owner, so that it leaves the reactor while it is open.
        registered: AsyncFd<RawFd>,
        _owner: Box<dyn Send + Sync>,
    }

    impl fmt::Debug for Watch {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_tuple("Watch").field(self.registered.get_ref()).finish()
        }
    }

    impl Watch {
        /// The files of a device that has been removed signal only an error.
        const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

        /// Registers the descriptor of `owner`, which has the same one for as long as it lives. A descriptor
        /// can have one watch at a time.
        #[allow(unsafe_code)]
        pub fn new(owner: impl AsFd + Send + Sync + 'static) -> Result<Self> {
            let fd = owner.as_fd().as_raw_fd();
            // SAFETY: the owner keeps the descriptor open until it has left the reactor.
            let registered = unsafe { AsyncFd::register_with_interest(fd, Self::INTEREST) };
            let registered = registered.map_err(std::io::Error::from).doing(DOING)?;
            Ok(Self { registered, _owner: Box::new(owner) })
        }

        /// Registers a duplicate, so that `source` can have any number of watches.
        pub fn of_duplicate(source: impl AsFd) -> Result<Self> {
            Self::new(source.as_fd().try_clone_to_owned().doing(DOING)?)
        }

        /// Returns once there may be an event that came after the last return. The caller looks
        /// afterwards, so it misses none.
        pub async fn changed(&self) -> Result<()> {
            let ready =
                self.registered.ready(Self::INTEREST).await.map(|mut ready| ready.clear_ready());
            ready.doing("wait for an event")
        }
    }
}
