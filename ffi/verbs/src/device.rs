//! `struct ibv_device`.
//!
//! Each starts a `verbs_device`, since vendors' libraries look there to recognise their own. That
//! holds the count of references too, which a provider sets itself in a device that it lists itself.

#![allow(unsafe_code)]

use std::{
    ffi::{OsString, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr::NonNull,
    sync::atomic::{
        AtomicI32,
        Ordering::{AcqRel, Relaxed},
    },
};

use ibvrs_abi::{kernel::ioctl::IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS, private::*, verbs::*};
use ibvrs_core::{Result, c_text};
use ibvrs_devices::{Native, sysfs_root};
use ibvrs_uverbs::Node;

use crate::{
    args::Live,
    hosted::{self, CProvider},
    layer, native,
};

/// What a device is bound to.
pub enum Binding {
    Native(Native),
    Hosted(Node, CProvider),
}

/// What the `sysfs` field of a listed device points to.
#[repr(C)]
pub struct Record {
    pub c: verbs_sysfs_dev,
    pub binding: Binding,
}

/// A reference to a device. The library's list has one, as do each list that C holds and each
/// open context.
pub struct Device(NonNull<verbs_device>);

// SAFETY: the count is atomic, and nothing else that is read through this changes.
unsafe impl Send for Device {}

impl Device {
    pub fn native(native: Native) -> Self {
        // Native providers take the optional access flags on any kernel.
        let core_support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
        let device = Box::new(verbs_device { core_support, ..Default::default() });
        let record = Box::new(Record { c: Default::default(), binding: Binding::Native(native) });
        // SAFETY: both were just leaked, and without operations `drop` frees the device as a box.
        unsafe { Self::bind(Box::leak(device).into(), None, Box::leak(record).into()) }
    }

    /// Fills in a new device, and owns it.
    ///
    /// # Safety
    ///
    /// `record` is a leaked box. The device is zeroed, and is a leaked box too or else was made by
    /// the provider that has these operations.
    pub unsafe fn bind(
        device: NonNull<verbs_device>,
        ops: Option<&'static verbs_device_ops>,
        record: NonNull<Record>,
    ) -> Self {
        // SAFETY: both were just allocated, and last until the final reference is dropped.
        let (live, binding) = unsafe { (Live::at(device), &record.as_ref().binding) };
        set!(live {
            device: binding.describe(),
            ops: ops.map_or(std::ptr::null(), std::ptr::from_ref),
            refcount: 1,
            sysfs: record.as_ptr().cast(),
        });
        Self(device)
    }

    /// Another reference to a device that C holds one of.
    pub fn share(device: Live<ibv_device>) -> Self {
        // SAFETY: the device is live, and the reference that this assumes is added at once.
        let device = unsafe { Self::from_raw(device.as_ptr()) };
        device.references().fetch_add(1, Relaxed);
        device
    }

    /// Gives the reference to C.
    pub fn into_raw(self) -> *mut ibv_device {
        std::mem::ManuallyDrop::new(self).public().as_ptr()
    }

    /// Takes a reference back from C.
    ///
    /// # Safety
    ///
    /// C has one, and gives it up.
    pub unsafe fn from_raw(device: *mut ibv_device) -> Self {
        // SAFETY: a reference that C holds is to a live device, so it is not NULL.
        Self(unsafe { NonNull::new_unchecked(device.cast()) })
    }

    pub fn public(&self) -> Live<ibv_device> {
        // SAFETY: this reference keeps it.
        unsafe { Live::at(self.0.cast()) }
    }

    /// The struct that the public one starts.
    pub fn whole(&self) -> Live<verbs_device> {
        // SAFETY: this reference keeps it.
        unsafe { Live::at(self.0) }
    }

    /// Has the device's provider make a context and fill its table. `request` is what a vendor's
    /// library passes to its own C provider.
    pub fn open(&self, request: *mut c_void) -> Result<Live<ibv_context>> {
        layer::install(match self.binding() {
            Some(Binding::Native(provider)) => native::open(self, provider),
            _ => hosted::open(self, request),
        }?)
    }

    /// `None` for a device that its provider lists itself, as mlx5 does over VFIO.
    pub fn binding(&self) -> Option<&Binding> {
        // SAFETY: only `bind` sets the field, to a record that lasts as long as the device.
        unsafe {
            let record = NonNull::new((*self.0.as_ptr()).sysfs.cast::<Record>())?;
            Some(&(*record.as_ptr()).binding)
        }
    }

    pub fn node(&self) -> Option<&Node> {
        self.binding()?.node()
    }

    /// Those of its C provider, if it has one.
    pub fn ops(&self) -> Option<&'static verbs_device_ops> {
        // SAFETY: they are constants of a library that stays loaded.
        unsafe { (*self.0.as_ptr()).ops.as_ref() }
    }

    fn references(&self) -> &AtomicI32 {
        // SAFETY: the device is live, and the field is atomic in C too.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.0.as_ptr()).refcount) }
    }
}

