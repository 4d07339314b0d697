//! Failures: an errno for C, and a sentence for people.

use std::{borrow::Cow, fmt::Display, io};

use ibvrs_abi::verbs::{ibv_qp_state, ibv_wr_opcode};

use crate::Errno;

/// The result of a control call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a control call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause} ({errno:?})")]
pub struct Error {
    errno: Errno,
    cause: Cow<'static, str>,
}

impl Error {
    /// A failure that C sees as `errno`.
    pub fn new(errno: Errno, cause: impl Into<Cow<'static, str>>) -> Self {
        // A wrapper of nix has lost a number that it does not know, and C would see success.
        let errno = if errno == Errno::UnknownErrno { errno_of(0) } else { errno };
        Self { errno, cause: cause.into() }
    }

    /// `EINVAL`: the caller asked for something wrong.
    pub fn invalid(cause: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Errno::EINVAL, cause)
    }

    /// `EOPNOTSUPP`: the device lacks `feature`.
    pub fn unsupported(feature: impl Display) -> Self {
        Self::new(Errno::EOPNOTSUPP, format!("the device does not support {feature}"))
    }

    /// What C sees.
    pub fn errno(&self) -> Errno {
        self.errno
    }

    /// Whether the process or the host has run out of descriptors or memory.
    pub fn is_shortage(&self) -> bool {
        matches!(self.errno, Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)
    }

    /// What people see, without the errno.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// Keeps the errno, and takes the cause from `diagnosis` if that found a fault.
    ///
    /// The kernel answers with a bare errno, so after it refuses a call, the [rules](crate::rules)
    /// are run to learn why. After `EIO` the device is gone, which is the whole story.
    pub fn explained_by<T>(self, diagnosis: impl FnOnce() -> Result<T>) -> Self {
        match self.errno {
            Errno::EIO => self,
            errno => diagnosis().err().map_or(self, |found| Self { errno, ..found }),
        }
    }
}

/// The errno with this number. [`Errno`] makes 0, which is success, of one that it does not know,
/// and drivers do return those.
pub fn errno_of(code: i32) -> Errno {
    /// The kernel's internal `ENOTSUPP`.
    const LEAKED_NOT_SUPPORTED: i32 = 524;

    match Errno::from_raw(code) {
        Errno::UnknownErrno if code == LEAKED_NOT_SUPPORTED => Errno::EOPNOTSUPP,
        Errno::UnknownErrno => Errno::EPROTO,
        known => known,
    }
}

/// The thread's `errno`, as [`errno_of`] reads it.
#[cold]
pub fn last_errno() -> Errno {
    errno_of(Errno::last_raw())
}

/// What a C verb that has just failed means by `status`. It ought to be an errno, but providers
/// also negate it, return -1 and set `errno`, or give no reason at all. NULL counts as -1.
#[cold]
pub fn errno_of_status(status: i32) -> Errno {
    match if status == -1 { Errno::last_raw() } else { status.wrapping_abs() } {
        0 => Errno::EINVAL,
        code => errno_of(code),
    }
}

/// Turns a system call's failure into an [`Error`].
pub trait Doing<T> {
    /// `what` completes the sentence "cannot ...".
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T> Doing<T> for Result<T, Errno> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|errno| Error::new(errno, format!("cannot {what}: {}", errno.desc())))
    }
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|error| match error.raw_os_error() {
            Some(code) => errno_of(code),
            None if error.kind() == io::ErrorKind::InvalidInput => Errno::EINVAL,
            None => Errno::EIO,
        })
        .doing(what)
    }
}

/// Why a post or a poll failed. Making one allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum WorkError {
    #[error("the queue is full: all its {0} entries are outstanding")]
    QueueFull(u32),
    #[error("the request has more SGEs than the queue's limit of {0}")]
    TooManySges(u32),
    #[error("the inline data is longer than the QP's max_inline_data of {0}")]
    InlineTooLong(u32),
    #[error("the message is longer than the limit of {0} bytes")]
    MessageTooLong(u32),
    #[error("this QP cannot carry {0:?}")]
    Opcode(ibv_wr_opcode),
    #[error("the QP cannot take this request in state {0:?}")]
    State(ibv_qp_state),
    #[error("the QP takes its receives from an SRQ")]
    HasSrq,
    #[error("{0}")]
    Invalid(&'static &'static str),
    #[error("the device does not support {0}")]
    Unsupported(&'static &'static str),
    #[error("the device has written a completion that belongs to no outstanding request")]
    Malformed,
    #[error("the CQ has overrun: more completions arrived than its {0} entries hold")]
    Overrun(u32),
    #[error("the context was opened before fork(), and belongs to the parent")]
    Forked,
    #[error("the kernel refused: {}", .0.desc())]
    Kernel(Errno),
}

impl WorkError {
    /// Whether the request, or its data, does not fit into its queue.
    pub fn is_lack_of_room(self) -> bool {
        matches!(self, Self::QueueFull(_) | Self::TooManySges(_) | Self::InlineTooLong(_))
    }

    /// What C sees.
    pub fn errno(self) -> Errno {
        match self {
            Self::QueueFull(_) => Errno::ENOMEM,
            Self::Overrun(_) => Errno::EOVERFLOW,
            Self::Unsupported(_) => Errno::EOPNOTSUPP,
            Self::Malformed => Errno::EIO,
            Self::Forked => Errno::EACCES,
            Self::Kernel(errno) => errno,
            _ => Errno::EINVAL,
        }
    }
}

impl From<WorkError> for Error {
    fn from(error: WorkError) -> Self {
        Self::new(error.errno(), error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_failure_reads_as_success() {
        for (code, errno) in [(12, Errno::ENOMEM), (524, Errno::EOPNOTSUPP), (530, Errno::EPROTO)] {
            Errno::set_raw(code);
            assert_eq!([-1, code, -code].map(errno_of_status), [errno; 3]);
            assert_eq!(last_errno(), errno);
        }
        Errno::clear();
        assert_eq!(errno_of_status(-1), Errno::EINVAL);
        assert_eq!(Error::new(Errno::from_raw(530), "lost").errno(), Errno::EPROTO);
    }
}
