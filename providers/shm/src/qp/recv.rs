//! The receive queue: posting receives, placing the messages that consume them, and completing
//! them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, RecvBatch, Rejected, SpinGuard, SpinLock, WorkError, checked_length};

use super::Qp;
use crate::{
    cq::Completions,
    node::Node,
    os,
    shared::{Arrival, Inbox, Need, QpRecord, Spans, Standing, Urgency, Waiter},
};

/// Posters take turns by the lock here, and harvesters by the CQ's.
pub struct RecvQueue {
    inbox: Inbox,
    /// The `wr_id` of each receive, which peers have no need of.
    ids: Box<[AtomicU64]>,
    posting: SpinLock<()>,
    posted: AtomicU32,
    completed: AtomicU32,
}

impl RecvQueue {
    pub fn new(inbox: Inbox) -> Self {
        let ids = (0..inbox.shape().depth).map(|_| AtomicU64::new(0)).collect();
        Self { inbox, ids, posting: SpinLock::new(()), posted: 0.into(), completed: 0.into() }
    }

    /// Empties the queue. The caller has the CQ's lock.
    pub fn clear(&self) {
        let _posting = self.posting.lock();
        self.inbox.clear();
        self.posted.store(0, Relaxed);
        self.completed.store(0, Relaxed);
    }

    #[inline(always)]
    fn id(&self, ordinal: u32) -> &AtomicU64 {
        &self.ids[ordinal as usize & (self.ids.len() - 1)]
    }
}

/// A batch of receives.
pub struct Recvs<'a> {
    node: &'a Node,
    qp: &'a Qp,
    /// The ordinal of the next receive.
    cursor: u32,
    _posting: SpinGuard<'a, ()>,
}

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub(crate) fn begin(node: &'a Node, qp: &'a Qp) -> Result<Self, WorkError> {
        let posting = qp.recv.posting.lock();
        match qp.record(node).settings.state() {
            IBV_QPS_RESET => Err(WorkError::State(IBV_QPS_RESET)),
            _ => Ok(Self { node, qp, cursor: qp.recv.posted.load(Relaxed), _posting: posting }),
        }
    }
}

#[allow(unsafe_code)]
impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let (queue, cap) = (&self.qp.recv, &self.qp.cap);
        checked_length(sges, cap.max_recv_sge)?;
        if self.cursor.wrapping_sub(queue.completed.load(Acquire)) >= cap.max_recv_wr {
            return Err(WorkError::QueueFull(cap.max_recv_wr));
        }
        queue.id(self.cursor).store(id, Relaxed);
        queue.inbox.write_receive(self.cursor, sges);
        self.cursor = self.cursor.wrapping_add(1);
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(self) -> Result<(), Rejected> {
        let queue = &self.qp.recv;
        let mut ordinal = queue.posted.load(Relaxed);
        queue.posted.store(self.cursor, Release);
        while ordinal != self.cursor {
            queue.inbox.offer_receive(ordinal);
            ordinal = ordinal.wrapping_add(1);
        }
        // A flush takes the lock that we hold, so it has these receives or we see its state.
        if self.qp.record(self.node).settings.state() == IBV_QPS_ERR {
            self.node.segment.announce(self.qp.number, Urgency::Solicited);
        }
        Ok(())
    }
}

impl Qp {
    /// Whether a harvest has anything to do.
    #[inline(always)]
    pub(crate) fn has_news(&self, node: &Node) -> bool {
        let next = self.recv.completed.load(Relaxed);
        (self.recv.inbox.has_message(next) || self.record(node).settings.state() == IBV_QPS_ERR)
            && self.recv.posted.load(Relaxed) != next
    }

    /// Completes the receives that have their messages, and in the error state the others too.
    /// Returns `false` if some have to wait for the peer to finish with them.
    #[inline]
    pub(crate) fn harvest(&self, node: &Node, completions: &mut Completions) -> bool {
        let record = self.record(node);
        // Once the QP has failed and no visitor is left, no more messages come, and no buffer is
        // being written. Only then may the receives without a message be given back.
        let failed = record.settings.state() == IBV_QPS_ERR;
        let flush = failed && record.arrivals.visit.is_free(&node.member);
        if self.recv.inbox.has_message(self.recv.completed.load(Relaxed)) {
            let Some(_placing) = record.placement.claim.take(&node.member) else { return false };
            self.complete_arrivals(node, record, completions);
        }
        if flush {
            self.flush_receives(node, completions);
        }
        flush == failed
    }

