//! What the manager needs of verbs. `librdmacm.so.1` implements it over libibverbs' C interface,
//! and `cm-client` over the Rust one.

use std::{mem::MaybeUninit, os::fd::AsFd};

use ibvrs_abi::verbs::*;
use ibvrs_core::Result;

use crate::{Ece, Medium};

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

/// What does not change while a device is open.
#[derive(Clone, Debug)]
pub struct Facts {
    /// InfiniBand's, which RoCE shares, or iWARP.
    pub transport: ibv_transport_type,
    /// The depth of a work queue.
    pub max_qp_wr: u32,
    /// How many reads and atomics a QP starts at once.
    pub max_initiator_depth: u8,
    /// How many it serves at once.
    pub max_responder_resources: u8,
    /// Whether anything but the end of a peer can make it unreachable. On shm0 nothing can.
    pub has_link: bool,
    /// For each port from 1 on, whether it is Ethernet.
    pub ethernet: Vec<bool>,
}

impl Facts {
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
    fn medium(registry: &Self::Registry) -> Result<Medium>;
    /// Opens the device, unless it is open.
    fn find(registry: &Self::Registry, key: DeviceKey) -> Result<Self>;
    /// Its limits.
    fn facts(&self) -> &Facts;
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

/// What rsockets need beyond a [`Device`].
pub trait DataPath: Device {
    /// A QP with its CQ.
    type Queues: Queues<AddressHandle = Self::AddressHandle>;
    /// Deregistered when dropped.
    type Region: Region;
    /// Destroyed when dropped.
    type AddressHandle: Send + Sync;

    /// Makes a QP in RESET, and updates `cap` to what it has.
    fn create_queues(&self, kind: ibv_qp_type, cap: &mut ibv_qp_cap) -> Result<Self::Queues>;
    /// `ibv_reg_mr`.
    ///
    /// # Safety
    ///
    /// Until the region is dropped the memory stays mapped, and the device may read and write it.
    #[allow(unsafe_code)]
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: ibv_access_flags,
    ) -> Result<Self::Region>;
    /// An address handle for a path from this port.
    fn create_address(&self, port: u8, path: &ibv_sa_path_rec) -> Result<Self::AddressHandle>;
}

/// Registered memory.
pub trait Region: Send + Sync {
    /// The key for this end's requests.
    fn lkey(&self) -> u32;
    /// The key for the peer's.
    fn rkey(&self) -> u32;
}

/// A QP, one CQ for both its queues, and that CQ's channel, which is the descriptor.
///
/// Posting is safe, because the device touches only what was registered.
pub trait Queues: AsFd + Send + Sync + 'static {
    /// As in [`DataPath`].
    type AddressHandle;

    /// The QP.
    fn qp(&self) -> impl QueuePair;
    /// Posts one or two requests, with one doorbell.
    fn send(
        &self,
        first: Work<'_, Self::AddressHandle>,
        second: Option<Work<'_, Self::AddressHandle>>,
    ) -> Result<()>;
    /// Posts a receive. An SGE of length 0 stands for none.
    fn receive(&self, id: u64, into: ibv_sge) -> Result<()>;
    /// Takes completions.
    fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]>;
    /// Asks for an event at the next completion.
    fn arm(&self) -> Result<()>;
    /// Waits for that event, and acknowledges it.
    fn take_event(&self) -> Result<()>;
}

/// A request for a send queue.
pub struct Work<'a, A> {
    /// The id of its completion. Without one it completes only if it fails.
    pub id: Option<u64>,
    /// What it carries.
    pub payload: Payload<'a>,
    /// Where to.
    pub operation: Operation<'a, A>,
}

/// The data of a [`Work`].
pub enum Payload<'a> {
    /// Copied while it is posted.
    Inline(&'a [u8]),
    /// In registered memory. SGEs of length 0 come last, and stand for none.
    Registered([ibv_sge; 2]),
}

/// The kind of a [`Work`].
#[allow(missing_docs, reason = "the fields are those of `ibv_send_wr`")]
pub enum Operation<'a, A> {
    /// An RDMA write. The immediate data is in host byte order.
    Write { address: u64, rkey: u32, immediate: Option<u32> },
    /// A send on a connection.
    Send,
    /// A send on a UD QP, with the manager's Q_Key.
    SendTo { address: &'a A, qp_num: u32 },
}
