//! Receive queues, of a QP or shared.

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::{
    Batch, Cookie, Created, RecvBatch, Rejected, Result, WorkError, checked_length, copy_sges,
};
use ibvrs_uverbs::{Context, HasHandle, Pd, Udata, Uverbs};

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

/// A shared receive queue.
#[derive(Debug)]
pub struct Srq {
    pub(crate) handle: u32,
    pub(crate) queue: RecvQueue,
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
        let mut reply = siw_uresp_create_srq::default();
        let made = context.create_srq(pd, attr, cookie, Udata::reply(&mut reply))?;
        let (uverbs, handle, max_sge) = (&context.uverbs, made.handle, made.granted.max_sge);
        let queue = RecvQueue::map(uverbs, reply.srq_key, reply.num_rqe, max_sge);
        Ok(made
            .with(Self { handle, queue: queue.inspect_err(|_| _ = uverbs.destroy_srq(handle))? }))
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
        let entry = self.producer.claim(0)?;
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