impl Clone for Device {
    fn clone(&self) -> Self {
        Self::share(self.public())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.references().fetch_sub(1, AcqRel) != 1 {
            return;
        }
        // SAFETY: this was the last reference, and each part is freed by what allocated it.
        unsafe {
            let record = NonNull::new((*self.0.as_ptr()).sysfs.cast::<Record>());
            match self.ops().map(|ops| ops.uninit_device) {
                None => drop(Box::from_raw(self.0.as_ptr())),
                Some(Some(uninit_device)) => uninit_device(self.0.as_ptr()),
                Some(None) => {}
            }
            drop(record.map(|record| Box::from_raw(record.as_ptr())));
        }
    }
}

impl Binding {
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Native(native) => native.node(),
            Self::Hosted(node, _) => Some(node),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Native(native) => native.device_name(),
            Self::Hosted(node, _) => &node.name,
        }
    }

    /// The release of the provider, which is 0 for a native one, and its name.
    pub fn provider(&self) -> (u32, String) {
        match self {
            Self::Native(native) => (0, native.name().to_owned()),
            Self::Hosted(_, provider) => (provider.release(), provider.name()),
        }
    }

    /// The node GUID, in host byte order.
    pub fn guid(&self) -> u64 {
        match self {
            Self::Native(native) => native.guid(),
            Self::Hosted(node, _) => node.guid,
        }
    }

    fn describe(&self) -> ibv_device {
        let (name, node_type) =
            (c_text(self.name().as_bytes()), self.node().map_or(IBV_NODE_CA, |node| node.kind));
        let transport_type = match node_type {
            IBV_NODE_CA | IBV_NODE_SWITCH | IBV_NODE_ROUTER => IBV_TRANSPORT_IB,
            IBV_NODE_RNIC => IBV_TRANSPORT_IWARP,
            IBV_NODE_USNIC => IBV_TRANSPORT_USNIC,
            IBV_NODE_USNIC_UDP => IBV_TRANSPORT_USNIC_UDP,
            IBV_NODE_UNSPECIFIED => IBV_TRANSPORT_UNSPECIFIED,
            _ => IBV_TRANSPORT_UNKNOWN,
        };
        let mut c =
            ibv_device { name, dev_name: name, node_type, transport_type, ..Default::default() };
        if let Some((file_name, folder)) = self.files() {
            let path = sysfs_root().join("class/infiniband_verbs").join(&file_name);
            c.dev_name = c_text(file_name.as_bytes());
            c.dev_path = c_text(path.as_os_str().as_bytes());
            c.ibdev_path = c_text(folder.as_os_str().as_bytes());
        }
        c
    }

    /// The name of its character device, and its folder in sysfs. shm0 has them under `ibvrs run`.
    fn files(&self) -> Option<(OsString, PathBuf)> {
        if let Some(node) = self.node() {
            return Some((node.file_name.clone().into(), node.sysfs.clone()));
        }
        let folder = sysfs_root().join("class/infiniband").join(self.name());
        let entry = folder.join("device/infiniband_verbs").read_dir().ok()?.next()?.ok()?;
        Some((entry.file_name(), folder))
    }
}
