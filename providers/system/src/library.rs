//! Loading a `libibverbs.so.1`, and finding a device in it.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString},
    path::Path,
    sync::{Arc, OnceLock},
};

use ibvrs_bindings::{DeviceList, Symbols};
use ibvrs_core::{Errno, Error, Result};

use crate::{System, object::Owned, status::refused};

/// A loaded `libibverbs.so.1`. It is never unloaded, since its providers stay registered with it.
///
/// This serves one search: it and its clones list the devices once, when they first need to.
#[derive(Clone, Debug)]
pub struct Library {
    symbols: Arc<Symbols>,
    list: Arc<OnceLock<DeviceList>>,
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
        Ok(Self { symbols: Arc::new(Symbols::load(file)?), list: Arc::default() })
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
        let missing =
            || Error::new(Errno::ENODEV, format!("libibverbs.so.1 lists no device {device}"));
        let found = self.list()?.find(device).ok_or_else(missing)?;
        // SAFETY: the list keeps the device alive during the call, and then its context does.
        let context =
            unsafe { Owned::new(|| ibv_open_device(found.as_ptr()), ibv_close_device, ()) }?;
        System::new(self.symbols.clone(), context)
    }

    fn list(&self) -> Result<&DeviceList> {
        match self.list.get() {
            Some(list) => Ok(list),
            None => {
                let list = self.symbols.device_list().map_err(refused)?;
                Ok(self.list.get_or_init(|| list))
            }
        }
    }
}
