//! Trying each address of a name, as `std::net` does.

use std::{io, net::SocketAddr};

use ibvrs_core::{Errno, errno_of};

use crate::{Error, Result};

/// The addresses that a lookup for `call` has found, and why the last one failed.
pub(crate) struct Attempts {
    left: std::vec::IntoIter<SocketAddr>,
    failure: Error,
}

impl Attempts {
    pub fn new(call: &'static str, found: io::Result<impl Iterator<Item = SocketAddr>>) -> Self {
        let (left, cause) = match found {
            Ok(found) => (found.collect(), ibvrs_core::Error::invalid("there is no address")),
            Err(error) => (Vec::new(), lookup_failure(&error)),
        };
        Self { left: left.into_iter(), failure: Error::of(call)(cause) }
    }

    /// The first success, or else the last failure. A peer that rejects has had the last word.
    pub async fn first<T, F>(mut self, attempt: impl Fn(SocketAddr) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        for address in self.left {
            match attempt(address).await {
                Err(error) if error.rejection().is_none() => self.failure = error,
                outcome => return outcome,
            }
        }
        Err(self.failure)
    }
}

/// Keeps the words of a failed lookup, which may have no errno.
fn lookup_failure(error: &io::Error) -> ibvrs_core::Error {
    let errno = match error.kind() {
        io::ErrorKind::InvalidInput => Errno::EINVAL,
        _ => error.raw_os_error().map_or(Errno::ENOENT, errno_of),
    };
    ibvrs_core::Error::new(errno, error.to_string())
}
