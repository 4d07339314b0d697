//! Software RoCE: the kernel's `rdma_rxe`, through the rings that it maps into this process.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! Receives and polls make no system call, and a batch of sends makes one.

mod recv;
mod ring;
mod send;

use std::{mem::MaybeUninit, ops::RangeInclusive};

use ibvrs_abi::{
    kernel::{ioctl::*, rxe::*},
    verbs::*,
};
use ibvrs_core::{Errno, Error, Result, SpinLock, WorkError};
use ibvrs_uverbs::{Driver, Object, Qp, Udata, Uverbs, refused};

use self::{
    recv::{RecvQueue, Recvs},
    ring::Ring,
    send::{SendQueue, Sends},
};

/// The driver of rxe devices.
#[derive(Debug)]
pub struct Rxe;

/// The rings of a QP.
#[derive(Debug)]
pub struct Queues {
    send: SendQueue,
    /// `None` with an SRQ.
    recv: Option<SpinLock<RecvQueue>>,
}

/// The number by which a send names an address handle.
#[derive(Debug)]
pub struct AhNumber(u32);

impl Driver for Rxe {
    const ID: rdma_driver_id = RDMA_DRIVER_RXE;
    // The two differ only in the layout for 32-bit programs.
    const ABI: RangeInclusive<u64> = 1..=2;
    const MAX_INLINE: u32 = 512;

    type ContextReply = ();
    type MrRequest = ();
    type MrReply = ();
    type CqReply = rxe_create_cq_resp;
    type QpReply = rxe_create_qp_resp;
    type SrqReply = rxe_create_srq_resp;
    type AhReply = rxe_create_ah_resp;

    type Cq = SpinLock<Ring<ibv_wc>>;
    type Qp = Queues;
    type Srq = SpinLock<RecvQueue>;
    type Ah = AhNumber;
    type Sends<'a> = Sends<'a>;
    type Recvs<'a> = Recvs<'a>;

    fn attach_cq(uverbs: &Uverbs, reply: rxe_create_cq_resp) -> Result<Self::Cq> {
        Ring::map(uverbs, &reply.mi, 0).map(SpinLock::new)
    }

    fn attach_qp(uverbs: &Uverbs, qp: &Qp<rxe_create_qp_resp>, has_srq: bool) -> Result<Queues> {
        let recv = (!has_srq).then(|| RecvQueue::map(uverbs, &qp.inner.rq_mi, qp.cap.max_recv_sge));
        Ok(Queues { recv: recv.transpose()?.map(SpinLock::new), send: SendQueue::map(uverbs, qp)? })
    }

    fn attach_srq(
        uverbs: &Uverbs,
        reply: Self::SrqReply,
        attr: &ibv_srq_attr,
    ) -> Result<Self::Srq> {
        RecvQueue::map(uverbs, &reply.mi, attr.max_sge).map(SpinLock::new)
    }

    fn attach_ah(reply: rxe_create_ah_resp) -> Result<AhNumber> {
        match reply.ah_num {
            0 => Err(Error::new(Errno::EOPNOTSUPP, "address handles on rxe need Linux 5.16")),
            number => Ok(AhNumber(number)),
        }
    }

    fn send_operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
        let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let connected = IBV_QP_EX_WITH_RDMA_WRITE
            | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | IBV_QP_EX_WITH_SEND_WITH_INV
            | IBV_QP_EX_WITH_LOCAL_INV
            | IBV_QP_EX_WITH_BIND_MW;
        match kind {
            IBV_QPT_UD => datagram,
            IBV_QPT_UC => datagram | connected,
            IBV_QPT_RC => ibv_qp_create_send_ops_flags::all() - IBV_QP_EX_WITH_TSO,
            _ => ibv_qp_create_send_ops_flags::empty(),
        }
    }

    #[inline(always)]
    fn begin_sends<'a>(uverbs: &'a Uverbs, qp: &'a Qp<Queues>) -> Sends<'a> {
        Sends::begin(uverbs, qp)
    }

    #[inline(always)]
    fn begin_recvs<'a>(_: &'a Uverbs, qp: &'a Qp<Queues>) -> Result<Recvs<'a>, WorkError> {
        match &qp.inner.recv {
            None => Err(WorkError::HasSrq),
            Some(_) if qp.last_state() == IBV_QPS_RESET => Err(WorkError::State(IBV_QPS_RESET)),
            Some(queue) => Ok(Recvs::begin(queue)),
        }
    }

    #[inline(always)]
    fn begin_srq_recvs<'a>(_: &'a Uverbs, srq: &'a Object<Self::Srq>) -> Recvs<'a> {
        Recvs::begin(&srq.inner)
    }

    #[inline(always)]
    fn poll_cq(
        _: &Uverbs,
        cq: &Object<Self::Cq>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, WorkError> {
        // Waiting for the lock is a call, for which every poll would otherwise save registers.
        #[cold]
        #[inline(never)]
        fn contended(ring: &SpinLock<Ring<ibv_wc>>, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
            ring.lock().consume(out)
        }

        Ok(match cq.inner.try_lock() {
            Some(mut ring) => ring.consume(out),
            None => contended(&cq.inner, out),
        })
    }

    // To resize, the kernel moves the entries to a new ring, so nobody may use the old one
    // meanwhile.
    fn resize_cq(uverbs: &Uverbs, cq: &Object<Self::Cq>, entries: u32) -> Result<u32> {
        let (mut ring, mut reply) = (cq.inner.lock(), rxe_create_cq_resp::default());
        let granted =
            uverbs.resize_cq(cq.handle, entries, Udata::reply(&mut reply)).map_err(refused)?;
        *ring = Ring::map(uverbs, &reply.mi, 0).map_err(lost)?;
        Ok(granted)
    }

    fn modify_srq(
        uverbs: &Uverbs,
        srq: &Object<Self::Srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        let resized = mask.contains(IBV_SRQ_MAX_WR).then(|| srq.inner.lock());
        // The command has no reply, so the request says where to describe the new ring.
        let mut place = mminfo::default();
        let request = rxe_modify_srq_cmd { mmap_info_addr: &raw mut place as u64 };
        uverbs
            .modify_srq(srq.handle, attr, mask, Udata::new(&request, &mut ()))
            .map_err(refused)?;
        if let Some(mut queue) = resized {
            *queue = RecvQueue::map(uverbs, &place, queue.max_sge).map_err(lost)?;
        }
        Ok(())
    }
}

/// The error when the kernel has moved a queue to a ring that then cannot be mapped.
fn lost(error: Error) -> Error {
    Error::new(
        error.errno(),
        format!("{}; the queue is lost, and must be destroyed", error.cause()),
    )
}
