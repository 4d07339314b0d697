//! The process's devices, each opened once.
//!
//! Programs keep an id's context after destroying the id, and a listed one after freeing the list.
//! So a device stays open until the kernel no longer lists it and nothing here uses it.

use std::{
    ffi::{CStr, OsStr},
    fs,
    os::unix::ffi::OsStrExt,
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use ibvrs_abi::verbs::ibv_device;
use ibvrs_cm::{
    Fabric, Medium, PerProcess,
    verbs::{Device, DeviceKey},
};
use ibvrs_core::{Errno, Error, Result, lock, log};

use super::{
    device::{Open, Use, Verbs},
    sys::*,
};

/// A list from `ibv_get_device_list`, which keeps its devices at their addresses.
struct List(NonNull<*mut ibv_device>, usize);

impl List {
    fn read() -> Result<Self> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        let list = NonNull::new(unsafe { ibv_get_device_list(&raw mut count) });
        list.map(|list| Self(list, count as usize)).ok_or_else(no_device)
    }

    fn devices(&self) -> impl Iterator<Item = NonNull<ibv_device>> {
        // SAFETY: the list has that many.
        (0..self.1).filter_map(|at| NonNull::new(unsafe { self.0.add(at).read() }))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: an open context keeps its own device.
        unsafe { ibv_free_device_list(self.0.as_ptr()) };
    }
}

fn no_device() -> Error {
    Error::new(Errno::ENODEV, "there is no RDMA device; IBVRS_SHM=1 adds shm0")
}

struct Entry {
    device: NonNull<ibv_device>,
    key: DeviceKey,
    open: Option<Arc<Open>>,
    uses: Weak<Use>,
}

impl Entry {
    fn new(device: NonNull<ibv_device>) -> Self {
        // SAFETY: the device is in a live list.
        let (guid, index) = unsafe {
            (ibv_get_device_guid(device.as_ptr()), ibv_get_device_index(device.as_ptr()))
        };
        Self {
            device,
            key: DeviceKey { guid, index: index.try_into().ok() },
            open: None,
            uses: Weak::new(),
        }
    }

    fn is_usable(&self) -> bool {
        !self.open.as_ref().is_some_and(|open| open.is_removed())
    }

    /// A list alone may lack a device for a moment, such as for want of a descriptor.
    fn has_left_sysfs(&self) -> bool {
        // SAFETY: the registry holds the list that the device is in, and the field is a string.
        let path = unsafe { CStr::from_ptr((&raw const (*self.device.as_ptr()).dev_path).cast()) };
        matches!(fs::exists(OsStr::from_bytes(path.to_bytes())), Ok(false))
    }

    fn take_use(&mut self) -> Result<Verbs> {
        let open = match &self.open {
            Some(open) => open,
            // SAFETY: the registry holds the list that the device is in.
            None => self.open.insert(Arc::new(unsafe { Open::new(self.device) }?)),
        };
        let shared = self.uses.upgrade().unwrap_or_else(|| Arc::new(Use(open.clone())));
        self.uses = Arc::downgrade(&shared);
        Ok(Verbs(shared))
    }
}

struct Registry {
    /// shm0, where it is listed, takes all connections: an id is made, and its channel waited on,
    /// before any address says which device it is for.
    medium: Medium,
    /// The devices of that medium.
    entries: Vec<Entry>,
    list: List,
}

// SAFETY: devices and their lists belong to no thread.
unsafe impl Send for Registry {}

impl Registry {
    fn get() -> Result<MutexGuard<'static, Self>> {
        static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
        REGISTRY.get_or_make(|| Self::new().map(Mutex::new)).map(lock)
    }

    fn new() -> Result<Self> {
        let list = List::read()?;
        let mut entries: Vec<_> = list.devices().map(Entry::new).collect();
        let shm = Fabric::from_env().ok().and_then(|fabric| {
            Some((
                entries.iter().position(|entry| entry.key.guid == fabric.guid().to_be())?,
                fabric,
            ))
        });
        let medium = match shm {
            Some((at, fabric)) => {
                entries = vec![entries.swap_remove(at)];
                // Being a member keeps the fabric's folder in place.
                entries[0].take_use()?;
                Medium::shm(&fabric)?
            }
            None if entries.is_empty() => return Err(no_device()),
            None => Medium::Kernel,
        };
        Ok(Self { medium, entries, list })
    }

    /// Follows the kernel's list. A device that has left it is closed by its last use.
    fn refresh(&mut self) -> Result<()> {
        if matches!(self.medium, Medium::Kernel) {
            let (list, mut known) = (List::read()?, std::mem::take(&mut self.entries));
            for device in list.devices() {
                let entry = known.extract_if(.., |entry| entry.device == device).next();
                self.entries.push(entry.unwrap_or_else(|| Entry::new(device)));
            }
            self.list = list;
        }
        Ok(())
    }

    fn position(&self, key: DeviceKey) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key.matches(key) && entry.is_usable())
    }
}

pub fn medium() -> Result<Medium> {
    Registry::get().map(|registry| registry.medium.clone())
}

pub fn find(key: DeviceKey) -> Result<Verbs> {
    let mut registry = Registry::get()?;
    if registry.position(key).is_none() {
        registry.refresh()?;
    }
    let at = registry.position(key).ok_or_else(|| {
        let guid = u64::from_be(key.guid);
        Error::new(Errno::ENODEV, format!("libibverbs does not list the device {guid:#018x}"))
    })?;
    registry.entries[at].take_use()
}

/// Opens the devices that exist now. One that cannot be opened never hides the others.
pub fn all_devices() -> Result<Vec<Verbs>> {
    let mut registry = Registry::get()?;
    registry.refresh()?;
    if registry.entries.is_empty() {
        return Err(no_device());
    }
    let left_out = |error: &Error| log::warn(format_args!("a device is left out: {error}"));
    let usable = registry.entries.iter_mut().filter(|entry| entry.is_usable());
    Ok(usable.filter_map(|entry| entry.take_use().inspect_err(left_out).ok()).collect())
}

/// Finds the open devices that have been removed, and lets their removal finish. It frees no
/// context, since the program may not know yet.
pub fn notice_removals() -> Result<()> {
    let mut registry = Registry::get()?;
    if !matches!(registry.medium, Medium::Kernel) {
        return Ok(());
    }
    let list = List::read()?;
    let unlisted = |entry: &&mut Entry| {
        entry.open.is_some() && list.devices().all(|device| device != entry.device)
    };
    for entry in registry.entries.iter_mut().filter(unlisted).filter(|entry| entry.has_left_sysfs())
    {
        entry.take_use()?.set_removed();
    }
    Ok(())
}
