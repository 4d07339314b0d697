//! Posting receives.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, RecvBatch, Rejected, WorkError};

use super::{Queue, SharedQueue, own, shared};
use crate::{context::Context, qp::Qp};

/// A batch of receives.
pub struct Recvs<'a>(To<'a>);

enum To<'a> {
    Qp(own::Staged<'a>, &'a Qp, &'a Context),
    Srq(shared::Staged<'a>),
    Nowhere(&'static WorkError),
}

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub(crate) fn of_qp(context: &'a Context, qp: &'a Qp) -> Self {
        Self(match &qp.receiver.queue {
            _ if !context.home.is_here() => To::Nowhere(&WorkError::Forked),
            Queue::Own(queue) => To::Qp(queue.stage(), qp, context),
            Queue::Shared(_) => To::Nowhere(&WorkError::HasSrq),
            Queue::None => To::Nowhere(&WorkError::Invalid(&"an XRC QP has no receive queue")),
        })
    }

    #[inline(always)]
    pub(crate) fn of_srq(context: &Context, queue: &'a SharedQueue) -> Self {
        Self(if context.home.is_here() {
            To::Srq(queue.stage())
        } else {
            To::Nowhere(&WorkError::Forked)
        })
    }
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        match &mut self.0 {
            To::Qp(_, qp, _) if qp.state() == IBV_QPS_RESET => Err(WorkError::State(IBV_QPS_RESET)),
            To::Qp(staged, ..) => staged.push(id, sges),
            To::Srq(staged) => staged.push(id, sges),
            To::Nowhere(error) => Err(**error),
        }
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        match self.0 {
            To::Qp(staged, qp, context) => {
                // A flush takes the lock that we hold, so it has these receives or we see its state.
                let has_failed = qp.state() == IBV_QPS_ERR;
                staged.commit();
                if has_failed {
                    qp.flush(context);
                }
            }
            To::Srq(staged) => staged.commit(),
            To::Nowhere(_) => {}
        }
        Ok(())
    }
}
