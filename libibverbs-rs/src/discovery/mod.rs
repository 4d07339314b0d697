//! Finding devices: by RDMA netlink, or in sysfs where that is not to be had.

mod choice;
mod nldev;
mod sysfs;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use ibvrs_core::secure_env;

pub use self::{
    choice::{Choice, search},
    nldev::copies_on_fork,
};
use crate::{Device, Error, Result};

/// A search for devices.
#[derive(Clone, Debug)]
pub struct Discovery {
    shm: bool,
}

impl Discovery {
    /// Searches for the kernel's devices, and for `shm0` if `IBVRS_SHM` is `1`.
    pub fn new() -> Self {
        Self { shm: std::env::var_os("IBVRS_SHM").is_some_and(|value| value == "1") }
    }

    /// Includes `shm0` or leaves it out, whatever the environment says.
    #[must_use]
    pub fn shm(mut self, include: bool) -> Self {
        self.shm = include;
        self
    }

    /// Lists the devices that exist now, `shm0` last. A machine without RDMA has none.
    ///
    /// It fails if neither netlink nor sysfs can be read, or if `shm0` would be the one device and
    /// `IBVRS_FABRIC` is not valid.
    pub fn scan(&self) -> Result<Scan> {
        let found = search::<Device>(self, |_| Ok(None)).map_err(Error::of("list devices"))?;
        let devices = found.devices.into_iter().map(|choice| match choice {
            Choice::Native(driver) => Device { driver },
            Choice::Foreign(device) => device,
        });
        Ok(Scan { devices: devices.collect(), unusable: found.unusable })
    }
}

impl Default for Discovery {
    fn default() -> Self {
        Self::new()
    }
}

/// What a search found.
#[derive(Clone, Debug)]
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

/// A device that exists and cannot be used.
#[derive(Clone, Debug)]
pub struct Unusable {
    name: String,
    reason: String,
}

impl Unusable {
    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why not, as a sentence for people.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// Where sysfs is: `SYSFS_PATH`, or `/sys`.
pub fn sysfs_root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        // Collecting the components drops a trailing slash.
        secure_env("SYSFS_PATH")
            .map_or("/sys".into(), |path| Path::new(&path).components().collect())
    });
    &ROOT
}
