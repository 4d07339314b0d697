//! The send queue.

use ibvrs_abi::{kernel::rxe::*, verbs::*};
use ibvrs_core::{
    Batch, Rejected, Result, SendBatch, SendBuilder, SendRequest, SpinLock, Target, WorkError,
    checked_inline, checked_length, copy_sges, gather, operation_bit,
};
use ibvrs_uverbs::{Doorbell, Uverbs};

use crate::{
    provider::Qp,
    qp::Ah,
    ring::{Producer, Ring},
};

const BAD_ATOMIC: WorkError =
    WorkError::Invalid(&"an atomic needs 8 local bytes and an aligned address");
const TAKES_NO_DATA: WorkError = WorkError::Invalid(&"this operation takes no data");

/// What a QP of this kind can send.
pub fn operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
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

/// A ring of sends, each with room for the QP's SGEs or its inline data.
#[derive(Debug)]
pub struct SendQueue {
    ring: SpinLock<Ring<rxe_send_wqe>>,
    doorbell: Doorbell,
    operations: ibv_qp_create_send_ops_flags,
}

impl SendQueue {
    /// For the QP with this handle and kind.
    pub fn map(
        uverbs: &Uverbs,
        place: &mminfo,
        (handle, kind): (u32, ibv_qp_type),
        cap: &ibv_qp_cap,
    ) -> Result<Self> {
        let sges = cap.max_send_sge as usize * size_of::<ibv_sge>();
        // An atomic write keeps its eight bytes there whatever the QP's limits are.
        let extra = sges.max(cap.max_inline_data as usize).max(size_of::<u64>());
        Ok(Self {
            ring: SpinLock::new(Ring::map(uverbs, place, extra)?),
            doorbell: Doorbell::new(handle),
            operations: operations(kind),
        })
    }
}

