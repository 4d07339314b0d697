//! The verbs. Those that involve no queue are the kernel's commands.

use std::{mem::MaybeUninit, sync::Arc};

use ibvrs_abi::{kernel::efa::*, verbs::*};
use ibvrs_core::*;
use ibvrs_uverbs::{Channel, Domain, Queue, Udata, refused};

use crate::{
    Efa,
    cq::Cq,
    cqe::Cqe,
    qp::Qp,
    recv::Recvs,
    send::{Ah, Sends},
};

/// None is ever made.
type Srq = Queue<()>;

fn no_srq<T>() -> Result<T> {
    Err(Error::unsupported("shared receive queues"))
}

impl Provider for Efa {
    type Pd = Domain;
    type Mr = u32;
    type Mw = ();
    type Xrcd = ();
    type Channel = Channel;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Ah = Ah;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn device(&self) -> &impl Device {
        &self.context
    }

    fn alloc_pd(&self) -> Result<Created<Domain>> {
        self.context.alloc_pd(Udata::reply(&mut efa_ibv_alloc_pd_resp::default())).map(Domain::new)
    }

    fn dealloc_pd(&self, pd: &Domain) -> Result<()> {
        pd.dealloc(&self.context.uverbs)
    }

    unsafe fn reg_mr(&self, pd: &Domain, region: &Region) -> Result<(u32, Keys)> {
        // SAFETY: the command has the contract of this verb.
        unsafe { self.context.reg_mr(pd.pd(), region, Udata::default()) }
            .map(|keys| (keys.handle, keys))
    }

    fn reg_dmabuf_mr(&self, pd: &Domain, fd: i32, region: &Region) -> Result<(u32, Keys)> {
        self.context.reg_dmabuf_mr(pd.pd(), fd, region).map(|keys| (keys.handle, keys))
    }

    fn dereg_mr(&self, mr: &u32) -> Result<()> {
        self.context.uverbs.dereg_mr(*mr).map_err(refused)
    }

    fn create_channel(&self) -> Result<Channel> {
        Channel::create(&self.context.uverbs)
    }

    fn cq_event(&self, channel: &Channel) -> Result<Cookie> {
        channel.event()
    }

    fn create_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Cq, u32>> {
        self.new_cq(spec)
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result<(), WorkError> {
        cq.inner.arm(solicited_only)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        Ok(cq.inner.poll(out))
    }

    fn destroy_cq(&self, cq: &Cq) -> Result<EventCounts> {
        self.context.uverbs.destroy_cq(cq.handle).map_err(refused)
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        self.operations(kind)
    }

    fn create_qp(&self, spec: &QpSpec<'_, Domain, Cq, Srq>) -> Result<Created<Qp, QpGrant>> {
        self.new_qp(spec)
    }

    fn modify_qp(&self, qp: &Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.change_qp(qp, attr, mask)
    }

    fn query_qp(&self, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        self.context.uverbs.query_qp(qp.handle, mask).map_err(refused)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        Sends::begin(&qp.inner.send)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Qp) -> Result<Recvs<'a>, WorkError> {
        qp.inner.recv.as_ref().map(Recvs::begin).ok_or(WorkError::QueueFull(0))
    }

    fn destroy_qp(&self, qp: &Qp) -> Result<EventCounts> {
        self.end_qp(qp)
    }

    fn create_srq(
        &self,
        _: &Domain,
        _: &ibv_srq_attr,
        _: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        no_srq()
    }

    fn modify_srq(&self, _: &Srq, _: &ibv_srq_attr, _: ibv_srq_attr_mask) -> Result<()> {
        no_srq()
    }

    fn query_srq(&self, _: &Srq) -> Result<ibv_srq_attr> {
        no_srq()
    }

    fn begin_srq_recvs<'a>(&'a self, _: &'a Srq) -> Recvs<'a> {
        unreachable!("no SRQ is ever made")
    }

    fn destroy_srq(&self, _: &Srq) -> Result<EventCounts> {
        no_srq()
    }

    fn create_ah(&self, pd: &Domain, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        let mut reply = efa_ibv_create_ah_resp::default();
        let handle = (self.context.uverbs.create_ah(pd.pd(), attr, 0, Udata::reply(&mut reply)))
            .map_err(|errno| self.context.inquiry().no_address(errno, attr))?;
        Ok(Created { object: Ah { handle, number: reply.efa_address_handle }, handle, granted: () })
    }

    fn destroy_ah(&self, ah: &Ah) -> Result<()> {
        self.context.uverbs.destroy_ah(ah.handle).map_err(refused)
    }
}

impl Extended for Efa {
    type Builder<'a> = Sends<'a>;
    type Cqe = Cqe;

    const POSTS_ALONE: bool = true;

    #[inline(always)]
    fn is_datagram(_: ibv_qp_type) -> bool {
        true
    }

    #[inline(always)]
    fn start_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        self.begin_sends(qp)
    }

    fn builder_errno(error: WorkError) -> Errno {
        error.errno()
    }

    fn alloc_td(&self) -> Result<ThreadDomain> {
        Ok(Arc::new(()))
    }

    unsafe fn parent_domain(&self, pd: &Domain, parent: ParentDomain) -> Result<Domain> {
        match parent.allocator {
            Some(_) => Err(Error::unsupported("allocators in a parent domain")),
            None => pd.with_parent(parent),
        }
    }

    fn parent(pd: &Domain) -> Option<&Arc<ParentDomain>> {
        pd.parent()
    }

    #[inline(always)]
    fn start_poll(&self, cq: &Cq) -> Result<Option<Cqe>, WorkError> {
        Ok(cq.inner.start_poll())
    }

    #[inline(always)]
    unsafe fn next_poll(&self, cq: &Cq) -> Result<Option<Cqe>, WorkError> {
        // SAFETY: by this verb's contract, this thread has the lock that `start_poll` kept.
        Ok(unsafe { cq.inner.next_poll() })
    }

    #[inline(always)]
    unsafe fn end_poll(&self, cq: &Cq) {
        // SAFETY: likewise.
        unsafe { cq.inner.end_poll() }
    }
}
