//! Finding devices.

use std::path::PathBuf;

use ibvrs_core::Errno;
use ibvrs_devices::{Choice, search, shm_is_asked_for};

use crate::{
    Context, Device, Error, Result, Unusable,
    binding::{Binding, SystemLibrary},
};

/// A search for devices.
#[derive(Clone, Debug)]
pub struct Discovery {
    shm: bool,
    library: Option<PathBuf>,
}

impl Discovery {
    /// Searches for the kernel's devices, and for `shm0` if `IBVRS_SHM` is `1`.
    pub fn new() -> Self {
        Self { shm: shm_is_asked_for(), library: None }
    }

    /// Includes `shm0` or leaves it out, whatever the environment says.
    #[must_use]
    pub fn shm(mut self, include: bool) -> Self {
        self.shm = include;
        self
    }

    /// Names the `libibverbs.so.1` that drives devices with no provider in Rust, in place of the
    /// one that the dynamic loader finds. It may be this project's, or rdma-core's from 34 on.
    ///
    /// The library is loaded only if there is such a device, or for any of the kernel's if
    /// `IBVRS_PROVIDERS` is `hosted`, and never if that is `native`. It stays loaded, and a process can
    /// use only one: the devices that need a second are [unusable](Scan::unusable).
    ///
    /// # Safety
    ///
    /// The file's code runs in this process. If it loads, it must be such a library.
    #[must_use]
    #[allow(unsafe_code)]
    pub unsafe fn library(mut self, file: impl Into<PathBuf>) -> Self {
        self.library = Some(file.into());
        self
    }

    /// Lists the devices that exist now, `shm0` last. A machine without RDMA has none.
    ///
    /// It fails if neither netlink nor sysfs can be read, if `IBVRS_PROVIDERS` is not valid, or if
    /// `shm0` would be the one device and `IBVRS_FABRIC` is not.
    #[doc(alias = "ibv_get_device_list")]
    pub fn scan(&self) -> Result<Scan> {
        let library = SystemLibrary::new(self.library.as_deref());
        let found =
            search(self.shm, |node| library.bind(node).map_err(|why| why.cause().to_owned()))
                .map_err(Error::of("list devices"))?;
        let devices = found.devices.into_iter().map(|choice| match choice {
            Choice::Native(native) => Device { binding: Binding::Native(native) },
            Choice::Foreign(binding) => Device { binding },
        });
        Ok(Scan { devices: devices.collect(), unusable: found.unusable })
    }

    /// Opens the first device that has an active port. The error says what is wrong with each.
    pub fn open(&self) -> Result<Context> {
        let scan = self.scan()?;
        let mut faults = Vec::from_iter(scan.unusable.iter().map(Unusable::to_string));
        for device in &scan.devices {
            match device.open().and_then(|context| Ok(context.active_port()?.map(|_| context))) {
                Ok(Some(context)) => return Ok(context),
                Ok(None) => faults.push(format!("{}: no port is active", device.name())),
                Err(error) => faults.push(format!("{}: {error}", device.name())),
            }
        }
        Err(no_device(match faults.is_empty() {
            true => "there is no RDMA device; IBVRS_SHM=1 adds shm0".to_owned(),
            false => format!("no RDMA device can be used: {}", faults.join("; ")),
        }))
    }

    /// Opens the device with this name.
    #[doc(alias = "ibv_open_device")]
    pub fn open_named(&self, name: &str) -> Result<Context> {
        let scan = self.scan()?;
        if let Some(device) = scan.devices.iter().find(|device| device.name() == name) {
            return device.open();
        }
        let names = Vec::from_iter(scan.devices.iter().map(Device::name));
        Err(no_device(match scan.unusable.iter().find(|device| device.name() == name) {
            Some(unusable) => unusable.to_string(),
            None => format!("there is no device {name:?}, only {names:?}"),
        }))
    }
}

fn no_device(cause: String) -> Error {
    Error::new("open device", ibvrs_core::Error::new(Errno::ENODEV, cause))
}

impl Default for Discovery {
    fn default() -> Self {
        Self::new()
    }
}

/// What a search found.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_free_device_list")]
pub struct Scan {
    devices: Vec<Device>,
    unusable: Vec<Unusable>,
}

impl Scan {
    /// The devices that can be opened.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The devices that cannot. They never hide the others.
    pub fn unusable(&self) -> &[Unusable] {
        &self.unusable
    }
}
