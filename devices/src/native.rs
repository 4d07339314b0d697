//! Which native provider drives a device. This is the one place that knows them all.

use std::ops::RangeInclusive;

use ibvrs_abi::kernel::ioctl::RDMA_DRIVER_UNKNOWN;
use ibvrs_core::{Extended, Result};
use ibvrs_efa::Efa;
use ibvrs_mlx5::Mlx5;
use ibvrs_rxe::Rxe;
use ibvrs_shm::{Adapter, Shm};
use ibvrs_siw::Siw;
use ibvrs_uverbs::{Node, read_attribute};

/// A provider written in Rust, with the device that it is bound to.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Native {
    Mlx5(Node),
    Efa(Node),
    Rxe(Node),
    Siw(Node),
    Shm(Adapter),
}

impl Native {
    /// Chooses the provider for a kernel device.
    pub fn bind(node: &Node) -> Option<Self> {
        // sysfs does not tell the RDMA driver. An adapter has that of its PCI device, and others a name.
        let hint = (node.driver == RDMA_DRIVER_UNKNOWN).then(|| {
            let driver = node.sysfs.join("device/driver").read_link().ok();
            driver.and_then(|it| Some(it.file_name()?.to_str()?.to_owned())).unwrap_or_default()
        });
        let drives = |driver, abi: RangeInclusive<u64>, prefix| {
            let is_named = hint
                .as_ref()
                .is_some_and(|it| it.starts_with(prefix) || node.name.starts_with(prefix));
            (is_named || node.driver == driver) && abi.contains(&node.abi)
        };
        let provider = match () {
            () if drives(Mlx5::DRIVER, Mlx5::ABI, "mlx5") => Self::Mlx5,
            () if drives(Efa::DRIVER, Efa::ABI, "efa") => Self::Efa,
            () if drives(Rxe::DRIVER, Rxe::ABI, "rxe") => Self::Rxe,
            () if drives(Siw::DRIVER, Siw::ABI, "siw") => Self::Siw,
            () => return None,
        };
        Some(provider(node.clone()))
    }

    /// Whether the provider has run on the real thing. Those of adapters have met only their emulators.
    pub(crate) fn is_proven(&self) -> bool {
        !matches!(self, Self::Mlx5(_) | Self::Efa(_))
    }

    /// Whether the device is one of `ibvrs run --emulate`.
    pub(crate) fn is_emulated(&self) -> bool {
        self.node().is_some_and(|node| {
            read_attribute(node.sysfs.join("board_id")).is_ok_and(|it| it == "ibvrs-emulator")
        })
    }

    /// The provider's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Mlx5(_) => "mlx5",
            Self::Efa(_) => "efa",
            Self::Rxe(_) => "rxe",
            Self::Siw(_) => "siw",
            Self::Shm(_) => "shm",
        }
    }

    /// How the kernel lists the device, if it does.
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Mlx5(node) | Self::Efa(node) | Self::Rxe(node) | Self::Siw(node) => Some(node),
            Self::Shm(_) => None,
        }
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        match self {
            Self::Mlx5(node) | Self::Efa(node) | Self::Rxe(node) | Self::Siw(node) => &node.name,
            Self::Shm(adapter) => adapter.name(),
        }
    }

    /// The node GUID, in host byte order.
    pub fn guid(&self) -> u64 {
        match self {
            Self::Mlx5(node) | Self::Efa(node) | Self::Rxe(node) | Self::Siw(node) => node.guid,
            Self::Shm(adapter) => adapter.guid(),
        }
    }

    /// Whether two scans have found one device.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Shm(one), Self::Shm(other)) => one.is(other),
            _ => self.node().zip(other.node()).is_some_and(|(one, other)| one.is(other)),
        }
    }

    /// Opens the device and gives it to `opener`.
    pub fn open<O: Opener>(&self, opener: O) -> Result<O::Output> {
        Ok(match self {
            Self::Mlx5(node) => opener.take(Mlx5::open(node)?),
            Self::Efa(node) => opener.take(Efa::open(node)?),
            Self::Rxe(node) => opener.take(Rxe::open(node)?),
            Self::Siw(node) => opener.take(Siw::open(node)?),
            Self::Shm(adapter) => opener.take(Shm::open(adapter)?),
        })
    }
}

/// Takes an open device as its own type, so that its data path can be monomorphised.
pub trait Opener {
    /// What becomes of the device.
    type Output;
    /// Takes the device.
    fn take<P: Extended>(self, provider: P) -> Self::Output;
}
