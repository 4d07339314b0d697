//! The crate's error.

use std::io;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its message names the call, the cause and, where there is one, the limit.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call}: {cause}")]
pub struct Error {
    call: &'static str,
    cause: ibvrs_core::Error,
}

impl Error {
    /// Makes the errors of `call` from a provider's.
    pub(crate) fn of(call: &'static str) -> impl FnOnce(ibvrs_core::Error) -> Self {
        move |cause| Self { call, cause }
    }

    /// The errno that the C library gives for the same failure.
    pub fn errno(&self) -> i32 {
        self.cause.errno() as i32
    }

    /// The general kind of failure.
    pub fn kind(&self) -> io::ErrorKind {
        io::Error::from_raw_os_error(self.errno()).kind()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}
