//! The provider contract: a type for each object of the verbs, and the verbs on them.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
};

use ibvrs_abi::verbs::*;

use crate::{Cookie, Device, Error, EventCounts, RecvBatch, Result, SendBatch, WorkError};

/// A new object, and what the device granted it, which may be more than was asked.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Created<T, Granted = ()> {
    pub object: T,
    pub handle: u32,
    pub granted: Granted,
}

/// The numbers of a memory region, or of a memory window, which has no `lkey`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Keys {
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The address in this process, or the offset into a dma-buf.
    pub start: u64,
    /// In bytes.
    pub length: u64,
    /// The address by which work requests name the first byte.
    pub iova: u64,
    /// What the device and its peers may do.
    pub access: ibv_access_flags,
}

/// What to make a CQ of.
#[allow(missing_docs)]
pub struct CqSpec<'a, Channel> {
    pub entries: u32,
    pub channel: Option<&'a Channel>,
    pub vector: u32,
    pub options: CqOptions<'a>,
    pub cookie: Cookie,
}

/// What only an extended CQ can ask for.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CqOptions<'a> {
    pub ignore_overrun: bool,
    /// Whether it is to note the time of each completion. Only asked of a provider that
    /// [can](Provider::STAMPS).
    pub timestamps: bool,
    /// Whether the program has promised that no two threads use it at once.
    pub single_threaded: bool,
    pub parent: Option<&'a std::sync::Arc<crate::ParentDomain>>,
    /// The `EFADV_WC_EX_*` fields.
    pub driver_fields: u64,
}

/// What a vendor's interface adds to a QP: for EFA, the fields of `efadv_qp_init_attr`.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct DriverOptions {
    /// Which of the driver's own types `IBV_QPT_DRIVER` means. EFA's SRD is 0.
    pub kind: u32,
    pub flags: u16,
    pub service_level: u8,
}

/// What to make a QP of.
#[allow(missing_docs)]
pub struct QpSpec<'a, Pd, Cq, Srq> {
    pub kind: ibv_qp_type,
    pub driver: DriverOptions,
    /// What it will send, if that is less than all that it can. The size of its entries may depend on it.
    pub operations: Option<ibv_qp_create_send_ops_flags>,
    pub pd: &'a Pd,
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

