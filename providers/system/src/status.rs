//! The ways in which C verbs fail.

use std::{ffi::c_int, ptr::NonNull};

pub use ibvrs_bindings::offered;
use ibvrs_core::{Errno, Error, Result, errno_of_status};

/// Calls a verb that returns an object, or NULL and sets `errno`.
pub fn made<T>(verb: impl FnOnce() -> *mut T) -> Result<NonNull<T>> {
    Errno::clear();
    NonNull::new(verb()).ok_or_else(|| refused(errno_of_status(-1)))
}

/// Calls a verb that returns zero, or a status as [`errno_of_status`] takes it.
pub fn done(verb: impl FnOnce() -> c_int) -> Result<()> {
    Errno::clear();
    match verb() {
        0 => Ok(()),
        status => Err(refused(errno_of_status(status))),
    }
}

/// Calls a verb that fills a `T` in. An older library leaves the newer fields zero.
pub fn filled<T: Default>(verb: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    let mut answer = T::default();
    done(|| verb(&raw mut answer)).map(|()| answer)
}

/// Words a bare errno, which may be the kernel's or the provider's own.
pub fn refused(errno: Errno) -> Error {
    match errno {
        Errno::EIO | Errno::EAGAIN | Errno::EBUSY | Errno::EOPNOTSUPP => {
            ibvrs_uverbs::refused(errno)
        }
        _ => Error::new(errno, format!("libibverbs refused: {}", errno.desc())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_convention_gives_the_errno() {
        let errno = |verb: fn() -> c_int| done(verb).unwrap_err().errno();
        assert_eq!(errno(|| libc::ENOMEM), Errno::ENOMEM);
        assert_eq!(errno(|| -libc::ENOMEM), Errno::ENOMEM);
        let minus_one = || {
            Errno::ENOMEM.set();
            -1
        };
        assert_eq!(errno(minus_one), Errno::ENOMEM);
    }

    #[test]
    fn a_silent_failure_does_not_take_an_earlier_errno() {
        Errno::EIO.set();
        assert_eq!(made(std::ptr::null_mut::<u8>).unwrap_err().errno(), Errno::EINVAL);
    }
}
