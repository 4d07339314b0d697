//! Which native provider drives a device. This is the one place that knows them all.

use std::ops::RangeInclusive;

use ibvrs_abi::kernel::ioctl::RDMA_DRIVER_UNKNOWN;
use ibvrs_core::{Extended, Result};
use ibvrs_rxe::Rxe;
use ibvrs_shm::{Fabric, Shm};
use ibvrs_siw::Siw;
use ibvrs_uverbs::Node;

/// A provider written in Rust, with the device that it is bound to.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Native {
    Rxe(Node),
    Siw(Node),
    Shm(Fabric),
}

impl Native {
    /// Chooses the provider for a kernel device.
    pub fn bind(node: &Node) -> Option<Self> {
        let drives = |driver, abi: RangeInclusive<u64>, prefix| {
            // sysfs does not tell the driver, so there the name has to.
            let named = node.driver == RDMA_DRIVER_UNKNOWN && node.name.starts_with(prefix);
            (named || node.driver == driver) && abi.contains(&node.abi)
        };
        if drives(Rxe::DRIVER, Rxe::ABI, "rxe") {
            Some(Self::Rxe(node.clone()))
        } else if drives(Siw::DRIVER, Siw::ABI, "siw") {
            Some(Self::Siw(node.clone()))
        } else {
            None
        }
    }

    /// The provider's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rxe(_) => "rxe",
            Self::Siw(_) => "siw",
            Self::Shm(_) => "shm",
        }
    }

    /// How the kernel lists the device, if it does.
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Rxe(node) | Self::Siw(node) => Some(node),
            Self::Shm(_) => None,
        }
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        self.node().map_or("shm0", |node| &node.name)
    }

    /// The node GUID, in host byte order.
    pub fn guid(&self) -> u64 {
        match self {
            Self::Rxe(node) | Self::Siw(node) => node.guid,
            Self::Shm(fabric) => fabric.guid(),
        }
    }

    /// Whether two scans have found one device.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Shm(one), Self::Shm(other)) => one == other,
            _ => self.node().zip(other.node()).is_some_and(|(one, other)| one.is(other)),
        }
    }

    /// Opens the device and gives it to `opener`.
    pub fn open<O: Opener>(&self, opener: O) -> Result<O::Output> {
        Ok(match self {
            Self::Rxe(node) => opener.take(Rxe::open(node)?),
            Self::Siw(node) => opener.take(Siw::open(node)?),
            Self::Shm(fabric) => opener.take(Shm::open(fabric)?),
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
