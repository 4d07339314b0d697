//! What the manager needs of verbs. `librdmacm.so.1` implements it over libibverbs' C interface,
//! and `cm-client` over the Rust one.

use ibvrs_abi::verbs::*;
use ibvrs_core::Result;

use crate::{Ece, TransportKind};

/// How a transport names a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceKey {
    /// The node GUID, in network byte order.
    pub guid: u64,
    /// The kernel's index, which tells apart devices that share a GUID.
    pub index: Option<u32>,
}

impl DeviceKey {
    /// Whether the two name one device. An index that either lacks does not count.
    pub fn matches(self, other: Self) -> bool {
        self.guid == other.guid && self.index.zip(other.index).is_none_or(|(a, b)| a == b)
    }
}

/// The attributes of a device that the manager needs. They do not change while it is open.
#[derive(Clone, Debug)]
pub struct DeviceAttributes {
    /// InfiniBand's, which RoCE shares, or iWARP.
    pub transport: ibv_transport_type,
    /// The depth of a work queue.
    pub max_qp_wr: u32,
    /// How many reads and atomics a QP starts at once.
    pub max_initiator_depth: u8,
    /// How many it serves at once.
    pub max_responder_resources: u8,
    /// Whether the kernel drives it, as it does all but shm0's.
    pub is_kernels: bool,
    /// For each port from 1 on, whether it is Ethernet.
    pub ethernet: Vec<bool>,
}

impl DeviceAttributes {
    /// Whether the device is iWARP, which has no paths and no immediate data.
    pub fn is_iwarp(&self) -> bool {
        self.transport == IBV_TRANSPORT_IWARP
    }

    /// Whether this port is RoCE, where GIDs are IP addresses.
    pub fn is_roce(&self, port: u8) -> bool {
        !self.is_iwarp() && self.ethernet.get(usize::from(port).wrapping_sub(1)) == Some(&true)
    }
}

/// An open device, which all its ids share.
pub trait Device: Clone + Send + Sync + 'static {
    /// The devices that one channel's ids may use. By default they are the process's.
    type Registry: Clone + Default + Send + Sync;

    /// What carries their connections. For shm0, the device is open for as long as `registry` lives.
    fn transport_kind(registry: &Self::Registry) -> Result<TransportKind>;
    /// Opens the device, unless it is open.
    fn find(registry: &Self::Registry, key: DeviceKey) -> Result<Self>;
    /// Its limits.
    fn attributes(&self) -> &DeviceAttributes;
    /// Notes that the kernel is removing it.
    fn set_removed(&self);
}

/// A QP that an id moves through its states.
pub trait QueuePair {
    /// Its number.
    fn number(&self) -> u32;
    /// Whether it takes its receives from an SRQ.
    fn has_srq(&self) -> bool;
    /// `ibv_modify_qp`.
    fn modify(&self, attributes: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()>;
    /// Its ECE options, which are zero on a device that has none.
    fn ece(&self) -> Result<Ece>;
    /// Sets them, on a device that has any.
    fn set_ece(&self, ece: Ece) -> Result<()>;
    /// `ibv_attach_mcast`.
    fn attach(&self, gid: &ibv_gid, lid: u16) -> Result<()>;
    /// `ibv_detach_mcast`.
    fn detach(&self, gid: &ibv_gid, lid: u16) -> Result<()>;
}
