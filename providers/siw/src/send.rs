//! The send queue.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::{
    Batch, Rejected, SendBatch, SendBuilder, SendRequest, Target, WorkError, checked_inline,
    checked_length, copy_sges, gather,
};
use ibvrs_uverbs::Uverbs;

use crate::{
    qp::{MAX_INLINE, WorkQueues},
    ring::Producer,
};

/// A batch of sends.
pub struct Sends<'a> {
    producer: Producer<'a, siw_sqe>,
    uverbs: &'a Uverbs,
    qp: &'a WorkQueues,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(uverbs: &'a Uverbs, qp: &'a WorkQueues) -> Self {
        Self { producer: qp.send.producer(), uverbs, qp }
    }

    /// The entry of the last request, and its flags.
    #[inline(always)]
    fn last(&mut self) -> Result<(&mut siw_sqe, &mut u16), WorkError> {
        let (entry, flags) =
            self.producer.last().ok_or(WorkError::Invalid(&"there is no request"))?;
        // SAFETY: the entry is reserved. The kernel only reads its flags, which stay zero until the commit.
        #[allow(unsafe_code)]
        Ok((unsafe { &mut *entry }, flags))
    }
}

/// An RDMA Read Request names one buffer at the requester (RFC 5040, section 4.4).
#[inline(always)]
fn check_read(opcode: u8, sges: &[ibv_sge]) -> Result<(), WorkError> {
    match opcode == SIW_OP_READ && sges.len() > 1 {
        true => Err(WorkError::Invalid(&"an iWARP read has one SGE")),
        false => Ok(()),
    }
}

/// Gives an entry these SGEs, which fit it. The kernel needs one, even if it is empty.
#[inline(always)]
#[allow(unsafe_code)]
fn write_sges(entry: &mut siw_sqe, sges: &[ibv_sge]) {
    let sges = if sges.is_empty() { &[ibv_sge { addr: 0, length: 0, lkey: 0 }] } else { sges };
    entry.num_sge = sges.len() as u8;
    // SAFETY: the slice has just as many elements.
    unsafe { copy_sges(sges, entry.sge[..sges.len()].as_mut_ptr()) };
}

/// Returns where an entry's inline data goes: one SGE holds the length, and the data takes the place of
/// the others.
#[inline(always)]
fn room_for_inline(entry: &mut siw_sqe, length: u32) -> *mut u8 {
    write_sges(entry, &[ibv_sge { length, ..Default::default() }]);
    entry.sge[1..].as_mut_ptr().cast()
}

#[allow(unsafe_code)]
impl SendBatch<()> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, ()>) -> Result<(), WorkError> {
        let (opcode, address, rkey) = match (request.opcode, request.target) {
            (IBV_WR_SEND, _) => (SIW_OP_SEND, 0, 0),
            (IBV_WR_SEND_WITH_INV, _) => (SIW_OP_SEND_REMOTE_INV, 0, request.immediate),
            (IBV_WR_RDMA_WRITE, Target::Memory { address, rkey }) => (SIW_OP_WRITE, address, rkey),
            (IBV_WR_RDMA_READ, Target::Memory { address, rkey }) => (SIW_OP_READ, address, rkey),
            (other, _) => return Err(WorkError::Opcode(other)),
        };
        let length = request.checked_length(&self.qp.cap)?;
        check_read(opcode, request.sges)?;
        let signalled = if self.qp.signal_all { SIW_WQE_SIGNALLED } else { 0 };
        let flags = [
            (IBV_SEND_SIGNALED, SIW_WQE_SIGNALLED),
            (IBV_SEND_SOLICITED, SIW_WQE_SOLICITED),
            (IBV_SEND_INLINE, SIW_WQE_INLINE),
            (IBV_SEND_FENCE, SIW_WQE_READ_FENCE),
        ]
        .into_iter()
        .filter(|(asked, _)| request.flags.contains(*asked))
        .fold(signalled, |flags, (_, flag)| flags | flag);

        self.producer.reserve(flags)?;
        let (entry, _) = self.last()?;
        (entry.id, entry.opcode, entry.raddr, entry.rkey) = (request.id, opcode, address, rkey);
        if request.is_inline() {
            // SAFETY: the length was checked to fit, and the contract of `push` has the data readable.
            unsafe { request.copy_inline(room_for_inline(entry, length)) };
        } else {
            write_sges(entry, request.sges);
        }
        Ok(())
    }
}

#[allow(unsafe_code)]
impl SendBuilder<()> for Sends<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, ()>) -> Result<(), WorkError> {
        // SAFETY: the request names no data.
        unsafe { self.push(request) }
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        checked_length(sges, self.qp.cap.max_send_sge)?;
        let (entry, flags) = self.last()?;
        check_read(entry.opcode, sges)?;
        *flags &= !SIW_WQE_INLINE;
        write_sges(entry, sges);
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let (entry, flags) = self.last()?;
        let opcode = if entry.opcode == SIW_OP_READ { IBV_WR_RDMA_READ } else { IBV_WR_SEND };
        let length = checked_inline(opcode, buffers, MAX_INLINE)?;
        *flags |= SIW_WQE_INLINE;
        // SAFETY: the length was checked to fit, and the trait's contract has the buffers readable.
        unsafe { gather(buffers.iter().copied(), room_for_inline(entry, length)) };
        Ok(())
    }

    unsafe fn set_destination(&mut self, (): &(), _: u32, _: u32) {
        unreachable!("iWARP has no datagrams");
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        let (WorkQueues { doorbell, answers, .. }, count) = (self.qp, self.producer.staged());
        // A QP that is not connected refuses the doorbell, and an entry cannot be taken back, so
        // until it has answered, it is asked first.
        let doubted = count != 0 && !answers.load(Relaxed);
        if doubted {
            doorbell.ring(self.uverbs, 0)?;
        }
        if self.producer.publish() || doubted {
            let rung = doorbell.ring(self.uverbs, count);
            answers.store(rung.is_ok(), Relaxed);
            return rung;
        }
        Ok(())
    }
}
