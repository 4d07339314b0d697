//! What the layer does around any control call.

use std::{ffi::c_int, ptr};

use ibvrs_core::Errno;
use ibvrs_layers::{objects, trace};

use super::{Admission, Layer, address};
use crate::{args::Live, context::InContext};

/// What an operation returns.
pub(super) trait Returned: Copy {
    const REFUSED: Self;

    /// 0 for success.
    fn errno(self) -> c_int;
}

impl Returned for c_int {
    const REFUSED: Self = libc::EINVAL;

    fn errno(self) -> c_int {
        if self < 0 { Errno::last_raw() } else { self }
    }
}

impl<T> Returned for *mut T {
    const REFUSED: Self = ptr::null_mut();

    fn errno(self) -> c_int {
        if self.is_null() { Errno::last_raw().max(1) } else { 0 }
    }
}

/// Makes a call on `object`, unless it or one of the `others` is destroyed. `body` is told whether to record it.
pub(super) fn pass<T, R: Returned>(
    name: &'static str,
    object: Live<T>,
    others: &[u64],
    body: impl FnOnce(&Layer, bool) -> R,
) -> R
where
    Live<T>: InContext,
{
    let layer = Layer::of(object);
    let are_usable =
        || [address(object)].iter().chain(others).all(|&it| objects::is_usable(name, it));
    match layer.admits(name, object.context()) {
        Admission::Pass => body(layer, false),
        Admission::Record if are_usable() => {
            trace::call(name, || body(layer, true), |it| it.errno().cast_unsigned())
        }
        _ => {
            Errno::EINVAL.set();
            R::REFUSED
        }
    }
}
