//! Devices with no rings in user space, whose posts and polls are kernel commands.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! It binds only where nothing faster exists: `qib` at driver ABI 1, which has no private data.

mod batch;

use std::{mem::MaybeUninit, ops::RangeInclusive};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Result, SpinLock, WorkError};
use ibvrs_uverbs::{Driver, Object, Qp, RecvQueue, Uverbs};

use self::batch::{Recvs, Sends, Staging};

/// The driver of devices that post and poll through the kernel.
#[derive(Debug)]
pub struct Generic;

/// Where a QP's requests gather for their commands.
#[derive(Debug)]
pub struct Queues {
    send: SpinLock<Staging<ib_uverbs_send_wr>>,
    recv: SpinLock<Staging<ib_uverbs_recv_wr>>,
}

impl Driver for Generic {
    const ID: rdma_driver_id = RDMA_DRIVER_QIB;
    const ABI: RangeInclusive<u64> = 1..=1;
    // The commands carry addresses, never data.
    const MAX_INLINE: u32 = 0;

    type ContextReply = ();
    type MrRequest = ();
    type MrReply = ();
    type CqReply = ();
    type QpReply = ();
    type SrqReply = ();
    type AhReply = ();

    type Cq = ();
    type Qp = Queues;
    type Srq = SpinLock<Staging<ib_uverbs_recv_wr>>;
    type Ah = ();
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn attach_cq(_: &Uverbs, (): ()) -> Result<()> {
        Ok(())
    }

    fn attach_qp(_: &Uverbs, qp: &Qp<()>, _: bool) -> Result<Queues> {
        Ok(Queues {
            send: Staging::new(qp.cap.max_send_wr, qp.cap.max_send_sge).into(),
            recv: Staging::new(qp.cap.max_recv_wr, qp.cap.max_recv_sge).into(),
        })
    }

    fn attach_srq(_: &Uverbs, (): (), attr: &ibv_srq_attr) -> Result<Self::Srq> {
        Ok(Staging::new(attr.max_wr, attr.max_sge).into())
    }

    fn attach_ah((): ()) -> Result<()> {
        Ok(())
    }

    fn send_operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        match kind {
            IBV_QPT_UD => sends,
            IBV_QPT_UC => sends | writes,
            IBV_QPT_RC => sends | writes | atomics | IBV_QP_EX_WITH_RDMA_READ,
            _ => ibv_qp_create_send_ops_flags::empty(),
        }
    }

    fn begin_sends<'a>(uverbs: &'a Uverbs, qp: &'a Qp<Queues>) -> Sends<'a> {
        Sends { staging: Staging::begin(&qp.inner.send), uverbs, qp }
    }

    fn begin_recvs<'a>(uverbs: &'a Uverbs, qp: &'a Qp<Queues>) -> Result<Recvs<'a>, WorkError> {
        Ok(Recvs { staging: Staging::begin(&qp.inner.recv), uverbs, to: RecvQueue::Qp(qp.handle) })
    }

    fn begin_srq_recvs<'a>(uverbs: &'a Uverbs, srq: &'a Object<Self::Srq>) -> Recvs<'a> {
        Recvs { staging: Staging::begin(&srq.inner), uverbs, to: RecvQueue::Srq(srq.handle) }
    }

    fn poll_cq(
        uverbs: &Uverbs,
        cq: &Object<()>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, WorkError> {
        uverbs.poll_cq(cq.handle, out).map_err(WorkError::Kernel)
    }
}
