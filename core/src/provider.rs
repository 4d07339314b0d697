//! The verbs whose objects hold state in this process: the queues, and the data path.

use std::{mem::MaybeUninit, os::fd::AsFd};

use ibvrs_abi::verbs::*;

use crate::{
    Cookie, Device, Error, EventCounts, Pd, RecvBatch, Result, SendBatch, WorkError, Xrcd,
};

/// A new object, and what the device granted it, which may be more than was asked.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Created<T, Granted = ()> {
    pub object: T,
    pub handle: u32,
    pub granted: Granted,
}

/// What to make a CQ of.
#[allow(missing_docs)]
pub struct CqSpec<'a, Channel> {
    pub entries: u32,
    pub channel: Option<&'a Channel>,
    pub vector: u32,
    pub ignore_overrun: bool,
    pub cookie: Cookie,
}

/// What to make a QP of.
#[allow(missing_docs)]
pub struct QpSpec<'a, Cq, Srq> {
    pub kind: ibv_qp_type,
    pub pd: Pd,
    pub send_cq: &'a Cq,
    pub recv_cq: &'a Cq,
    pub srq: Option<&'a Srq>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub cookie: Cookie,
}

/// What a new QP was granted.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct QpGrant {
    pub number: u32,
    pub cap: ibv_qp_cap,
}

/// A kind of device.
///
/// Objects are used only with the device that made them. A `destroy_*` that fails leaves its
/// object whole; after one that succeeds, the object is only dropped.
///
/// The data path (`poll_cq`, `begin_*` and the batches) allocates nothing, and is inlined into the
/// functions that C calls.
#[allow(unused_variables)]
pub trait Provider: Device {
    /// A completion channel: readable while [`cq_event`](Self::cq_event) has something to return.
    type Channel: AsFd + Send + Sync;
    /// A completion queue.
    type Cq: Send + Sync;
    /// A queue pair.
    type Qp: Send + Sync;
    /// A shared receive queue.
    type Srq: Send + Sync;
    /// An address handle.
    type Ah: Send + Sync;
    /// Sends on their way into a QP.
    type Sends<'a>: SendBatch<Self::Ah>;
    /// Receives on their way into a QP or an SRQ.
    type Recvs<'a>: RecvBatch;

    /// `ibv_create_comp_channel`.
    fn create_channel(&self) -> Result<Self::Channel>;
    /// Takes the next completion event. Blocks as [`Device::async_event`] does.
    fn cq_event(&self, channel: &Self::Channel) -> Result<Cookie>;

    /// `ibv_create_cq`. Grants a number of entries.
    fn create_cq(&self, spec: &CqSpec<'_, Self::Channel>) -> Result<Created<Self::Cq, u32>>;
    /// `ibv_resize_cq`. Returns the entries granted.
    fn resize_cq(&self, cq: &Self::Cq, entries: u32) -> Result<u32> {
        Err(Error::unsupported("resizing a CQ"))
    }
    /// `ibv_modify_cq`.
    fn modify_cq(&self, cq: &Self::Cq, attr: &ibv_modify_cq_attr) -> Result<()> {
        Err(Error::unsupported("CQ moderation"))
    }
    /// `ibv_req_notify_cq`.
    fn arm_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result<(), WorkError>;
    /// `ibv_poll_cq`: fills the start of `out`, and returns how much of it.
    fn poll_cq(&self, cq: &Self::Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError>;
    /// Has a new CQ note the time of each completion, by [`Device::clock`].
    fn stamp_cq(&self, cq: &Self::Cq) -> Result<()> {
        Err(Error::unsupported("completion timestamps"))
    }
    /// Polls one completion of such a CQ, and returns its time.
    fn poll_stamped(
        &self,
        cq: &Self::Cq,
        out: &mut MaybeUninit<ibv_wc>,
    ) -> Result<Option<u64>, WorkError> {
        Err(WorkError::Invalid(&"the CQ has no timestamps"))
    }
    /// `ibv_destroy_cq`.
    fn destroy_cq(&self, cq: &Self::Cq) -> Result<EventCounts>;

    /// The operations that a QP of this kind can send; none if the device lacks the kind.
    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags;
    /// `ibv_create_qp`.
    fn create_qp(
        &self,
        spec: &QpSpec<'_, Self::Cq, Self::Srq>,
    ) -> Result<Created<Self::Qp, QpGrant>>;
    /// Makes the receiving end of an XRC connection or, given its `number`, opens one.
    fn xrc_target(
        &self,
        xrcd: Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<Self::Qp, u32>> {
        Err(Error::unsupported("XRC"))
    }
    /// `ibv_modify_qp`. The attributes outside `mask` are zero.
    fn modify_qp(&self, qp: &Self::Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()>;
    /// `ibv_query_qp`: at least the attributes in `mask`, and whether every send is signalled.
    fn query_qp(&self, qp: &Self::Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)>;
    /// `ibv_attach_mcast`, or `ibv_detach_mcast` if not `member`.
    fn set_multicast(&self, qp: &Self::Qp, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }
    /// Locks the send queue until the batch is committed or dropped.
    fn begin_sends<'a>(&'a self, qp: &'a Self::Qp) -> Self::Sends<'a>;
    /// Locks the receive queue until the batch is committed or dropped.
    fn begin_recvs<'a>(&'a self, qp: &'a Self::Qp) -> Result<Self::Recvs<'a>, WorkError>;
    /// `ibv_destroy_qp`.
    fn destroy_qp(&self, qp: &Self::Qp) -> Result<EventCounts>;

    /// `ibv_create_srq`.
    fn create_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Self::Srq, ibv_srq_attr>>;
    /// Makes an SRQ of an XRC domain, whose receives complete on `cq`. Its handle is its number.
    fn create_xrc_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        (xrcd, cq): (Xrcd, &Self::Cq),
        cookie: Cookie,
    ) -> Result<Created<Self::Srq, ibv_srq_attr>> {
        Err(Error::unsupported("XRC"))
    }
    /// `ibv_modify_srq`.
    fn modify_srq(
        &self,
        srq: &Self::Srq,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()>;
    /// `ibv_query_srq`.
    fn query_srq(&self, srq: &Self::Srq) -> Result<ibv_srq_attr>;
    /// Locks the shared receive queue until the batch is committed or dropped.
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Self::Srq) -> Self::Recvs<'a>;
    /// `ibv_destroy_srq`.
    fn destroy_srq(&self, srq: &Self::Srq) -> Result<EventCounts>;

    /// `ibv_create_ah`.
    fn create_ah(&self, pd: Pd, attr: &ibv_ah_attr) -> Result<Created<Self::Ah>>;
    /// `ibv_destroy_ah`.
    fn destroy_ah(&self, ah: &Self::Ah) -> Result<()>;
}
