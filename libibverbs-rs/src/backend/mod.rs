//! The providers' objects with their types erased, so that no public type names a provider. A post
//! or a poll is one indirect call, as it is in C.

mod adapter;
mod handle;
mod piece;
mod post;

use std::{any::Any, mem::MaybeUninit, os::fd::BorrowedFd, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Device, Keys, QpGrant, QpSpec, Region, Rejected, Result, SendRequest, WorkError,
};

pub use self::{
    adapter::{Erase, erase},
    handle::Handle,
    piece::{Piece, Why},
};

/// How many completions are taken from the device at once.
pub const BATCH: usize = 16;

/// What a poll fills. The error is here so that the count can come back in a register.
#[repr(C)]
pub struct Batch {
    pub completions: [MaybeUninit<ibv_wc>; BATCH],
    pub stamps: [u64; BATCH],
    pub error: Option<WorkError>,
}

impl Batch {
    #[inline(always)]
    fn count(&mut self, polled: Result<usize, WorkError>) -> usize {
        polled.map_err(|error| self.error = Some(error)).unwrap_or(0)
    }
}

/// A request for a send queue.
pub type Job<'a> = SendRequest<'a, Box<dyn Address>>;
/// What to make a QP of.
pub type ErasedQpSpec<'a> = QpSpec<'a, Box<dyn Pd>, Arc<dyn Cq>, Arc<dyn Srq>>;
/// Adds a request, and its XRC SRQ, to a batch.
pub type Push<'a> = &'a mut dyn FnMut(&Job<'_>, u32) -> Result<(), WorkError>;

/// An open device. It refuses the objects of any other.
pub trait Backend: Send + Sync {
    fn provider(&self) -> &dyn Any;
    fn device(&self) -> &dyn Device;
    fn alloc_pd(&self) -> Result<Box<dyn Pd>>;
    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Box<dyn Xrcd>>;
    fn create_channel(&self) -> Result<Box<dyn Channel>>;
    fn create_cq(&self, spec: &CqSpec<'_, Box<dyn Channel>>) -> Result<(Arc<dyn Cq>, u32)>;
    fn create_qp(&self, spec: &ErasedQpSpec<'_>) -> Result<(Arc<dyn Qp>, QpGrant)>;
    fn create_xrc_target(&self, xrcd: &dyn Xrcd, cookie: Cookie) -> Result<(Arc<dyn Qp>, u32)>;
    /// Returns the number of an XRC SRQ too.
    fn create_srq(
        &self,
        pd: &dyn Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(&dyn Xrcd, &dyn Cq)>,
        cookie: Cookie,
    ) -> Result<(Arc<dyn Srq>, u32)>;
}

pub trait Object: Any + Send + Sync {
    /// The provider's own object.
    fn inner(&self) -> &dyn Any;
}

pub trait Channel: Object {
    fn fd(&self) -> BorrowedFd<'_>;
    fn event(&self) -> Result<Cookie>;
}

// The owner of each of the rest destroys it when it is itself dropped, and so never uses it after.

/// Destroys a window, which is all that is done with the provider's object of one.
pub type Destroy = Box<dyn Fn() -> Result<()> + Send + Sync>;

pub trait Pd: Object {
    /// # Safety
    ///
    /// As for [`Provider::reg_mr`](ibvrs_core::Provider::reg_mr).
    unsafe fn reg_mr(&self, region: &Region) -> Result<(Box<dyn Mr>, Keys)>;
    fn reg_dmabuf_mr(&self, dmabuf: BorrowedFd<'_>, region: &Region)
    -> Result<(Box<dyn Mr>, Keys)>;
    /// Faults in on-demand memory for writing, and waits for that.
    fn prefetch(&self, piece: ibv_sge) -> Result<()>;
    fn alloc_mw(&self, kind: ibv_mw_type) -> Result<(Destroy, Keys)>;
    fn create_address(&self, attr: &ibv_ah_attr) -> Result<Box<dyn Address>>;
    fn destroy(&self) -> Result<()>;
}

pub trait Mr: Object {
    fn destroy(&self) -> Result<()>;
}

pub trait Xrcd: Object {
    fn destroy(&self) -> Result<()>;
}

pub trait Cq: Object {
    /// Fills the start of the batch, and returns how much of it. If none, the batch may have an error.
    fn poll(&self, into: &mut Batch) -> usize;
    /// The same for a CQ that notes times.
    fn poll_stamped(&self, into: &mut Batch) -> usize;
    fn arm(&self, solicited_only: bool) -> Result<(), WorkError>;
    fn resize(&self, entries: u32) -> Result<u32>;
    fn destroy(&self) -> Result<()>;
}

pub trait Receives: Object {
    /// # Safety
    ///
    /// As for [`RecvBatch::push`](ibvrs_core::RecvBatch::push).
    unsafe fn receive(&self, id: u64, sges: &[ibv_sge]) -> Result<(), Rejected>;
    /// The same, in a copy of the provider's code for one piece.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    unsafe fn receive_piece(&self, id: u64, piece: Piece, why: &mut Why) -> bool;
}

pub trait Qp: Receives {
    /// # Safety
    ///
    /// As for [`SendBatch::push`](ibvrs_core::SendBatch::push).
    unsafe fn send(&self, job: &Job<'_>, srq: u32) -> Result<(), Rejected>;
    /// The same, in a copy of the provider's code for an `IBV_WR_SEND` of one piece to a connected
    /// peer, which is not inline.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    unsafe fn send_piece(
        &self,
        id: u64,
        piece: Piece,
        flags: ibv_send_flags,
        why: &mut Why,
    ) -> bool;
    /// The same for one that is inline.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    unsafe fn send_inline(
        &self,
        id: u64,
        piece: Piece,
        flags: ibv_send_flags,
        why: &mut Why,
    ) -> bool;
    /// Posts what `fill` pushes, with one doorbell.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), of each request.
    unsafe fn send_all(&self, fill: &mut dyn FnMut(Push<'_>)) -> Result<(), Rejected>;
    fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()>;
    fn state(&self) -> Result<ibv_qp_state>;
    fn set_multicast(&self, gid: &ibv_gid, lid: u16, member: bool) -> Result<()>;
    fn destroy(&self) -> Result<()>;
}

pub trait Srq: Receives {
    fn bound(&self) -> &dyn Any;
    fn set_limit(&self, limit: u32) -> Result<()>;
    fn destroy(&self) -> Result<()>;
}

pub trait Address: Object {
    fn destroy(&self) -> Result<()>;
}
