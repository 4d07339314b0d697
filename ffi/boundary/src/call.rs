//! The boundary of a control call: tracing, the panic barrier, and C's ways to report a failure.

use std::{
    ffi::c_int,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
};

use ibvrs_core::{Errno, Error, Result, advance, drive, uncancellable};
use ibvrs_layers::trace;

use crate::{args::Live, memory::check_room};

/// Begins a [`Call`], and shows it with the arguments named if calls are traced.
#[macro_export]
macro_rules! call {
    ($name:ident($($argument:ident),*)) => {{
        if $crate::log::tracing() {
            let arguments: &[String] =
                &[$(format!("{}={:?}", stringify!($argument), $argument)),*];
            $crate::log::say(format_args!("{}({})", stringify!($name), arguments.join(", ")));
        }
        $crate::call::Call(stringify!($name))
    }};
}

/// A call of the C function of this name.
///
/// Each method runs the call's body. If that fails or panics, it explains why where that is asked
/// for, sets `errno`, and returns the function's own sign of failure.
#[must_use]
#[derive(Clone, Copy)]
pub struct Call(pub &'static str);

impl Call {
    /// What the body gives, or the `sign` for its errno.
    pub fn or_else<T>(self, sign: impl FnOnce(Errno) -> T, body: impl FnOnce() -> Result<T>) -> T {
        let body = || {
            uncancellable(|| catch_unwind(AssertUnwindSafe(body)))
                .unwrap_or_else(|_| Err(panicked()))
        };
        trace::call(self.0, body, errno_or_zero).unwrap_or_else(|error| sign(self.fail(&error)))
    }

    /// A new object, or NULL.
    pub fn or_null<T>(self, body: impl FnOnce() -> Result<Live<T>>) -> *mut T {
        self.or_else(
            |_| std::ptr::null_mut(),
            || check_room().and_then(|()| body()).map(Live::as_ptr),
        )
    }

    /// 0, or the errno.
    pub fn or_errno(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.or_else(|errno| errno as c_int, || body().map(|()| 0))
    }

    /// 0, or -1.
    pub fn or_minus_one(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.or_else(|_| -1, || body().map(|()| 0))
    }

    /// 0, or -1, for a call in which the thread may be cancelled. That unwinds like a panic, and
    /// must not be caught, so here a panic ends the process at the C boundary instead.
    pub fn cancellable(self, body: impl FnOnce() -> Result<()>) -> c_int {
        let Err(error) = body() else { return 0 };
        self.stop_waiting(&error);
        -1
    }

    /// A number, or -1.
    pub fn or_negative<T: From<i8>>(self, body: impl FnOnce() -> Result<T>) -> T {
        self.or_else(|_| T::from(-1), body)
    }

    /// A number, or -1, for a call that may wait and be cancelled. It is all that its function does.
    #[inline]
    #[allow(unsafe_code)]
    pub fn waiting<T: From<i8> + Copy>(self, body: impl AsyncFnOnce() -> Result<T>) -> T {
        let span = trace::begin(self.0);
        let step = move |future: Pin<&mut _>| {
            let outcome: Result<T> = catch_unwind(AssertUnwindSafe(|| advance(future)))
                .unwrap_or_else(|_| Some(Err(panicked())))?;
            span.end(errno_or_zero(&outcome));
            Some(outcome.map_err(|error| self.stop_waiting(&error)))
        };
        // SAFETY: the caller is an entry point, whose arguments have no destructors.
        unsafe { drive(|| body(), step) }.unwrap_or_else(|errno| {
            errno.set();
            T::from(-1)
        })
    }

    /// For a function that returns nothing.
    pub fn or_nothing(self, body: impl FnOnce() -> Result<()>) {
        self.or_else(drop, body);
    }

    /// As [`fail`](Self::fail), in a call that waits.
    fn stop_waiting(self, error: &Error) -> Errno {
        match error.errno() {
            // These are part of waiting, and no fault.
            errno @ (Errno::EAGAIN | Errno::EINTR | Errno::EINPROGRESS) => {
                errno.set();
                errno
            }
            _ => self.fail(error),
        }
    }

    /// Reports a failure, and returns the errno that it set.
    #[cold]
    #[inline(never)]
    fn fail(self, error: &Error) -> Errno {
        if !error.cause().is_empty() {
            ibvrs_layers::refused(self.0, error);
        }
        error.errno().set();
        error.errno()
    }
}

/// The failure of an inner [`Call`], which has explained it. The outer one passes on the errno alone.
pub fn already_explained(errno: Errno) -> Error {
    Error::new(errno, "")
}

fn errno_or_zero<T>(outcome: &Result<T>) -> u32 {
    outcome.as_ref().map_or_else(|error| error.errno() as u32, |_| 0)
}

fn panicked() -> Error {
    Error::new(Errno::EIO, "a bug in the library: it panicked")
}
