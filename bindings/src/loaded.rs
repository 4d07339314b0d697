//! Loading a `libibverbs.so.1` at run time.

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_int, c_void},
    mem::transmute,
    path::Path,
    ptr::NonNull,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::DeviceList;

/// Declares [`Symbols`]. A function is `required`, or `optional` and then an `Option`.
macro_rules! symbols {
    ($($need:ident $abi:tt $version:literal { $(fn $name:ident $arguments:tt $(-> $result:ty)?;)* })*) => {
        /// The functions of a loaded library, under their C names.
        #[derive(Debug)]
        #[allow(missing_docs)]
        pub struct Symbols {
            $($(pub $name: symbols!(@type $need unsafe extern $abi fn $arguments $(-> $result)?),)*)*
        }

        impl Symbols {
            /// Looks every function up. The error names one that is required and missing.
            ///
            /// # Safety
            ///
            /// `library` is a handle from `dlopen` that is never closed.
            unsafe fn bind(library: *mut c_void) -> Result<Self, &'static str> {
                Ok(Self {$($($name: {
                    type Function = unsafe extern $abi fn $arguments $(-> $result)?;
                    let name = const { c_str(concat!(stringify!($name), "\0")) };
                    let version = const { c_str(concat!($version, "\0")) };
                    // SAFETY: the handle is open, by the contract of `bind`, and the symbol of
                    // that version has that prototype in `verbs.h`.
                    let found = unsafe {
                        NonNull::new(libc::dlvsym(library, name.as_ptr(), version.as_ptr()))
                            .map(|address| transmute::<NonNull<c_void>, Function>(address))
                    };
                    symbols!(@value $need found, concat!(stringify!($name), "@", $version))
                },)*)*})
            }
        }
    };
    (@type required $function:ty) => { $function };
    (@type optional $function:ty) => { Option<$function> };
    (@value required $found:ident, $name:expr) => { $found.ok_or($name)? };
    (@value optional $found:ident, $name:expr) => { $found };
}

const fn c_str(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a name ends with its only NUL"),
    }
}

crate::with_functions!(symbols);

impl Symbols {
    /// Loads `file`, or else the library that the dynamic loader finds. It is never unloaded, since its
    /// providers stay registered with it.
    ///
    /// The errno is `ELIBACC` if the loader fails, and `ELIBBAD` if the library is of no use.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        const SONAME: &str = "libibverbs.so.1";

        let file = file.unwrap_or(Path::new(SONAME));
        let unfit = |why| Error::new(Errno::ELIBBAD, format!("{} {why}", file.display()));
        // SAFETY: a libibverbs may be loaded at any time.
        let loaded = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
        let handle = loaded.map(Library::into_raw).map_err(|error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            Error::new(Errno::ELIBACC, format!("cannot load libibverbs: {cause}"))
        })?;
        // SAFETY: the handle is never closed.
        let symbols = unsafe { Self::bind(handle) }.map_err(|name| {
            unfit(format!("lacks {name}, which libibverbs has in rdma-core 34 and later"))
        })?;

        // C providers link against the soname, so they all go to the first library that bears it.
        // SAFETY: this loads nothing.
        let first = unsafe { Library::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD) };
        if first.is_ok_and(|first| first.into_raw() != handle) {
            return Err(unfit(format!("cannot be used: this process has another {SONAME}")));
        }
        Ok(symbols)
    }

    /// The library's devices.
    pub fn device_list(&self) -> Result<DeviceList, Errno> {
        // SAFETY: both functions are this library's, which stays loaded.
        unsafe { DeviceList::read(self.ibv_get_device_list, self.ibv_free_device_list) }
    }
}