/// An open device of one kind, with whatever its provider keeps for that context. Dropping it closes
/// the device, and ends every object that it made.
///
/// Objects are used only with the provider that made them. A verb that destroys one leaves it whole
/// if it fails; after one that succeeds, the object is only dropped. Verbs that only some devices
/// have fail with `EOPNOTSUPP` by default.
///
/// The data path (`poll_cq`, `begin_*` and the batches) allocates only to queue an event, and is
/// inlined into the functions that programs call.
#[allow(unsafe_code, unused_variables)]
pub trait Provider: Send + Sync + 'static {
    /// A protection domain.
    type Pd: Send + Sync;
    /// A memory region.
    type Mr: Send + Sync;
    /// A memory window.
    type Mw: Send + Sync;
    /// An XRC domain.
    type Xrcd: Send + Sync;
    /// A completion channel: readable while [`cq_event`](Self::cq_event) has something to return.
    type Channel: AsFd + Send + Sync;
    /// A completion queue.
    type Cq: Send + Sync;
    /// A queue pair. Where its completions have to be taken out of its CQs when it is destroyed or
    /// reset, it keeps its own references to those.
    type Qp: Send + Sync;
    /// A shared receive queue.
    type Srq: Send + Sync;
    /// An address handle.
    type Ah: Send + Sync;
    /// Sends on their way into a QP.
    type Sends<'a>: SendBatch<Self::Ah>;
    /// Receives on their way into a QP or an SRQ.
    type Recvs<'a>: RecvBatch;

    /// Whether a CQ can be asked to note the time of each completion.
    const STAMPS: bool = false;

    /// The device's queries and events.
    fn device(&self) -> &impl Device;

    /// `ibv_alloc_pd`.
    fn alloc_pd(&self) -> Result<Created<Self::Pd>>;
    /// `ibv_dealloc_pd`.
    fn dealloc_pd(&self, pd: &Self::Pd) -> Result<()>;

    /// `ibv_reg_mr_iova2`.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the memory stays mapped, and the device and its peers may do to
    /// it whatever `region.access` allows.
    unsafe fn reg_mr(&self, pd: &Self::Pd, region: &Region) -> Result<(Self::Mr, Keys)>;
    /// `ibv_reg_dmabuf_mr`.
    fn reg_dmabuf_mr(&self, pd: &Self::Pd, fd: i32, region: &Region) -> Result<(Self::Mr, Keys)> {
        Err(Error::unsupported("dma-buf regions"))
    }
    /// `ibv_rereg_mr`. `pd` is the one that the region is to have, changed or not. Of `region`, only
    /// what `change` names is used.
    ///
    /// # Safety
    ///
    /// As for [`reg_mr`](Self::reg_mr), with the region as changed.
    unsafe fn rereg_mr(
        &self,
        mr: &Self::Mr,
        change: ibv_rereg_mr_flags,
        pd: &Self::Pd,
        region: &Region,
    ) -> Result<Keys> {
        Err(Error::unsupported("re-registration"))
    }
    /// `ibv_advise_mr`.
    fn advise_mr(&self, pd: &Self::Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        Err(Error::unsupported("advice about on-demand paging"))
    }
    /// `ibv_dereg_mr`. Once it returns, nothing touches the memory through this region again.
    fn dereg_mr(&self, mr: &Self::Mr) -> Result<()>;

    /// `ibv_alloc_mw`.
    fn alloc_mw(&self, pd: &Self::Pd, kind: ibv_mw_type) -> Result<(Self::Mw, Keys)> {
        Err(Error::unsupported("memory windows"))
    }
    /// `ibv_dealloc_mw`.
    fn dealloc_mw(&self, mw: &Self::Mw) -> Result<()> {
        Err(Error::unsupported("memory windows"))
    }

    /// `ibv_open_xrcd`, of the domain of a file or else of a new one.
    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Created<Self::Xrcd>> {
        Err(Error::unsupported("XRC"))
    }
    /// `ibv_close_xrcd`.
    fn close_xrcd(&self, xrcd: &Self::Xrcd) -> Result<()> {
        Err(Error::unsupported("XRC"))
    }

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
    /// The same, for a caller that takes many at a time. [`poll_cq`](Self::poll_cq) is tuned for taking one.
    #[inline(always)]
    fn poll_many(
        &self,
        cq: &Self::Cq,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, WorkError> {
        self.poll_cq(cq, out)
    }
    /// The same, of a CQ that [notes times](CqOptions::timestamps), which go into `stamps`.
    fn poll_stamped(
        &self,
        cq: &Self::Cq,
        out: &mut [MaybeUninit<ibv_wc>],
        stamps: &mut [u64],
    ) -> Result<usize, WorkError> {
        Err(WorkError::Kernel(crate::Errno::EOPNOTSUPP))
    }
    /// `ibv_destroy_cq`.
    fn destroy_cq(&self, cq: &Self::Cq) -> Result<EventCounts>;

    /// The operations that a QP of this kind can send; none if the device lacks the kind.
    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags;
    /// `ibv_create_qp`.
    fn create_qp(
        &self,
        spec: &QpSpec<'_, Self::Pd, Self::Cq, Self::Srq>,
    ) -> Result<Created<Self::Qp, QpGrant>>;
    /// Makes the receiving end of an XRC connection or, given its `number`, opens one.
    fn xrc_target(
        &self,
        xrcd: &Self::Xrcd,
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
        pd: &Self::Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Self::Srq, ibv_srq_attr>>;
    /// Makes an SRQ of an XRC domain, whose receives complete on `cq`. Its handle is its number.
    fn create_xrc_srq(
        &self,
        pd: &Self::Pd,
        attr: &ibv_srq_attr,
        (xrcd, cq): (&Self::Xrcd, &Self::Cq),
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
    fn create_ah(&self, pd: &Self::Pd, attr: &ibv_ah_attr) -> Result<Created<Self::Ah>> {
        Err(Error::unsupported("address handles"))
    }
    /// `ibv_destroy_ah`.
    fn destroy_ah(&self, ah: &Self::Ah) -> Result<()> {
        Err(Error::unsupported("address handles"))
    }
}
