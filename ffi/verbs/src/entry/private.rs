//! The private interface between rdma-core and its C providers.
//!
//! Vendors' libraries such as libmlx5 bind to these names at start-up and register themselves, so
//! programs that link them run only if the names exist. No C provider is given a device, and the
//! functions here are placeholders that fail with `EOPNOTSUPP`.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use ibvrs_core::{Errno, Error, Result};

use crate::call::Call;

const CALL: Call = Call("a private function");

fn placeholder<T>() -> Result<T> {
    Err(Error::new(Errno::EOPNOTSUPP, "C providers are not hosted"))
}

pub extern "C" fn fail_with_errno() -> c_int {
    CALL.or_errno(placeholder)
}

pub extern "C" fn fail_with_minus_one() -> c_int {
    CALL.or_minus_one(placeholder)
}

pub extern "C" fn fail_with_null() -> *mut c_void {
    CALL.or_null(placeholder)
}

/// For the functions that cannot report a failure.
pub extern "C" fn do_nothing() {}

unsafe extern "C" {
    /// Defined in `exports`, and read by C providers.
    safe static ibvrs_allow_disassociate_destroy: AtomicBool;
}

pub(super) fn allow_disassociated() {
    ibvrs_allow_disassociate_destroy.store(true, Relaxed);
}

pub(super) fn allows_disassociated() -> bool {
    ibvrs_allow_disassociate_destroy.load(Relaxed)
}
