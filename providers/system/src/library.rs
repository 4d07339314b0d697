//! Loading a `libibverbs.so.1`, and finding a device in it.

#![allow(unsafe_code)]

use std::{
    error::Error as _,
    ffi::{CStr, CString},
    path::Path,
    ptr::NonNull,
    slice,
    sync::{Arc, OnceLock},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};
use libloading::os::unix::{Library as Loaded, RTLD_LOCAL, RTLD_NOW};

use crate::{System, object::Owned, status::made, symbols::Symbols};

const SONAME: &str = "libibverbs.so.1";

/// A loaded `libibverbs.so.1`. It is never unloaded, since its providers stay registered with it.
///
/// This serves one search: it and its clones list the devices once, when they first need to.
#[derive(Clone, Debug)]
pub struct Library {
    symbols: Arc<Symbols>,
    list: Arc<OnceLock<DeviceList>>,
}

/// A list from `ibv_get_device_list`, which keeps its devices alive.
#[derive(Debug)]
struct DeviceList {
    start: NonNull<*mut ibv_device>,
    count: usize,
    free: unsafe extern "C" fn(*mut *mut ibv_device),
}

// SAFETY: a list belongs to no thread, and nothing changes it or its devices' names.
unsafe impl Send for DeviceList {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceList {}

impl DeviceList {
    fn read(symbols: &Symbols) -> Result<Self> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        let start = made(|| unsafe { (symbols.ibv_get_device_list)(&raw mut count) })?;
        Ok(Self { start, count: count as usize, free: symbols.ibv_free_device_list })
    }

    fn find(&self, name: &str) -> Option<*mut ibv_device> {
        // SAFETY: until it is freed, the list holds that many devices, whose names are terminated.
        unsafe {
            let mut devices =
                slice::from_raw_parts(self.start.as_ptr(), self.count).iter().copied();
            devices.find(|&it| CStr::from_ptr((*it).name.as_ptr()).to_bytes() == name.as_bytes())
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is not used again, and an open context keeps its own device.
        unsafe { (self.free)(self.start.as_ptr()) };
    }
}

/// What a [`Library`] drives a device with.
#[derive(Clone, Debug, PartialEq)]
pub enum Driven {
    /// The library is ours, and uses its own provider of this name.
    Natively(String),
    /// The library is ours, and hosts a C provider.
    Hosted {
        /// Such as `mlx5`.
        provider: String,
        /// The release of rdma-core that the provider is from.
        release: u32,
    },
    /// The library is rdma-core's, which does not say.
    Somehow,
}

impl Library {
    /// Loads `file`, or else the library that the dynamic loader finds. Its code is trusted like
    /// the program's own.
    ///
    /// The errno is `ELIBACC` if the loader fails, and `ELIBBAD` if the library is of no use.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let file = file.unwrap_or(Path::new(SONAME));
        let unfit = |why| Error::new(Errno::ELIBBAD, format!("{} {why}", file.display()));
        // SAFETY: a libibverbs may be loaded at any time.
        let loaded = unsafe { Loaded::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
        let handle = loaded.map(Loaded::into_raw).map_err(|error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            Error::new(Errno::ELIBACC, format!("cannot load libibverbs: {cause}"))
        })?;
        // SAFETY: the handle is never closed.
        let symbols = unsafe { Symbols::bind(handle) }.map_err(|name| {
            unfit(format!("lacks {name}, which libibverbs has in rdma-core 34 and later"))
        })?;

        // C providers link against the soname, so they all go to the first library that bears it.
        // SAFETY: this loads nothing.
        let first = unsafe { Loaded::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD) };
        if first.is_ok_and(|first| first.into_raw() != handle) {
            return Err(unfit(format!("cannot be used: this process has another {SONAME}")));
        }
        Ok(Self { symbols: Arc::new(symbols), list: Arc::default() })
    }

    /// What drives the device of this name, or `None` if the library does not list it. Ours knows
    /// why it does not, and that is the error.
    pub fn provider_of(&self, device: &str) -> Result<Option<Driven>> {
        let Some(provider_of) = self.symbols.ibvrs_provider_of else {
            return Ok(self.list()?.find(device).map(|_| Driven::Somehow));
        };
        let Ok(device) = CString::new(device) else { return Ok(None) };
        let mut text = [0u8; 2048];
        // SAFETY: the name is terminated, and the buffer has that size.
        let answer = unsafe { provider_of(device.as_ptr(), text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        let text = text.to_string_lossy().into_owned();
        match u32::try_from(answer) {
            Ok(0) => Ok(Some(Driven::Natively(text))),
            Ok(release) => Ok(Some(Driven::Hosted { provider: text, release })),
            Err(_) => Err(Error::new(Errno::ENODEV, text)),
        }
    }

    /// Opens the device of this name.
    pub fn open(&self, device: &str) -> Result<System> {
        let Symbols { ibv_open_device, ibv_close_device, .. } = *self.symbols;
        let missing = || Error::new(Errno::ENODEV, format!("{SONAME} lists no device {device}"));
        let found = self.list()?.find(device).ok_or_else(missing)?;
        // SAFETY: the list keeps the device alive during the call, and then its context does.
        let context = unsafe { Owned::new(|| ibv_open_device(found), ibv_close_device, ()) }?;
        System::new(self.symbols.clone(), context)
    }

    fn list(&self) -> Result<&DeviceList> {
        match self.list.get() {
            Some(list) => Ok(list),
            None => DeviceList::read(&self.symbols).map(|list| self.list.get_or_init(|| list)),
        }
    }
}
