//! Receive queues, of a QP or shared.

use ibvrs_abi::{kernel::siw::*, verbs::ibv_sge};
use ibvrs_core::{Batch, RecvBatch, Rejected, Result, WorkError, checked_length, copy_sges};
use ibvrs_uverbs::Uverbs;

use crate::ring::{Producer, Ring};

/// A ring of receives of up to `max_sge` SGEs.
#[derive(Debug)]
pub struct RecvQueue {
    ring: Ring<siw_rqe>,
    max_sge: u32,
}

impl RecvQueue {
    pub(crate) fn map(uverbs: &Uverbs, key: u64, count: u32, max_sge: u32) -> Result<Self> {
        Ok(Self {
            ring: Ring::map(uverbs, key, count, 0)?,
            max_sge: max_sge.min(SIW_MAX_SGE as u32),
        })
    }

    #[inline(always)]
    pub(crate) fn begin(&self) -> Recvs<'_> {
        Recvs { producer: self.ring.producer(), max_sge: self.max_sge }
    }
}

/// A batch of receives. The kernel finds them when a message arrives, so there is no doorbell.
pub struct Recvs<'a> {
    producer: Producer<'a, siw_rqe>,
    max_sge: u32,
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        checked_length(sges, self.max_sge)?;
        // The kernel's view of a receive starts at its first SGE, so it needs one, even if empty.
        let sges = if sges.is_empty() { &[ibv_sge { addr: 0, length: 0, lkey: 0 }] } else { sges };
        let entry = self.producer.reserve(0)?;
        // SAFETY: the entry is ours, and has room for `SIW_MAX_SGE` SGEs.
        unsafe {
            ((*entry).id, (*entry).num_sge) = (id, sges.len() as u8);
            copy_sges(sges, (&raw mut (*entry).sge).cast());
        }
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        self.producer.publish();
        Ok(())
    }
}
