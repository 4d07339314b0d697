//! Finding devices: by RDMA netlink, or in sysfs where that is not to be had.

mod nldev;
mod sysfs;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use ibvrs_core::{Doing, secure_env};
use ibvrs_shm::Fabric;
use ibvrs_uverbs::Node;

pub use self::nldev::copies_on_fork;
use crate::{Device, Error, Result, driver::Driver};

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
        scan(self).map_err(Error::of("list devices"))
    }
}

impl Default for Discovery {
    fn default() -> Self {
        Self::new()
    }
}

/// [`Discovery::scan`], with the error that C is given.
pub fn scan(discovery: &Discovery) -> ibvrs_core::Result<Scan> {
    let found = match nldev::list(sysfs_root()) {
        None => sysfs::list(sysfs_root()).doing("list the devices in sysfs")?,
        found => found,
    };
    let mut scan = Scan { devices: Vec::new(), unusable: Vec::new(), kernel: found.is_some() };
    for node in found.into_iter().flatten() {
        match node.and_then(usable) {
            Ok(driver) => scan.devices.push(Device { driver }),
            Err(unusable) => scan.unusable.push(unusable),
        }
    }
    if discovery.shm {
        match Fabric::from_env() {
            Ok(fabric) => scan.devices.push(Device { driver: Driver::Shm(fabric) }),
            Err(error) if scan.devices.is_empty() => return Err(error),
            Err(error) => scan
                .unusable
                .push(Unusable { name: "shm0".to_owned(), reason: error.cause().to_owned() }),
        }
    }
    Ok(scan)
}

fn usable(node: Node) -> Result<Driver, Unusable> {
    let path = node.path();
    let driver = match path.metadata() {
        Ok(_) => Driver::bind(&node),
        Err(error) => Err(format!("{}: {error}", path.display())),
    };
    driver.map_err(|reason| Unusable { name: node.name, reason })
}

/// What a search found.
#[derive(Clone, Debug)]
pub struct Scan {
    devices: Vec<Device>,
    unusable: Vec<Unusable>,
    kernel: bool,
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

/// Whether the kernel had RDMA support loaded, with or without devices.
pub fn kernel_has_rdma(scan: &Scan) -> bool {
    scan.kernel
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
