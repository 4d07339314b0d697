//! The send queue.

use ibvrs_abi::{kernel::rxe::*, verbs::*};
use ibvrs_core::{
    Batch, Rejected, Result, SendBatch, SendRequest, SpinLock, Target, WorkError, copy_sges,
    operation_bit,
};
use ibvrs_uverbs::{Doorbell, Driver, Object, Qp, Uverbs};

use crate::{
    AhNumber, Queues, Rxe,
    ring::{Producer, Ring},
};

/// A ring of sends, each with room for the QP's SGEs or its inline data.
#[derive(Debug)]
pub struct SendQueue {
    ring: SpinLock<Ring<rxe_send_wqe>>,
    doorbell: Doorbell,
    operations: ibv_qp_create_send_ops_flags,
}

impl SendQueue {
    pub fn map(uverbs: &Uverbs, qp: &Qp<rxe_create_qp_resp>) -> Result<Self> {
        let sges = qp.cap.max_send_sge as usize * size_of::<ibv_sge>();
        // An atomic write keeps its eight bytes there whatever the QP's limits are.
        let extra = sges.max(qp.cap.max_inline_data as usize).max(size_of::<u64>());
        Ok(Self {
            ring: SpinLock::new(Ring::map(uverbs, &qp.inner.sq_mi, extra)?),
            doorbell: Doorbell::new(qp.handle),
            operations: Rxe::send_operations(qp.kind),
        })
    }
}

/// A batch of sends.
pub struct Sends<'a> {
    producer: Producer<'a, Ring<rxe_send_wqe>>,
    uverbs: &'a Uverbs,
    qp: &'a Qp<Queues>,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(uverbs: &'a Uverbs, qp: &'a Qp<Queues>) -> Self {
        Self { producer: Producer::new(qp.inner.send.ring.lock()), uverbs, qp }
    }

    /// Checks all that would otherwise fail only once the request is in the ring, where it cannot
    /// be taken back. Returns the length of the data.
    #[inline(always)]
    fn check(&self, request: &SendRequest<'_, Object<AhNumber>>) -> Result<u32, WorkError> {
        if self.qp.last_state().0 < IBV_QPS_RTS.0 {
            check_state(self.uverbs, self.qp.handle)?;
        }
        if !self.qp.inner.send.operations.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        let length = request.checked_length(&self.qp.cap)?;
        match request.target {
            Target::Atomic { address, .. } if length < 8 || address % 8 != 0 => {
                Err(WorkError::Invalid(&"an atomic needs 8 local bytes and an aligned address"))
            }
            Target::Window { .. } | Target::AtomicWrite { .. } | Target::Flush { .. }
                if !request.sges.is_empty() =>
            {
                Err(WorkError::Invalid(&"this operation takes no data"))
            }
            Target::AtomicWrite { .. } => Ok(8),
            Target::Flush { length, .. } => Ok(length),
            _ => Ok(length),
        }
    }
}

/// A QP that was never made ready to send may still have failed, and then it flushes requests.
#[cold]
fn check_state(uverbs: &Uverbs, qp: u32) -> Result<(), WorkError> {
    match uverbs.query_qp(qp, IBV_QP_STATE).map_err(WorkError::Kernel)?.0.qp_state {
        early @ (IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_RTR) => Err(WorkError::State(early)),
        _ => Ok(()),
    }
}

#[allow(unsafe_code)]
impl SendBatch<Object<AhNumber>> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(
        &mut self,
        request: &SendRequest<'_, Object<AhNumber>>,
    ) -> Result<(), WorkError> {
        let length = self.check(request)?;
        let entry = self.producer.claim()?;
        let head = rxe_send_wqe {
            wr: rxe_send_wr {
                wr_id: request.id,
                opcode: request.opcode.0,
                send_flags: request.flags.0,
                imm_data: request.immediate,
                ..Default::default()
            },
            dma: rxe_dma_info { length, resid: length, ..Default::default() },
            ..Default::default()
        };
        // SAFETY: the entry is ours, and has room after its head for as many SGEs or inline bytes
        // as `check` let through. The caller promises that inline data is readable.
        unsafe {
            entry.write(head);
            write_target(&mut *entry, request.target);
            if let Target::AtomicWrite { value, .. } = request.target {
                entry.add(1).cast::<[u8; 8]>().write(value);
            } else if request.is_inline() {
                request.copy_inline(entry.add(1).cast());
            } else {
                (*entry).dma.num_sge = request.sges.len() as u32;
                copy_sges(request.sges, entry.add(1).cast());
            }
        }
        Ok(())
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn write_target(entry: &mut rxe_send_wqe, target: Target<'_, Object<AhNumber>>) {
    /// The union in `rxe_send_wr`, as its member `T`.
    fn member<T>(wr: &mut rxe_send_wr) -> &mut T {
        const { assert!(size_of::<T>() <= size_of::<[u64; 15]>() && align_of::<T>() <= 8) };
        // SAFETY: it fits, and every member is made of integers. Only fields are assigned, so
        // padding keeps its zeros.
        unsafe { &mut *wr.wr.as_mut_ptr().cast() }
    }

    match target {
        Target::None => {}
        Target::Datagram { ah, qpn, qkey } => {
            let ud: &mut rxe_send_ud = member(&mut entry.wr);
            (ud.ah_num, ud.remote_qpn, ud.remote_qkey) = (ah.inner.0, qpn, qkey);
        }
        Target::Memory { address, rkey } | Target::AtomicWrite { address, rkey, .. } => {
            *member(&mut entry.wr) = rxe_send_rdma { remote_addr: address, rkey, reserved: 0 };
            entry.iova = address;
        }
        Target::Atomic { address, rkey, compare_add, swap } => {
            *member(&mut entry.wr) =
                rxe_send_atomic { remote_addr: address, compare_add, swap, rkey, reserved: 0 };
            entry.iova = address;
        }
        Target::Flush { address, rkey, length, placement, level } => {
            let flush: &mut rxe_send_flush = member(&mut entry.wr);
            (flush.remote_addr, flush.rkey, flush.length) = (address, rkey, length);
            (flush.placement, flush.level) = (placement, level);
            entry.iova = address;
        }
        Target::Window {
            rkey: mw_rkey,
            new_rkey: rkey,
            lkey: mr_lkey,
            address,
            length,
            access,
        } => {
            *member(&mut entry.wr) =
                rxe_send_mw { addr: address, length, mr_lkey, mw_rkey, rkey, access };
        }
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        match self.producer.publish() {
            0 => Ok(()),
            count => self.qp.inner.send.doorbell.ring(self.uverbs, count),
        }
    }
}
