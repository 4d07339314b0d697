//! The verbs. iWARP has no address handles or multicast, and siw has no windows and cannot resize a CQ.

#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::*;
use ibvrs_uverbs::{Pd, Queue, SrqKind, Udata, read_cq_event, refused};

use crate::{
    Siw,
    cq::{Completions, Cqe},
    qp::{MAX_INLINE, WorkQueues},
    recv::{RecvQueue, Recvs},
    send::Sends,
};

type Cq = Queue<Completions>;
type Qp = Queue<WorkQueues>;
type Srq = Queue<RecvQueue>;

impl Provider for Siw {
    type Pd = Pd;
    type Mr = u32;
    type Mw = ();
    type Xrcd = ();
    type Channel = OwnedFd;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Ah = ();
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn device(&self) -> &impl Device {
        &self.context
    }

    fn alloc_pd(&self) -> Result<Created<Pd>> {
        self.context.alloc_pd(Udata::default())
    }

    fn dealloc_pd(&self, pd: &Pd) -> Result<()> {
        self.context.uverbs.dealloc_pd(*pd).map_err(refused)
    }

    unsafe fn reg_mr(&self, pd: &Pd, region: &Region) -> Result<(u32, Keys)> {
        // The kernel would ignore it without a word.
        if region.iova != region.start {
            return Err(Error::unsupported("an iova other than the region's address"));
        }
        let (request, mut reply) = (siw_ureq_reg_mr::default(), siw_uresp_reg_mr::default());
        // SAFETY: the command has the contract of this verb.
        let keys = unsafe { self.context.reg_mr(*pd, region, Udata::new(&request, &mut reply)) }?;
        Ok((keys.handle, keys))
    }

    fn dereg_mr(&self, mr: &u32) -> Result<()> {
        self.context.uverbs.dereg_mr(*mr).map_err(refused)
    }

    fn create_channel(&self) -> Result<OwnedFd> {
        self.context.uverbs.create_channel().map_err(refused)
    }

    fn cq_event(&self, channel: &OwnedFd) -> Result<Cookie> {
        read_cq_event(channel.as_fd()).map_err(refused)
    }

    fn create_cq(&self, spec: &CqSpec<'_, OwnedFd>) -> Result<Created<Cq, u32>> {
        self.context.create_cq(spec, &(), |reply, _| Completions::map(&self.context.uverbs, &reply))
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result<(), WorkError> {
        cq.inner.arm(solicited_only);
        Ok(())
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        Ok(cq.inner.poll(out))
    }

    fn destroy_cq(&self, cq: &Cq) -> Result<EventCounts> {
        self.context.uverbs.destroy_cq(cq.handle).map_err(refused)
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_INV;
        match kind {
            IBV_QPT_RC => sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
            _ => ibv_qp_create_send_ops_flags::empty(),
        }
    }

    fn create_qp(&self, spec: &QpSpec<'_, Pd, Cq, Srq>) -> Result<Created<Qp, QpGrant>> {
        self.context.create_qp(spec, MAX_INLINE, &(), |reply, handle, QpGrant { cap, .. }| {
            cap.max_inline_data = MAX_INLINE;
            WorkQueues::map(
                &self.context.uverbs,
                &reply,
                (handle, *cap, spec.signal_all),
                spec.srq.is_some(),
            )
        })
    }

    fn modify_qp(&self, qp: &Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.context.modify_qp((qp.handle, IBV_QPT_RC), attr, mask, Udata::default())
    }

    fn query_qp(&self, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        self.context.uverbs.query_qp(qp.handle, mask).map_err(refused)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        Sends::begin(&self.context.uverbs, &qp.inner)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Qp) -> Result<Recvs<'a>, WorkError> {
        qp.inner.recv.as_ref().map(RecvQueue::begin).ok_or(WorkError::HasSrq)
    }

    fn destroy_qp(&self, qp: &Qp) -> Result<EventCounts> {
        self.context.uverbs.destroy_qp(qp.handle).map_err(refused)
    }

    fn create_srq(
        &self,
        pd: &Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        self.context.create_srq(
            (SrqKind::Basic, *pd, attr, cookie),
            &(),
            |reply: siw_uresp_create_srq, granted| {
                RecvQueue::map(&self.context.uverbs, reply.srq_key, reply.num_rqe, granted.max_sge)
            },
        )
    }

    fn modify_srq(&self, srq: &Srq, attr: &ibv_srq_attr, mask: ibv_srq_attr_mask) -> Result<()> {
        self.context.modify_srq(srq.handle, attr, mask, Udata::default())
    }

    fn query_srq(&self, srq: &Srq) -> Result<ibv_srq_attr> {
        self.context.uverbs.query_srq(srq.handle).map_err(refused)
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Srq) -> Recvs<'a> {
        srq.inner.begin()
    }

    fn destroy_srq(&self, srq: &Srq) -> Result<EventCounts> {
        self.context.uverbs.destroy_srq(srq.handle).map_err(refused)
    }
}

impl Extended for Siw {
    type Builder<'a> = Sends<'a>;
    type Cqe = Cqe;

    #[inline(always)]
    fn start_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        self.begin_sends(qp)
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
