//! Which provider drives a device. This is the one place that knows them all.

use ibvrs_abi::kernel::ioctl::RDMA_DRIVER_UNKNOWN;
use ibvrs_core::{Provider, Result};
use ibvrs_generic::Generic;
use ibvrs_rxe::Rxe;
use ibvrs_shm::{Fabric, Shm};
use ibvrs_siw::Siw;
use ibvrs_uverbs::{Kernel, Node};

use crate::Device;

/// A provider, with the device that it is bound to.
#[derive(Clone, Debug)]
pub(crate) enum Driver {
    Rxe(Node),
    Siw(Node),
    Generic(Node),
    Shm(Fabric),
}

impl Driver {
    /// Chooses the provider for a kernel device, or says why there is none.
    pub fn bind(node: &Node) -> Result<Self, String> {
        fn drives<D: ibvrs_uverbs::Driver>(node: &Node, prefix: &str) -> bool {
            // sysfs does not tell the driver, so there the name has to.
            let named = node.driver == RDMA_DRIVER_UNKNOWN && node.name.starts_with(prefix);
            (named || node.driver == D::ID) && D::ABI.contains(&node.abi)
        }

        if drives::<Rxe>(node, "rxe") {
            Ok(Self::Rxe(node.clone()))
        } else if drives::<Siw>(node, "siw") {
            Ok(Self::Siw(node.clone()))
        } else if drives::<Generic>(node, "qib") {
            Ok(Self::Generic(node.clone()))
        } else {
            Err(format!("there is no provider for {:?} at driver ABI {}", node.driver, node.abi))
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Rxe(_) => "rxe",
            Self::Siw(_) => "siw",
            Self::Generic(_) => "generic",
            Self::Shm(_) => "shm",
        }
    }

    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Rxe(node) | Self::Siw(node) | Self::Generic(node) => Some(node),
            Self::Shm(_) => None,
        }
    }

    pub fn device_name(&self) -> &str {
        self.node().map_or("shm0", |node| &node.name)
    }

    pub fn guid(&self) -> u64 {
        match self {
            Self::Rxe(node) | Self::Siw(node) | Self::Generic(node) => node.guid,
            Self::Shm(fabric) => fabric.guid(),
        }
    }
}

/// Takes an open device as its own type, so that its data path can be monomorphised.
pub trait Opener {
    /// What becomes of the device.
    type Output;
    /// Takes the device.
    fn take<P: Provider>(self, provider: P) -> Self::Output;
}

/// Opens `device` and gives it to `opener`.
pub fn open<O: Opener>(device: &Device, opener: O) -> Result<O::Output> {
    Ok(match &device.driver {
        Driver::Rxe(node) => opener.take(Kernel::<Rxe>::open(node)?),
        Driver::Siw(node) => opener.take(Kernel::<Siw>::open(node)?),
        Driver::Generic(node) => opener.take(Kernel::<Generic>::open(node)?),
        Driver::Shm(fabric) => opener.take(Shm::open(fabric)?),
    })
}
