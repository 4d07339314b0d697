//! The verbs. Those that involve no ring are the kernel's commands, with no private data.

#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

use ibvrs_abi::{kernel::rxe::rxe_create_srq_resp, verbs::*};
use ibvrs_core::*;
use ibvrs_uverbs::{Pd, Queue, SrqKind, Udata, read_cq_event, refused};

use crate::{
    Rxe,
    cq::{Completions, Cqe},
    qp::{Ah, WorkQueues},
    recv::{RecvQueue, Recvs, modify_srq},
    send::{Builder, Sends, operations},
};

/// The most inline data that the kernel grants.
const MAX_INLINE: u32 = 512;

type Cq = Queue<Completions>;
pub type Qp = Queue<WorkQueues>;
type Srq = Queue<SpinLock<RecvQueue>>;

impl Provider for Rxe {
    type Pd = Pd;
    type Mr = u32;
    type Mw = u32;
    type Xrcd = ();
    type Channel = OwnedFd;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Ah = Ah;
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
        // SAFETY: the command has the contract of this verb.
        unsafe { self.context.reg_mr(*pd, region, Udata::default()) }
            .map(|keys| (keys.handle, keys))
    }

    fn reg_dmabuf_mr(&self, pd: &Pd, fd: i32, region: &Region) -> Result<(u32, Keys)> {
        self.context.reg_dmabuf_mr(*pd, fd, region).map(|keys| (keys.handle, keys))
    }

    unsafe fn rereg_mr(
        &self,
        mr: &u32,
        change: ibv_rereg_mr_flags,
        pd: &Pd,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: the command has the contract of this verb.
        unsafe { self.context.rereg_mr(*mr, change, *pd, region) }
    }

    fn advise_mr(&self, pd: &Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.context.uverbs.advise_mr(*pd, advice, flags, ranges).map_err(refused)
    }

    fn dereg_mr(&self, mr: &u32) -> Result<()> {
        self.context.uverbs.dereg_mr(*mr).map_err(refused)
    }

    fn alloc_mw(&self, pd: &Pd, kind: ibv_mw_type) -> Result<(u32, Keys)> {
        self.context.alloc_mw(*pd, kind)
    }

    fn dealloc_mw(&self, mw: &u32) -> Result<()> {
        self.context.uverbs.dealloc_mw(*mw).map_err(refused)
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

    fn resize_cq(&self, cq: &Cq, entries: u32) -> Result<u32> {
        cq.inner.resize(&self.context, cq.handle, entries)
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result<(), WorkError> {
        self.context.uverbs.arm_cq(cq.handle, solicited_only).map_err(WorkError::Kernel)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        Ok(cq.inner.poll(out))
    }

    #[inline(always)]
    fn poll_many(&self, cq: &Cq, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        Ok(cq.inner.poll_many(out))
    }

    fn destroy_cq(&self, cq: &Cq) -> Result<EventCounts> {
        self.context.uverbs.destroy_cq(cq.handle).map_err(refused)
    }

    fn send_operations(&self, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        operations(kind)
    }

    fn create_qp(&self, spec: &QpSpec<'_, Pd, Cq, Srq>) -> Result<Created<Qp, QpGrant>> {
        self.context.create_qp(spec, MAX_INLINE, &(), |reply, handle, granted| {
            WorkQueues::map(
                &self.context.uverbs,
                &reply,
                (handle, spec.kind, granted.cap),
                spec.srq.is_some(),
            )
        })
    }

    fn modify_qp(&self, qp: &Qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        qp.inner.modify(&self.context, qp.handle, attr, mask)
    }

    fn query_qp(&self, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool)> {
        self.context.uverbs.query_qp(qp.handle, mask).map_err(refused)
    }

    fn set_multicast(&self, qp: &Qp, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        self.context.uverbs.set_multicast(qp.handle, gid, lid, member).map_err(refused)
    }

    #[inline(always)]
    fn begin_sends<'a>(&'a self, qp: &'a Qp) -> Sends<'a> {
        Sends::begin(&self.context.uverbs, qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(&'a self, qp: &'a Qp) -> Result<Recvs<'a>, WorkError> {
        qp.inner.begin_recvs()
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
            |reply: rxe_create_srq_resp, granted| {
                RecvQueue::map(&self.context.uverbs, &reply.mi, granted.max_sge).map(SpinLock::new)
            },
        )
    }

    fn modify_srq(&self, srq: &Srq, attr: &ibv_srq_attr, mask: ibv_srq_attr_mask) -> Result<()> {
        modify_srq(&self.context, srq, attr, mask)
    }

    fn query_srq(&self, srq: &Srq) -> Result<ibv_srq_attr> {
        self.context.uverbs.query_srq(srq.handle).map_err(refused)
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(&'a self, srq: &'a Srq) -> Recvs<'a> {
        Recvs::begin(&srq.inner)
    }

    fn destroy_srq(&self, srq: &Srq) -> Result<EventCounts> {
        self.context.uverbs.destroy_srq(srq.handle).map_err(refused)
    }

    fn create_ah(&self, pd: &Pd, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        Ah::create(&self.context, *pd, attr)
    }

    fn destroy_ah(&self, ah: &Ah) -> Result<()> {
        self.context.uverbs.destroy_ah(ah.handle).map_err(refused)
    }
}

impl Extended for Rxe {
    type Builder<'a> = Builder<'a>;
    type Cqe = Cqe;

    #[inline(always)]
    fn start_sends<'a>(&'a self, qp: &'a Qp) -> Builder<'a> {
        self.begin_sends(qp).into()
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
