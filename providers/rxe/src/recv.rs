//! Receive queues, of a QP or shared.

use ibvrs_abi::{kernel::rxe::*, verbs::*};
use ibvrs_core::{
    Batch, Cookie, Created, RecvBatch, Rejected, Result, SpinLock, WorkError, checked_length,
    copy_sges,
};
use ibvrs_uverbs::{Context, HasHandle, Pd, Udata, Uverbs};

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

/// A shared receive queue.
#[derive(Debug)]
pub struct Srq {
    pub(crate) handle: u32,
    pub(crate) queue: SpinLock<RecvQueue>,
}

impl HasHandle for Srq {
    fn handle(&self) -> u32 {
        self.handle
    }
}

impl Srq {
    pub(crate) fn create(
        context: &Context,
        pd: Pd,
        attr: &ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<Created<Self, ibv_srq_attr>> {
        let (uverbs, mut reply) = (&context.uverbs, rxe_create_srq_resp::default());
        let made @ Created { handle, granted, .. } =
            context.create_srq(pd, attr, cookie, Udata::reply(&mut reply))?;
        let queue = RecvQueue::map(uverbs, &reply.mi, granted.max_sge)
            .inspect_err(|_| _ = uverbs.destroy_srq(handle))?;
        Ok(made.with(Self { handle, queue: queue.into() }))
    }

    /// To resize, the kernel moves the entries to a new ring, so nobody may use the old one meanwhile.
    pub(crate) fn modify(
        &self,
        context: &Context,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        let resized = mask.contains(IBV_SRQ_MAX_WR).then(|| self.queue.lock());
        // The command has no reply, so the request says where to describe the new ring.
        let mut place = mminfo::default();
        let request = rxe_modify_srq_cmd { mmap_info_addr: &raw mut place as u64 };
        context.modify_srq(self.handle, attr, mask, Udata::new(&request, &mut ()))?;
        if let Some(mut queue) = resized {
            *queue = RecvQueue::map(&context.uverbs, &place, queue.max_sge).map_err(lost)?;
        }
        Ok(())
    }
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
        let entry = self.0.claim()?;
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
