//! The crate's error.

use std::io;

use libibverbs_rs::Refused;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its message names the call, the cause and, where there is one, the limit.
///
/// | [`kind`](Self::kind) | when |
/// |---|---|
/// | `ConnectionRefused` | Nothing listens there, or the request was [rejected](Self::rejection). |
/// | `TimedOut` | A timeout ran out, or the peer did not answer a request to connect. |
/// | `BrokenPipe` | The connection has ended, so a message cannot be sent or may not have arrived. |
/// | `ConnectionAborted` | The connection has failed, or the peer gave up before it was accepted. |
/// | `InvalidInput` | An argument is wrong, or over a limit. |
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Repr);

#[derive(Clone, Debug, thiserror::Error)]
enum Repr {
    #[error("{call}: {cause}")]
    Manager { call: &'static str, cause: ibvrs_core::Error, rejection: Option<Box<[u8]>> },
    #[error(transparent)]
    Verbs(libibverbs_rs::Error),
}

impl Error {
    /// Makes the errors of `call` from the manager's.
    pub(crate) fn of(call: &'static str) -> impl Fn(ibvrs_core::Error) -> Self {
        move |cause| Self(Repr::Manager { call, cause, rejection: None })
    }

    /// The peer has refused a request, and sent `data` with its refusal.
    pub(crate) fn rejected(call: &'static str, cause: ibvrs_core::Error, data: &[u8]) -> Self {
        Self(Repr::Manager { call, cause, rejection: Some(data.into()) })
    }

    /// The errno that stands for this failure.
    pub fn errno(&self) -> i32 {
        match &self.0 {
            Repr::Manager { cause, .. } => cause.errno() as i32,
            Repr::Verbs(error) => error.errno(),
        }
    }

    /// The general kind of failure.
    pub fn kind(&self) -> io::ErrorKind {
        match &self.0 {
            Repr::Manager { .. } => io::Error::from_raw_os_error(self.errno()).kind(),
            Repr::Verbs(error) => error.kind(),
        }
    }

    /// The [private data](crate#private-data) with which the peer
    /// [rejected](crate::ConnectRequest::reject) the request to connect, if it did.
    pub fn rejection(&self) -> Option<&[u8]> {
        match &self.0 {
            Repr::Manager { rejection, .. } => rejection.as_deref(),
            Repr::Verbs(_) => None,
        }
    }
}

/// A verb's failure, as the cause of one of the manager's.
pub(crate) fn cause(error: libibverbs_rs::Error) -> ibvrs_core::Error {
    ibvrs_core::Error::new(ibvrs_core::errno_of(error.errno()), error.reason())
}

impl From<libibverbs_rs::Error> for Error {
    fn from(error: libibverbs_rs::Error) -> Self {
        Self(Repr::Verbs(error))
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        libibverbs_rs::Error::from(refused).into()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}
