//! The crate's errors.

use std::{fmt, io};

use ibvrs_core::{Errno, WorkError, log};

use crate::Failure;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its message names the call, the cause and, where there is one, the limit.
///
/// Those of posts, polls and completions are made without allocating.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call}: {cause}")]
pub struct Error {
    call: &'static str,
    cause: Cause,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Control(#[from] ibvrs_core::Error),
    #[error(transparent)]
    Work(#[from] WorkError),
    #[error("{length} bytes do not fit the {room} of the remote range")]
    PastRemote { length: u64, room: u64 },
    #[error(transparent)]
    Completion(#[from] Failure),
}

impl Error {
    #[cold]
    pub(crate) fn new(call: &'static str, cause: impl Into<Cause>) -> Self {
        Self { call, cause: cause.into() }
    }

    /// Makes the errors of `call` from a provider's.
    #[inline]
    pub(crate) fn of<C: Into<Cause>>(call: &'static str) -> impl FnOnce(C) -> Self {
        move |cause| Self::new(call, cause)
    }

    /// The same cause, as that of a call which the failed one was a step of.
    pub(crate) fn in_call(self, call: &'static str) -> Self {
        Self { call, ..self }
    }

    pub(crate) fn invalid(call: &'static str, cause: impl fmt::Display) -> Self {
        Self::new(call, ibvrs_core::Error::invalid(cause.to_string()))
    }

    /// An error in the form of this crate's, for code that wraps its objects and
    /// [refuses](Refused::new) calls of its own.
    pub fn custom(call: &'static str, errno: i32, reason: impl Into<String>) -> Self {
        Self::new(call, ibvrs_core::Error::new(Errno::from_raw(errno), reason.into()))
    }

    /// Its message without the call and the errno, for code that reports it as part of a larger call.
    pub fn reason(&self) -> String {
        match &self.cause {
            Cause::Control(error) => error.cause().to_owned(),
            cause => cause.to_string(),
        }
    }

    /// The errno that the C library gives for the same failure. A completion that failed has none
    /// in C, and `EIO` here.
    pub fn errno(&self) -> i32 {
        let errno = match &self.cause {
            Cause::Control(error) => error.errno(),
            Cause::Work(error) => error.errno(),
            Cause::PastRemote { .. } => Errno::EINVAL,
            Cause::Completion(_) => Errno::EIO,
        };
        errno as i32
    }

    /// The general kind of failure. A full queue is [`WouldBlock`](io::ErrorKind::WouldBlock): it
    /// has room again once some of its completions have been polled.
    pub fn kind(&self) -> io::ErrorKind {
        match self.cause {
            Cause::Work(WorkError::QueueFull(_)) => io::ErrorKind::WouldBlock,
            Cause::Completion(failure) => failure.kind(),
            _ => io::Error::from_raw_os_error(self.errno()).kind(),
        }
    }

    /// How a request failed, if this is the error of its completion.
    pub fn failure(&self) -> Option<Failure> {
        match self.cause {
            Cause::Completion(failure) => Some(failure),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// The error of a call that took something, which is given back here. With `?` it becomes an
/// [`Error`], an [`io::Error`], a `Box<dyn Error>` or `anyhow`'s, and that something is dropped with it.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused<T> {
    error: Error,
    value: T,
}

impl<T> Refused<T> {
    /// Refuses a call, and gives `value` back.
    pub fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What the call was given, as it was.
    pub fn into_inner(self) -> T {
        self.value
    }

    /// Both.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.value)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

/// A `Drop` has nobody to return an error to, so `IBVRS_LOG=warn` shows it.
pub(crate) fn note(call: &'static str, outcome: ibvrs_core::Result<()>) -> ibvrs_core::Result<()> {
    outcome.inspect_err(|error| log::warn(format_args!("{call}: {error}")))
}