    #[inline(always)]
    fn complete_arrivals(&self, node: &Node, record: &QpRecord, completions: &mut Completions) {
        let (queue, mut ordinal) = (&self.recv, self.recv.completed.load(Relaxed));
        let posted = queue.posted.load(Acquire);
        while ordinal != posted
            && let Some(arrival) = queue.inbox.arrival(ordinal)
        {
            let mut message = arrival.message;
            if record.placement.messages.load(Relaxed).wrapping_sub(ordinal).cast_signed() <= 0 {
                message.status = self.place(node, ordinal, &arrival);
            }
            let wc = ibv_wc {
                status: message.status,
                opcode: if message.is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
                byte_len: message.length,
                imm_data: message.immediate.unwrap_or(0),
                wc_flags: message.immediate.map_or(ibv_wc_flags::empty(), |_| IBV_WC_WITH_IMM),
                src_qp: record.settings.peer.load(Relaxed),
                slid: crate::limits::LID,
                ..self.receive_completion(ordinal)
            };
            completions.push(node, wc, None, message.urgency());
            ordinal = ordinal.wrapping_add(1);
        }
        queue.completed.store(ordinal, Release);
    }

    #[inline(always)]
    fn receive_completion(&self, ordinal: u32) -> ibv_wc {
        let wr_id = self.recv.id(ordinal).load(Relaxed);
        ibv_wc { wr_id, qp_num: self.number, opcode: IBV_WC_RECV, ..Default::default() }
    }

    #[cold]
    fn flush_receives(&self, node: &Node, completions: &mut Completions) {
        let (queue, mut ordinal) = (&self.recv, self.recv.completed.load(Relaxed));
        let _posting = queue.posting.lock();
        while ordinal != queue.posted.load(Relaxed) {
            let wc = ibv_wc { status: IBV_WC_WR_FLUSH_ERR, ..self.receive_completion(ordinal) };
            completions.push(node, wc, None, Urgency::Solicited);
            ordinal = ordinal.wrapping_add(1);
        }
        queue.completed.store(ordinal, Release);
    }

    /// Copies a message to its receive's buffers, and returns the receive's status. The caller has
    /// the placement's claim.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn place(&self, node: &Node, ordinal: u32, arrival: &Arrival) -> ibv_wc_status {
        let (inbox, mut status) = (&self.recv.inbox, arrival.message.status);
        if let Some(data) = arrival.data {
            let need =
                Need { pd: self.pd.0, access: IBV_ACCESS_LOCAL_WRITE, standing: Standing::Revoked };
            let mut spans = Spans::new();
            match inbox.destination(
                ordinal,
                data.length as u32,
                &node.segment.keys,
                need,
                &mut spans,
            ) {
                // SAFETY: the spans are as long as the data, and in writable regions, which are not
                // deregistered while a message that was accepted for them is unplaced.
                Ok(()) => unsafe { os::scatter(data.address as *const u8, &spans) },
                // The sender made the same check, so the shared state is corrupt.
                Err(_) => {
                    status = IBV_WC_LOC_PROT_ERR;
                    inbox.spoil(ordinal, status);
                    self.fail(node);
                }
            }
        }
        arrival.mark_placed(ordinal, &self.record(node).placement);
        status
    }

    pub(super) fn has_unplaced(&self, record: &QpRecord) -> bool {
        let next = record.placement.messages.load(Acquire);
        // If placing goes on meanwhile, the slot says nothing about the messages after it.
        self.recv.inbox.has_message(next) || record.placement.messages.load(Acquire) != next
    }

    /// Places the messages that have come, and leaves them to be completed.
    pub(super) fn place_all(&self, node: &Node, waiter: &mut Waiter<'_>) {
        let placement = &self.record(node).placement;
        let _placing = placement.claim.wait_for(waiter);
        for _ in 0..self.cap.max_recv_wr {
            let ordinal = placement.messages.load(Relaxed);
            let Some(arrival) = self.recv.inbox.arrival(ordinal) else { break };
            self.place(node, ordinal, &arrival);
        }
    }
}
