//! The verbs that rsockets need. `librdmacm.so.1` implements them over libibverbs' C interface, and
//! the fuzz target with a mock.

use std::{mem::MaybeUninit, os::fd::AsFd};

use ibvrs_abi::verbs::*;
use ibvrs_cm::verbs::{Device, QueuePair};
use ibvrs_core::Result;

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
        first: SendWr<'_, Self::AddressHandle>,
        second: Option<SendWr<'_, Self::AddressHandle>>,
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
pub struct SendWr<'a, A> {
    /// The id of its completion. Without one it completes only if it fails.
    pub id: Option<u64>,
    /// What it carries.
    pub payload: Payload<'a>,
    /// Where to.
    pub operation: Operation<'a, A>,
}

/// The data of a [`SendWr`].
pub enum Payload<'a> {
    /// Copied while it is posted.
    Inline(&'a [u8]),
    /// In registered memory. SGEs of length 0 come last, and stand for none.
    Registered([ibv_sge; 2]),
}

/// The kind of a [`SendWr`].
#[allow(missing_docs, reason = "the fields are those of `ibv_send_wr`")]
pub enum Operation<'a, A> {
    /// An RDMA write. The immediate data is in host byte order.
    Write { address: u64, rkey: u32, immediate: Option<u32> },
    /// A send on a connection.
    Send,
    /// A send on a UD QP, with the manager's Q_Key.
    SendTo { address: &'a A, qp_num: u32 },
}
