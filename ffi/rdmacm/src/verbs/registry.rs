//! The process's devices, each opened once.
//!
//! Programs keep an id's context after destroying the id, and a listed one after freeing the list.
//! They also destroy their own objects and read its events after its removal. So a device stays
//! open until a new list lacks it and nothing here uses it.

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::verbs::ibv_device;
use ibvrs_bindings::{DeviceList, linked::*};
use ibvrs_cm::{Host, TransportKind, first_sibling, verbs::DeviceKey};
use ibvrs_core::{Errno, Error, PerProcess, Result, lock, log};

use super::device::{ListedDevice, OpenDevice, Verbs};

/// Fails if there is no device.
fn read_list() -> Result<DeviceList> {
    let list = device_list().ok().filter(|list| list.devices().next().is_some());
    list.ok_or(Error::new(Errno::ENODEV, "there is no RDMA device; IBVRS_SHM=1 adds shm0"))
}

struct Entry {
    device: NonNull<ibv_device>,
    key: DeviceKey,
    state: State,
}

enum State {
    Unopened,
    Open(Arc<OpenDevice>),
    /// It is being removed, and the list has not been read since.
    Closed,
}

impl Entry {
    fn new(device: NonNull<ibv_device>) -> Self {
        // SAFETY: the device is in a live list.
        let (guid, index) = unsafe {
            (ibv_get_device_guid(device.as_ptr()), ibv_get_device_index(device.as_ptr()))
        };
        let key = DeviceKey { guid, index: index.try_into().ok() };
        Self { device, key, state: State::Unopened }
    }

    fn is_usable(&self) -> bool {
        match &self.state {
            State::Unopened => true,
            State::Open(open) => !open.is_removed(),
            State::Closed => false,
        }
    }

    fn open(&mut self) -> Result<Arc<OpenDevice>> {
        if let State::Open(open) = &self.state {
            return Ok(open.clone());
        }
        // SAFETY: the registry holds the list that the device is in.
        let open = Arc::new(unsafe { OpenDevice::new(self.device) }?);
        self.state = State::Open(open.clone());
        Ok(open)
    }
}

struct Registry {
    /// shm0, where it is listed, takes all connections: an id is made, and its channel waited on,
    /// before any address says which device it is for.
    transport_kind: TransportKind,
    /// The devices of that transport.
    entries: Vec<Entry>,
    list: DeviceList,
}

// SAFETY: devices and their lists belong to no thread.
unsafe impl Send for Registry {}

impl Registry {
    fn get() -> Result<MutexGuard<'static, Self>> {
        static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
        REGISTRY.get_or_make(|| Self::new().map(Mutex::new)).map(lock)
    }

    fn new() -> Result<Self> {
        let list = read_list()?;
        let mut entries: Vec<_> = list.devices().map(Entry::new).collect();
        let shm = Host::from_env()
            .and_then(|host| host.adapters())
            .ok()
            .and_then(|it| it.into_iter().next());
        let is_shms = |entry: &Entry| {
            shm.as_ref().is_some_and(|it| it.guid() == first_sibling(u64::from_be(entry.key.guid)))
        };
        let transport_kind = match shm.as_ref().filter(|_| entries.iter().any(is_shms)) {
            Some(first) => {
                entries.retain(is_shms);
                // An open context keeps the fabric's folder in place.
                entries[0].open()?;
                TransportKind::shm(first.fabric(), first.guid(), false)?
            }
            None => TransportKind::Kernel,
        };
        Ok(Self { transport_kind, entries, list })
    }

    /// Follows the kernel's list. A device that has left it is closed by its last use.
    /// As in rdma-core, a list without any device closes none: a program may look for a device to
    /// move to before it frees what it had on the last.
    fn refresh(&mut self) -> Result<()> {
        if matches!(self.transport_kind, TransportKind::Kernel) {
            let (list, mut known) = (read_list()?, std::mem::take(&mut self.entries));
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

pub fn transport_kind() -> Result<TransportKind> {
    Registry::get().map(|registry| registry.transport_kind.clone())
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
    Verbs::new(registry.entries[at].open()?)
}

/// Opens the devices that exist now. One that cannot be opened never hides the others.
pub fn all_devices() -> Result<Vec<ListedDevice>> {
    let mut registry = Registry::get()?;
    registry.refresh()?;
    let left_out = |error: &Error| log::warn(format_args!("a device is left out: {error}"));
    let usable = registry.entries.iter_mut().filter(|entry| entry.is_usable());
    Ok(usable
        .filter_map(|entry| entry.open().inspect_err(left_out).ok())
        .map(ListedDevice::new)
        .collect())
}

/// Lets go of a device that is being removed, so that the caller's reference is the last.
pub fn close(open: &Arc<OpenDevice>) {
    let Ok(mut registry) = Registry::get() else { return };
    let is_it =
        |entry: &&mut Entry| matches!(&entry.state, State::Open(it) if Arc::ptr_eq(it, open));
    // shm0 stays open for as long as its manager does.
    if matches!(registry.transport_kind, TransportKind::Kernel)
        && let Some(entry) = registry.entries.iter_mut().find(is_it)
    {
        entry.state = State::Closed;
    }
}
