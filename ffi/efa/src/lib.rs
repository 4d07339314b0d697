//! `libefa.so.1`: the `efadv_*` functions.
//!
//! In rdma-core that library is the provider too. Here each function asks libibverbs for the version that
//! belongs to the device's provider, which is the native one or rdma-core's, and calls that.

#![allow(unsafe_code, reason = "the whole crate passes on C's calls")]

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
};

use ibvrs_abi::{efadv::*, verbs::*, with_efadv};
use ibvrs_boundary::export;

unsafe extern "C" {
    /// The function at this place in `with_efadv`, or NULL if the context's provider lacks it.
    fn ibvrs_efadv(context: *mut ibv_context, function: usize) -> *const c_void;
}

fn errno() -> c_int {
    // SAFETY: `errno` is this thread's.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    libc::EOPNOTSUPP
}

fn negative() -> c_int {
    -errno()
}

fn null<T>() -> *mut T {
    errno();
    ptr::null_mut()
}

/// The context of a function's first argument, which is either that or begins with a pointer to it.
macro_rules! context_of {
    ($object:ident: ibv_context) => {
        $object
    };
    ($object:ident: $other:ident) => {
        $object.cast::<*mut ibv_context>().as_ref().copied().unwrap_or_default()
    };
}

macro_rules! forward {
    ($($version:literal $name:ident($object:ident: $kind:ident $(, $argument:ident: $type:ty)*) -> $result:ty, $failure:ident;)*) => {
        #[allow(non_camel_case_types)]
        enum Place { $($name),* }

        $(
            unsafe extern "C" fn $name($object: *mut $kind $(, $argument: $type)*) -> $result {
                type Function = unsafe extern "C" fn(*mut $kind $(, $type)*) -> $result;
                // SAFETY: the arguments are as the manual page requires, and both libraries were built from
                // the one list of functions.
                unsafe {
                    let function = ibvrs_efadv(context_of!($object: $kind), Place::$name as usize);
                    let function = mem::transmute::<*const c_void, Option<Function>>(function);
                    function.map_or_else($failure, |function| function($object $(, $argument)*))
                }
            }
            export!($name as $name "@@" $version);
        )*
    };
}

with_efadv!(forward);
