//! The send queue.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::{Batch, Rejected, SendBatch, SendRequest, Target, WorkError, copy_sges};
use ibvrs_uverbs::{Object, Qp, Uverbs};

use crate::{Queues, ring::Producer};

/// A batch of sends.
pub struct Sends<'a> {
    pub(crate) producer: Producer<'a, siw_sqe>,
    pub(crate) uverbs: &'a Uverbs,
    pub(crate) qp: &'a Qp<Queues>,
}

#[allow(unsafe_code)]
impl SendBatch<Object<()>> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Object<()>>) -> Result<(), WorkError> {
        let (opcode, address, rkey) = match (request.opcode, request.target) {
            (IBV_WR_SEND, _) => (SIW_OP_SEND, 0, 0),
            (IBV_WR_SEND_WITH_INV, _) => (SIW_OP_SEND_REMOTE_INV, 0, request.immediate),
            (IBV_WR_RDMA_WRITE, Target::Memory { address, rkey }) => (SIW_OP_WRITE, address, rkey),
            (IBV_WR_RDMA_READ, Target::Memory { address, rkey }) => (SIW_OP_READ, address, rkey),
            (other, _) => return Err(WorkError::Opcode(other)),
        };
        // An entry has only this much room, whatever the kernel granted.
        let length = request.checked_length(&ibv_qp_cap {
            max_send_sge: self.qp.cap.max_send_sge.min(SIW_MAX_SGE as u32),
            max_inline_data: SIW_MAX_INLINE as u32,
            ..self.qp.cap
        })?;
        if opcode == SIW_OP_READ && request.sges.len() > 1 {
            return Err(WorkError::Invalid(&"an iWARP read has one SGE"));
        }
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

        let entry = self.producer.claim(flags)?;
        // SAFETY: the entry is ours, and the SGEs or the inline data were checked to fit it. The
        // caller promises that inline data is readable.
        unsafe {
            ((*entry).id, (*entry).opcode) = (request.id, opcode);
            ((*entry).raddr, (*entry).rkey) = (address, rkey);
            let sges = (&raw mut (*entry).sge).cast::<ibv_sge>();
            if request.is_inline() || request.sges.is_empty() {
                // One SGE holds the length, and the data takes the place of the others.
                (*entry).num_sge = 1;
                sges.write(ibv_sge { length, ..Default::default() });
                request.copy_inline(sges.add(1).cast());
            } else {
                (*entry).num_sge = request.sges.len() as u8;
                copy_sges(request.sges, sges);
            }
        }
        Ok(())
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        let (Queues { doorbell, answers, .. }, count) = (&self.qp.inner, self.producer.staged());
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
