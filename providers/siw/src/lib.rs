//! Software iWARP: the kernel's `siw`, through the rings that it maps into this process.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! Receives, polls and arming make no system call, and a batch of sends makes at most one.

mod cq;
mod recv;
mod ring;
mod send;

use std::{mem::MaybeUninit, ops::RangeInclusive, sync::atomic::AtomicBool};

use ibvrs_abi::{
    kernel::{ioctl::*, siw::*},
    verbs::*,
};
use ibvrs_core::{Errno, Result, WorkError};
use ibvrs_uverbs::{Doorbell, Driver, Object, Qp, Uverbs};

use self::{
    cq::Cq,
    recv::{RecvQueue, Recvs},
    ring::Ring,
    send::Sends,
};

/// The driver of siw devices.
#[derive(Debug)]
pub struct Siw;

/// The rings of a QP.
#[derive(Debug)]
pub struct Queues {
    send: Ring<siw_sqe>,
    doorbell: Doorbell,
    /// Whether the last doorbell succeeded.
    answers: AtomicBool,
    /// `None` with an SRQ.
    recv: Option<RecvQueue>,
}

impl Driver for Siw {
    const ID: rdma_driver_id = RDMA_DRIVER_SIW;
    const ABI: RangeInclusive<u64> = 1..=1;
    const MAX_INLINE: u32 = SIW_MAX_INLINE as u32;
    const MIN_INLINE: u32 = Self::MAX_INLINE;
    const HAS_IOVA: bool = false;

    type ContextReply = siw_uresp_alloc_ctx;
    type MrRequest = siw_ureq_reg_mr;
    type MrReply = siw_uresp_reg_mr;
    type CqReply = siw_uresp_create_cq;
    type QpReply = siw_uresp_create_qp;
    type SrqReply = siw_uresp_create_srq;
    type AhReply = ();

    type Cq = Cq;
    type Qp = Queues;
    type Srq = RecvQueue;
    type Ah = ();
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn attach_cq(uverbs: &Uverbs, reply: siw_uresp_create_cq) -> Result<Cq> {
        Cq::map(uverbs, &reply)
    }

    fn attach_qp(uverbs: &Uverbs, qp: &Qp<siw_uresp_create_qp>, has_srq: bool) -> Result<Queues> {
        let siw_uresp_create_qp { num_sqe, num_rqe, sq_key, rq_key, .. } = qp.inner;
        let recv = (!has_srq).then(|| RecvQueue::map(uverbs, rq_key, num_rqe, qp.cap.max_recv_sge));
        Ok(Queues {
            send: Ring::map(uverbs, sq_key, num_sqe, 0)?,
            doorbell: Doorbell::new(qp.handle),
            answers: false.into(),
            recv: recv.transpose()?,
        })
    }

    fn attach_srq(
        uverbs: &Uverbs,
        reply: Self::SrqReply,
        attr: &ibv_srq_attr,
    ) -> Result<RecvQueue> {
        RecvQueue::map(uverbs, reply.srq_key, reply.num_rqe, attr.max_sge)
    }

    fn attach_ah((): ()) -> Result<()> {
        Ok(())
    }

    fn send_operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_INV;
        match kind {
            IBV_QPT_RC => sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
            _ => ibv_qp_create_send_ops_flags::empty(),
        }
    }

    #[inline(always)]
    fn begin_sends<'a>(uverbs: &'a Uverbs, qp: &'a Qp<Queues>) -> Sends<'a> {
        Sends { producer: qp.inner.send.producer(), uverbs, qp }
    }

    #[inline(always)]
    fn begin_recvs<'a>(_: &'a Uverbs, qp: &'a Qp<Queues>) -> Result<Recvs<'a>, WorkError> {
        qp.inner.recv.as_ref().map(RecvQueue::begin).ok_or(WorkError::HasSrq)
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(_: &'a Uverbs, srq: &'a Object<RecvQueue>) -> Recvs<'a> {
        srq.inner.begin()
    }

    #[inline(always)]
    fn poll_cq(
        _: &Uverbs,
        cq: &Object<Cq>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, WorkError> {
        Ok(cq.inner.poll(out))
    }

    #[inline(always)]
    fn arm_cq(_: &Uverbs, cq: &Object<Cq>, solicited_only: bool) -> Result<(), Errno> {
        cq.inner.arm(solicited_only);
        Ok(())
    }
}
