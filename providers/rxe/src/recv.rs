//! Receive queues, of a QP or shared.

use ibvrs_abi::{kernel::rxe::*, verbs::*};
use ibvrs_core::{
    Batch, RecvBatch, Rejected, Result, SpinLock, WorkError, checked_length, copy_sges,
};
use ibvrs_uverbs::{Context, Queue, Udata, Uverbs};

use crate::{
    lost,
    ring::{HasRing, Producer, Ring},
};

/// A ring of receives, each with room for `max_sge` SGEs.
#[derive(Debug)]
pub struct RecvQueue {
    ring: Ring<rxe_recv_wqe>,
    max_sge: u32,
}

impl RecvQueue {
    pub(crate) fn map(uverbs: &Uverbs, place: &mminfo, max_sge: u32) -> Result<Self> {
        Ok(Self {
            ring: Ring::map(uverbs, place, max_sge as usize * size_of::<ibv_sge>())?,
            max_sge,
        })
    }
}

impl HasRing for RecvQueue {
    type Entry = rxe_recv_wqe;

    #[inline(always)]
    fn ring(&self) -> &Ring<rxe_recv_wqe> {
        &self.ring
    }
}

/// To resize an SRQ, the kernel moves its entries to a new ring, so nobody may use the old one meanwhile.
pub fn modify_srq(
    context: &Context,
    srq: &Queue<SpinLock<RecvQueue>>,
    attr: &ibv_srq_attr,
    mask: ibv_srq_attr_mask,
) -> Result<()> {
    let resized = mask.contains(IBV_SRQ_MAX_WR).then(|| srq.inner.lock());
    // The command has no reply, so the request says where to describe the new ring.
    let mut place = mminfo::default();
    let request = rxe_modify_srq_cmd { mmap_info_addr: &raw mut place as u64 };
    context.modify_srq(srq.handle, attr, mask, Udata::new(&request, &mut ()))?;
    if let Some(mut queue) = resized {
        *queue = RecvQueue::map(&context.uverbs, &place, queue.max_sge).map_err(lost)?;
    }
    Ok(())
}

/// A batch of receives. The kernel finds them when a message arrives, so there is no doorbell.
pub struct Recvs<'a>(Producer<'a, RecvQueue>);

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub(crate) fn begin(queue: &'a SpinLock<RecvQueue>) -> Self {
        Self(Producer::new(queue.lock()))
    }
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let length = checked_length(sges, self.0.queue().max_sge)?;
        let num_sge = sges.len() as u32;
        let dma = rxe_dma_info { length, resid: length, num_sge, ..Default::default() };
        let entry = self.0.reserve()?;
        // SAFETY: the entry is ours, and has room for `max_sge` SGEs after its head.
        unsafe {
            entry.write(rxe_recv_wqe { wr_id, dma, ..Default::default() });
            copy_sges(sges, entry.add(1).cast());
        }
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        self.0.publish();
        Ok(())
    }
}
