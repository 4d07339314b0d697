//! Loading `libefa.so.1` at run time.

use std::{error::Error as _, ffi::c_int};

use ibvrs_abi::{efadv::*, verbs::*};
use ibvrs_core::{Errno, Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// What it takes to make an SRD QP.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Efadv {
    pub query_device: unsafe extern "C" fn(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int,
    pub create_qp_ex: unsafe extern "C" fn(
        *mut ibv_context,
        *mut ibv_qp_init_attr_ex,
        *mut efadv_qp_init_attr,
        u32,
    ) -> *mut ibv_qp,
}

impl Efadv {
    /// Loads the library that the dynamic loader finds. It is never unloaded, since it may be the provider.
    pub fn load() -> Result<Self> {
        // SAFETY: a libefa may be loaded at any time, and `efadv.h` has those prototypes.
        let load = || unsafe {
            let library = Library::open(Some("libefa.so.1"), RTLD_NOW | RTLD_LOCAL)?;
            let library = std::mem::ManuallyDrop::new(library);
            let query_device = *library.get("efadv_query_device")?;
            Ok(Self { query_device, create_qp_ex: *library.get("efadv_create_qp_ex")? })
        };
        load().map_err(|error: libloading::Error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            Error::new(Errno::ELIBACC, format!("SRD needs libefa: {cause}"))
        })
    }
}
