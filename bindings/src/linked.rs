//! The `required` functions, for a library that is linked against libibverbs.
//!
//! Only those that it calls become its imports. Its build script gives them their versions.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use crate::DeviceList;

macro_rules! imports {
    ($($need:ident $abi:tt $version:literal $functions:tt)*) => {
        $(imports!(@$need $abi $functions);)*
    };
    (@required $abi:tt { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        unsafe extern $abi {$(
            #[doc = concat!("See `", stringify!($name), "(3)`.")]
            pub fn $name($(_: $argument),*) $(-> $result)?;
        )*}
    };
    (@optional $abi:tt $functions:tt) => {};
}

crate::with_functions!(imports);

/// The library's devices. It is inline so that only a caller imports the two functions.
#[inline]
pub fn device_list() -> Result<DeviceList, Errno> {
    // SAFETY: both functions are those of the library that this one is linked against.
    unsafe { DeviceList::read(ibv_get_device_list, ibv_free_device_list) }
}