/// A batch of sends.
pub struct Sends<'a> {
    producer: Producer<'a, Ring<rxe_send_wqe>>,
    uverbs: &'a Uverbs,
    qp: &'a Qp,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(uverbs: &'a Uverbs, qp: &'a Qp) -> Self {
        Self { producer: Producer::new(qp.inner.send.ring.lock()), uverbs, qp }
    }

    /// Whether this process has not yet made the QP ready to send.
    #[inline(always)]
    fn is_early(&self) -> bool {
        self.qp.inner.last_state().0 < IBV_QPS_RTS.0
    }

    /// But for the QP's state, checks all that would otherwise fail only once the request is in the ring, where it cannot
    /// be taken back, and writes it to the next entry. `is_whole` is false if its data may follow.
    ///
    /// # Safety
    ///
    /// Inline data is readable.
    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn write(
        &mut self,
        request: &SendRequest<'_, Ah>,
        is_whole: bool,
    ) -> Result<*mut rxe_send_wqe, WorkError> {
        if !self.qp.inner.send.operations.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        let length = request.checked_length(&self.qp.inner.cap)?;
        let length = match request.target {
            Target::Atomic { address, .. } if is_whole && length < 8 || address % 8 != 0 => {
                return Err(BAD_ATOMIC);
            }
            Target::Window { .. } | Target::AtomicWrite { .. } | Target::Flush { .. }
                if !request.sges.is_empty() =>
            {
                return Err(TAKES_NO_DATA);
            }
            Target::AtomicWrite { .. } => 8,
            Target::Flush { length, .. } => length,
            _ => length,
        };
        let entry = self.producer.reserve()?;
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
        // as `checked_length` let through.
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
        Ok(entry)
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
impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        if self.is_early() {
            check_state(self.uverbs, self.qp.handle)?;
        }
        // SAFETY: the contract of `push` has inline data readable.
        unsafe { self.write(request, true) }.map(drop)
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn write_target(entry: &mut rxe_send_wqe, target: Target<'_, Ah>) {
    /// The union in `rxe_send_wr`, as its member `T`.
    fn member<T>(wr: &mut rxe_send_wr) -> &mut T {
        const { assert!(size_of::<T>() <= size_of::<[u64; 15]>() && align_of::<T>() <= 8) };
        // SAFETY: it fits, and every member is made of integers. Only fields are assigned, so
        // padding keeps its zeros.
        unsafe { &mut *wr.wr.as_mut_ptr().cast() }
    }

    match target {
        // There is no SRD QP here to post the second.
        Target::None | Target::MemoryAt { .. } => {}
        Target::Datagram { ah, qpn, qkey } => {
            let ud: &mut rxe_send_ud = member(&mut entry.wr);
            (ud.ah_num, ud.remote_qpn, ud.remote_qkey) = (ah.number, qpn, qkey);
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
            ..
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

/// A batch of sends that `ibv_wr_*` writes.
pub struct Builder<'a> {
    sends: Sends<'a>,
    /// The entry of the last request, once there is one.
    entry: *mut rxe_send_wqe,
}

impl<'a> From<Sends<'a>> for Builder<'a> {
    #[inline(always)]
    fn from(sends: Sends<'a>) -> Self {
        Self { sends, entry: std::ptr::null_mut() }
    }
}

/// Describes `length` bytes of data in an entry's head: these many SGEs or, without a count, inline.
#[inline(always)]
fn describe_data(
    entry: &mut rxe_send_wqe,
    length: u32,
    sges: Option<u32>,
) -> Result<(), WorkError> {
    match ibv_wr_opcode(entry.wr.opcode) {
        // Writes, sends and reads.
        ibv_wr_opcode(opcode) if opcode <= IBV_WR_RDMA_READ.0 => {}
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD if length < 8 => {
            return Err(BAD_ATOMIC);
        }
        IBV_WR_BIND_MW | IBV_WR_ATOMIC_WRITE | IBV_WR_FLUSH => {
            return if sges == Some(0) { Ok(()) } else { Err(TAKES_NO_DATA) };
        }
        _ => {}
    }
    let mut flags = ibv_send_flags(entry.wr.send_flags);
    flags.set(IBV_SEND_INLINE, sges.is_none());
    (entry.wr.send_flags, entry.dma.num_sge) = (flags.0, sges.unwrap_or(0));
    (entry.dma.length, entry.dma.resid) = (length, length);
    Ok(())
}

#[allow(unsafe_code)]
impl SendBuilder<Ah> for Builder<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        // SAFETY: the request has no inline data.
        self.entry = unsafe { self.sends.write(request, false) }?;
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let (length, entry) =
            (checked_length(sges, self.sends.qp.inner.cap.max_send_sge)?, self.entry);
        // SAFETY: `open` has reserved the entry, which has room for `max_send_sge` SGEs after its head.
        unsafe {
            describe_data(&mut *entry, length, Some(sges.len() as u32))?;
            copy_sges(sges, entry.add(1).cast());
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let (limit, entry) = (self.sends.qp.inner.cap.max_inline_data, self.entry);
        // SAFETY: `open` has reserved the entry, which has room for `max_inline_data` bytes after its
        // head. The trait's contract has the buffers readable.
        unsafe {
            let length = checked_inline(ibv_wr_opcode((*entry).wr.opcode), buffers, limit)?;
            describe_data(&mut *entry, length, None)?;
            gather(buffers.iter().copied(), entry.add(1).cast());
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_destination(&mut self, ah: &Ah, qpn: u32, qkey: u32) {
        // SAFETY: `open` has reserved the entry.
        write_target(unsafe { &mut *self.entry }, Target::Datagram { ah, qpn, qkey });
    }
}

impl Batch for Builder<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        // It takes the parts, which fit in registers, so that the common path saves and copies none.
        #[cold]
        #[inline(never)]
        fn early(
            producer: Producer<'_, Ring<rxe_send_wqe>>,
            uverbs: &Uverbs,
            qp: &Qp,
        ) -> Result<(), Rejected> {
            if producer.count() != 0 {
                check_state(uverbs, qp.handle).map_err(|error| Rejected { accepted: 0, error })?;
            }
            Sends { producer, uverbs, qp }.commit()
        }

        // The requests are posted all or none, so one look at the state serves them all.
        match self.sends {
            sends if !sends.is_early() => sends.commit(),
            Sends { producer, uverbs, qp } => early(producer, uverbs, qp),
        }
    }
}
