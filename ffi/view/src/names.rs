//! The names of the hosts that `ibvrs run --host` makes.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr,
};

use crate::{
    library::ask,
    next::Failure,
    paths::{Setting, VIEW},
};

pub static HOST: Setting = Setting::new(c"IBVRS_HOST");

/// Calls `look_up` with the address of such a host in place of its name.
///
/// # Safety
///
/// `name` is NULL or a C string.
pub unsafe fn resolved<T>(name: *const c_char, look_up: impl FnOnce(*const c_char) -> T) -> T {
    let mut address = [0; _];
    // SAFETY: by this function's contract.
    let is_ours = !name.is_null()
        && VIEW.get().is_some()
        && unsafe { ask(c"ibvrs_resolve_host", name, &mut address) }
            .is_some_and(|length| length != 0);
    look_up(if is_ours { address.as_ptr().cast() } else { name })
}

/// Writes this host's name as `gethostname` does, if it has one of ours.
///
/// # Safety
///
/// `text` has room for `size` bytes.
pub unsafe fn give_own(text: *mut c_char, size: usize) -> Option<c_int> {
    let name: &CStr = VIEW.get().and(HOST.get())?;
    let length = name.count_bytes() + 1;
    // SAFETY: no more is written than there is room for.
    unsafe { ptr::copy_nonoverlapping(name.as_ptr(), text, length.min(size)) };
    Some(if length <= size { 0 } else { Failure::with(libc::ENAMETOOLONG) })
}
