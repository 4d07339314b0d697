//! Posting receives.

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, RecvBatch, Rejected, SpinGuard, WorkError, checked_length};

use super::{OwnQueue, Queue, Receiver, pooled::Ledger};
use crate::{
    node::Node,
    shared::{Pool, Urgency},
};

/// A batch of receives.
pub struct Recvs<'a> {
    node: &'a Node,
    receiver: &'a Receiver,
    to: To<'a>,
}

enum To<'a> {
    /// With the ordinal of the next receive.
    Own(&'a OwnQueue, u32, #[allow(dead_code, reason = "it is held")] SpinGuard<'a, ()>),
    Pool(&'a Pool, SpinGuard<'a, Ledger>),
    Nowhere(WorkError),
}

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub(crate) fn begin(node: &'a Node, receiver: &'a Receiver) -> Self {
        let to = match (&receiver.queue, receiver.own_pool()) {
            _ if !node.home.is_here() => To::Nowhere(WorkError::Forked),
            (Queue::Own(own), _) => {
                let posting = own.posting.lock();
                To::Own(own, own.posted.load(Relaxed), posting)
            }
            (_, Some(pooled)) => To::Pool(&pooled.pool, pooled.ledger.lock()),
            (Queue::None, _) => To::Nowhere(WorkError::Invalid(&"an XRC QP has no receive queue")),
            _ => To::Nowhere(WorkError::HasSrq),
        };
        Self { node, receiver, to }
    }
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        match &mut self.to {
            To::Nowhere(error) => Err(*error),
            _ if self.receiver.record(self.node).settings.state() == IBV_QPS_RESET => {
                Err(WorkError::State(IBV_QPS_RESET))
            }
            To::Pool(pool, ledger) => ledger.stage(pool, id, sges),
            To::Own(queue, cursor, _) => {
                let shape = queue.inbox.shape();
                checked_length(sges, shape.max_sge)?;
                if cursor.wrapping_sub(self.receiver.completed.load(Acquire)) >= shape.depth {
                    return Err(WorkError::QueueFull(shape.depth));
                }
                queue.id(*cursor).store(id, Relaxed);
                queue.inbox.write_receive(*cursor, sges);
                *cursor = cursor.wrapping_add(1);
                Ok(())
            }
        }
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        match &mut self.to {
            To::Nowhere(_) => return Ok(()),
            To::Pool(pool, ledger) => {
                for at in 0..ledger.staged.len() {
                    let index = ledger.staged[at];
                    ledger.offer(pool, index);
                }
                ledger.staged.clear();
            }
            To::Own(queue, cursor, _) => {
                let mut ordinal = queue.posted.load(Relaxed);
                queue.posted.store(*cursor, Release);
                while ordinal != *cursor {
                    queue.inbox.offer_receive(ordinal);
                    ordinal = ordinal.wrapping_add(1);
                }
            }
        }
        // A flush takes the lock that we hold, so it has these receives or we see its state.
        if self.receiver.record(self.node).settings.state() == IBV_QPS_ERR {
            self.node.segment.announce(self.receiver.number, Urgency::Solicited);
        }
        Ok(())
    }
}

impl Drop for Recvs<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let To::Pool(_, ledger) = &mut self.to {
            while let Some(index) = ledger.staged.pop() {
                ledger.finish(index);
            }
        }
    }
}
