//! A device before it is opened.

use std::{fmt, path::Path};

use ibvrs_abi::verbs::*;
use ibvrs_devices::Native;
use ibvrs_system::Driven;

use crate::{Context, Result, binding::Binding};

/// An RDMA device that a provider can drive.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_device")]
pub struct Device {
    pub(crate) binding: Binding,
}

impl Device {
    /// Such as `rxe0` or `shm0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        match &self.binding {
            Binding::Native(native) => native.device_name(),
            Binding::System { node, .. } => &node.name,
        }
    }

    /// The node GUID.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> Guid {
        Guid(match &self.binding {
            Binding::Native(native) => native.guid(),
            Binding::System { node, .. } => node.guid,
        })
    }

    /// The kernel's index of it, by which the kernel's connection manager names it. `shm0` has none,
    /// nor has a device that was found in sysfs because netlink was refused.
    #[doc(alias = "ibv_get_device_index")]
    pub fn index(&self) -> Option<u32> {
        self.binding.node()?.index
    }

    /// The [folder of its fabric](crate::shm::Fabric::path), if it is `shm0` or a sibling of that.
    pub fn fabric_path(&self) -> Option<&Path> {
        match &self.binding {
            Binding::Native(Native::Shm(adapter)) => Some(adapter.fabric().folder()),
            _ => None,
        }
    }

    /// The provider that drives it: `rxe`, `siw` or `shm`, or a
    /// [hosted](Self::is_hosted) one such as `mlx5`. rdma-core's `libibverbs.so.1` does not name
    /// its providers, so they are all `system`.
    pub fn provider(&self) -> &str {
        match &self.binding {
            Binding::Native(native) => native.name(),
            Binding::System { driven, .. } => match driven {
                Driven::Natively(provider) | Driven::Hosted { provider, .. } => provider,
                Driven::Somehow => "system",
            },
        }
    }

    /// Whether its provider is one in C, which a [`libibverbs.so.1`](crate::Discovery::library)
    /// has loaded.
    pub fn is_hosted(&self) -> bool {
        matches!(
            self.binding,
            Binding::System { driven: Driven::Hosted { .. } | Driven::Somehow, .. }
        )
    }

    /// The release of rdma-core that a hosted provider is from, such as 44. Only this project's
    /// `libibverbs.so.1` tells it.
    pub fn provider_release(&self) -> Option<u32> {
        match self.binding {
            Binding::System { driven: Driven::Hosted { release, .. }, .. } => Some(release),
            _ => None,
        }
    }

    /// The family of its protocols.
    pub fn transport(&self) -> Transport {
        match self.binding.node().map_or(IBV_NODE_CA, |node| node.kind) {
            IBV_NODE_CA | IBV_NODE_SWITCH | IBV_NODE_ROUTER => Transport::InfiniBand,
            IBV_NODE_RNIC => Transport::Iwarp,
            _ => Transport::Other,
        }
    }

    /// Opens the device.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        Context::open(self)
    }
}

/// A globally unique identifier, shown as `0002:c903:0001:2345`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guid(u64);

impl From<Guid> for u64 {
    fn from(guid: Guid) -> Self {
        guid.0
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

/// The family of a device's protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_transport_type")]
pub enum Transport {
    /// InfiniBand's transports, over its own links or over Ethernet (RoCE).
    InfiniBand,
    /// RDMA over TCP.
    Iwarp,
    /// A vendor's own.
    Other,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Iwarp => "iWARP",
            Self::Other => "other",
        })
    }
}
