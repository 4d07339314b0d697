//! Descriptors in tokio's reactor.

use std::os::fd::{AsFd, OwnedFd};

use ibvrs_core::Doing;
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Error, Result};

/// A descriptor in the runtime. It is a duplicate, so that one source can have several.
#[derive(Debug)]
pub struct Watch(AsyncFd<OwnedFd>);

impl Watch {
    /// The files of a device that has been removed signal only an error.
    const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

    /// Registers a duplicate of `source`.
    #[allow(unsafe_code)]
    pub fn new(source: impl AsFd) -> Result<Self> {
        let fd = source.as_fd().try_clone_to_owned();
        // SAFETY: the descriptor is owned, and is never handed out.
        let watch =
            fd.and_then(|fd| Ok(unsafe { AsyncFd::register_with_interest(fd, Self::INTEREST) }?));
        watch.map(Self).doing("watch a descriptor").map_err(Error::of("register with tokio"))
    }

    /// Returns once there may be an event that came after the last return. The caller looks afterwards,
    /// so it misses none.
    pub async fn changed(&self) -> Result<()> {
        let ready = self.0.ready(Self::INTEREST).await.map(|mut ready| ready.clear_ready());
        ready.doing("wait for an event").map_err(Error::of("wait with tokio"))
    }
}
