//! `struct ibv_device`, and the list that keeps each device at one address while it exists.

#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    os::unix::ffi::OsStrExt,
    sync::{Arc, Mutex},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, c_text, lock, log};
use libibverbs_rs::{
    Discovery,
    internal::{self, Choice, Native},
};

use crate::args::Live;

/// A device, shared by the list below, by each list that C holds, and by its open contexts.
#[repr(C)]
pub struct CDevice {
    c: ibv_device,
    /// Vendors' libraries compare this word with their own table to recognise their devices.
    provider_ops: *const c_void,
    pub device: Native,
}

// SAFETY: the pointers are null, and nothing changes after construction.
unsafe impl Send for CDevice {}
// SAFETY: as for `Send`.
unsafe impl Sync for CDevice {}

impl CDevice {
    fn new(device: &Native) -> Self {
        let mut c = ibv_device {
            name: c_text(device.device_name().as_bytes()),
            dev_name: c_text(device.device_name().as_bytes()),
            node_type: IBV_NODE_CA,
            transport_type: if device.node().is_some_and(|node| node.kind == IBV_NODE_RNIC) {
                IBV_TRANSPORT_IWARP
            } else {
                IBV_TRANSPORT_IB
            },
            ..Default::default()
        };
        if let Some(node) = device.node() {
            let path = internal::sysfs_root().join("class/infiniband_verbs").join(&node.file_name);
            c.node_type = node.kind;
            c.dev_name = c_text(node.file_name.as_bytes());
            c.dev_path = c_text(path.as_os_str().as_bytes());
            c.ibdev_path = c_text(node.sysfs.as_os_str().as_bytes());
        }
        Self { c, provider_ops: std::ptr::null(), device: device.clone() }
    }

    /// Another reference to a device that C holds one of.
    pub fn share(device: Live<ibv_device>) -> Arc<Self> {
        let device = device.as_ptr().cast_const().cast::<Self>();
        // SAFETY: every `ibv_device` starts a `CDevice` in an `Arc`, and this one is live.
        unsafe {
            Arc::increment_strong_count(device);
            Arc::from_raw(device)
        }
    }
}

/// The devices that exist now.
pub fn list() -> Result<Vec<Arc<CDevice>>> {
    static KNOWN: Mutex<Vec<Arc<CDevice>>> = Mutex::new(Vec::new());

    let mut known = lock(&KNOWN);
    let scan = internal::search::<Native>(&Discovery::new(), |_| Ok(None))?;
    let report = if std::env::var_os("IBV_SHOW_WARNINGS").is_some() { log::say } else { log::warn };
    for device in &scan.unusable {
        report(format_args!("{} is not listed: {}", device.name(), device.reason()));
    }
    let current = scan.devices.iter().map(|(Choice::Native(device) | Choice::Foreign(device))| {
        let same = known.iter().find(|known| known.device.is(device));
        same.cloned().unwrap_or_else(|| Arc::new(CDevice::new(device)))
    });
    *known = current.collect();
    if known.is_empty() && !scan.kernel {
        let cause = "the kernel has no RDMA support loaded; IBVRS_SHM=1 gives a device without it";
        return Err(Error::new(Errno::ENOSYS, cause));
    }
    Ok(known.clone())
}
