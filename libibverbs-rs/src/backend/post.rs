//! Any provider's QPs and SRQs, and posting to them.

use std::any::Any;

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Provider, RecvBatch, Rejected, Result, SendBatch, SendRequest, Target, WorkError,
};

use super::{Address, Job, Object, Piece, Push, Qp, Receives, Srq, Why, adapter::Bound};

/// An SRQ. For all that the compiler knows, a provider's SRQs and QPs are of one type.
pub struct Shared<P: Provider>(pub Bound<P, P::Srq>);

#[inline(always)]
fn refused(error: WorkError) -> Rejected {
    Rejected { accepted: 0, error }
}

#[inline(always)]
fn aimed<'a, Ah>(job: &Job<'a>, target: Target<'a, Ah>) -> SendRequest<'a, Ah> {
    let Job { id, opcode, flags, immediate, sges, .. } = *job;
    SendRequest { id, opcode, flags, immediate, target, sges }
}

impl<P: Provider> Bound<P, P::Qp> {
    #[inline(always)]
    fn target<'a>(&self, job: &Job<'a>) -> Result<Target<'a, P::Ah>, WorkError> {
        let foreign = WorkError::Invalid(&"the destination belongs to another context");
        let own = |ah: &'a dyn Address| self.sibling(ah).ok_or(foreign);
        Ok(match job.target {
            Target::None => Target::None,
            Target::Memory { address, rkey } => Target::Memory { address, rkey },
            Target::Atomic { address, rkey, compare_add, swap } => {
                Target::Atomic { address, rkey, compare_add, swap }
            }
            Target::Window { kind, rkey, new_rkey, lkey, address, length, access } => {
                Target::Window { kind, rkey, new_rkey, lkey, address, length, access }
            }
            Target::Datagram { ah, qpn, qkey } => Target::Datagram { ah: own(&**ah)?, qpn, qkey },
            Target::MemoryAt { ah, qpn, qkey, address, rkey } => {
                Target::MemoryAt { ah: own(&**ah)?, qpn, qkey, address, rkey }
            }
            Target::AtomicWrite { .. } | Target::Flush { .. } => {
                return Err(WorkError::Opcode(job.opcode));
            }
        })
    }

    /// # Safety
    ///
    /// As for [`SendBatch::push`].
    #[inline(always)]
    unsafe fn send_one(&self, request: &SendRequest<'_, P::Ah>, srq: u32) -> Result<(), Rejected> {
        let mut batch = self.provider.begin_sends(&self.object);
        batch.aim_at_srq(srq);
        batch.ends_with_next();
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        unsafe { batch.push(request) }.map_err(refused)?;
        batch.commit()
    }

    /// # Safety
    ///
    /// As for [`SendBatch::push`].
    #[inline(always)]
    unsafe fn send_plain(
        &self,
        id: u64,
        piece: Piece,
        flags: ibv_send_flags,
    ) -> Result<(), Rejected> {
        let (opcode, target, sges) = (IBV_WR_SEND, Target::None, &[piece.into()]);
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        unsafe { self.send_one(&SendRequest { id, opcode, flags, immediate: 0, target, sges }, 0) }
    }
}

impl<P: Provider> Qp for Bound<P, P::Qp> {
    unsafe fn send(&self, job: &Job<'_>, srq: u32) -> Result<(), Rejected> {
        let request = aimed(job, self.target(job).map_err(refused)?);
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        unsafe { self.send_one(&request, srq) }
    }

    unsafe fn send_piece(
        &self,
        id: u64,
        piece: Piece,
        flags: ibv_send_flags,
        why: &mut Why,
    ) -> bool {
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        why.note(unsafe { self.send_plain(id, piece, flags - IBV_SEND_INLINE) })
    }

    unsafe fn send_inline(
        &self,
        id: u64,
        piece: Piece,
        flags: ibv_send_flags,
        why: &mut Why,
    ) -> bool {
        // SAFETY: likewise.
        why.note(unsafe { self.send_plain(id, piece, flags | IBV_SEND_INLINE) })
    }

    unsafe fn send_all(&self, fill: &mut dyn FnMut(Push<'_>)) -> Result<(), Rejected> {
        let mut batch = self.provider.begin_sends(&self.object);
        fill(&mut |job, srq| {
            let request = aimed(job, self.target(job)?);
            batch.aim_at_srq(srq);
            // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
            unsafe { batch.push(&request) }
        });
        batch.commit()
    }

    fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.provider.modify_qp(&self.object, attr, mask)
    }

    fn state(&self) -> Result<ibv_qp_state> {
        Ok(self.provider.query_qp(&self.object, IBV_QP_STATE)?.0.qp_state)
    }

    fn set_multicast(&self, gid: &ibv_gid, lid: u16, member: bool) -> Result<()> {
        self.provider.set_multicast(&self.object, gid, lid, member)
    }

    fn destroy(&self) -> Result<()> {
        self.provider.destroy_qp(&self.object).map(drop)
    }
}

/// A QP or an SRQ.
trait HasReceives: Object {
    fn begin(&self) -> Result<impl RecvBatch, WorkError>;
}

impl<P: Provider> HasReceives for Bound<P, P::Qp> {
    #[inline(always)]
    fn begin(&self) -> Result<impl RecvBatch, WorkError> {
        self.provider.begin_recvs(&self.object)
    }
}

impl<P: Provider> HasReceives for Shared<P> {
    #[inline(always)]
    fn begin(&self) -> Result<impl RecvBatch, WorkError> {
        Ok(self.0.provider.begin_srq_recvs(&self.0.object))
    }
}

impl<Q: HasReceives> Receives for Q {
    #[inline(always)]
    unsafe fn receive(&self, id: u64, sges: &[ibv_sge]) -> Result<(), Rejected> {
        let mut batch = self.begin().map_err(refused)?;
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        unsafe { batch.push(id, sges) }.map_err(refused)?;
        batch.commit()
    }

    unsafe fn receive_piece(&self, id: u64, piece: Piece, why: &mut Why) -> bool {
        // SAFETY: this has the contract of the batch's `push`, and passes on the same buffers.
        why.note(unsafe { self.receive(id, &[piece.into()]) })
    }
}

impl<P: Provider> Object for Shared<P> {
    fn inner(&self) -> &dyn Any {
        self.0.inner()
    }
}

impl<P: Provider> Srq for Shared<P> {
    fn bound(&self) -> &dyn Any {
        &self.0
    }

    fn set_limit(&self, srq_limit: u32) -> Result<()> {
        let attr = ibv_srq_attr { srq_limit, ..Default::default() };
        self.0.provider.modify_srq(&self.0.object, &attr, IBV_SRQ_LIMIT)
    }

    fn destroy(&self) -> Result<()> {
        self.0.provider.destroy_srq(&self.0.object).map(drop)
    }
}
