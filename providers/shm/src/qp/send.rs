//! The send queue. Requests are carried out as they are committed, by the thread that posts them.
//! One that cannot finish yet holds up those behind it, and polls and a timer retry it.

use std::{
    sync::atomic::Ordering::Acquire,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Rejected, SendBatch, SendRequest, SpinGuard, WorkError, log, operation_bit,
};

use super::{
    Qp,
    link::{Link, Obstacle},
    pending::Pending,
    visit::local_fault,
};
use crate::{
    node::Node,
    provider::{Never, OPERATIONS},
};

pub struct SendQueue {
    pub(super) link: Link,
    pending: Pending,
    /// Since when, and whether for a receive, the first pending request has waited.
    stalled: Option<(Instant, bool)>,
    /// Whether the progress thread will come back without being called.
    timed: bool,
}

impl SendQueue {
    pub fn new(cap: &ibv_qp_cap) -> Self {
        Self { link: Link::default(), pending: Pending::new(cap), stalled: None, timed: false }
    }

    pub fn clear(&mut self) {
        self.pending.requests.clear();
        (self.link, self.pending.finished, self.stalled) = (Link::default(), 0, None);
    }

    /// Carries out what can be, and returns how long to leave the rest.
    #[inline(always)]
    pub fn advance(&mut self, node: &Node, qp: &Qp) -> Option<Duration> {
        while !self.pending.requests.is_empty() {
            let obstacle = match qp.record(node).settings.state() {
                IBV_QPS_RTS => self.run(node, qp).err(),
                IBV_QPS_ERR => {
                    self.fail_first(node, qp, IBV_WC_WR_FLUSH_ERR);
                    None
                }
                _ => return None,
            };
            if let Some(delay) = obstacle.and_then(|obstacle| self.meet(node, qp, obstacle)) {
                return Some(delay);
            }
        }
        self.pending.requests.clear();
        self.stalled = None;
        None
    }

    /// Carries out requests in one visit to the peer, until none is left or one meets an obstacle.
    #[inline(always)]
    fn run(&mut self, node: &Node, qp: &Qp) -> Result<(), Obstacle> {
        // The send queue's lock is held, so nobody else can have this.
        let _sending = qp.sending.take(&node.member);
        let mut visit = match self.link.visit(node, qp.pd.0) {
            Ok(visit) => visit,
            Err(far) => return Err(local_fault(node, qp.pd.0, &self.pending).unwrap_or(far)),
        };
        while !self.pending.requests.is_empty() {
            for _ in 0..visit.carry_out(&self.pending)? {
                if let Some(wc) = self.pending.finish(qp, IBV_WC_SUCCESS) {
                    // Whoever sees the completion may exit at once, so the peer is told first.
                    visit.announce();
                    qp.send_cq.complete_send(node, wc, self.pending.finished, || ());
                }
            }
            self.stalled = None;
        }
        Ok(())
    }

    /// Fails the first request, or returns when to try it again.
    #[cold]
    fn meet(&mut self, node: &Node, qp: &Qp, obstacle: Obstacle) -> Option<Duration> {
        let (status, why) = obstacle.verdict();
        let for_receive = status == IBV_WC_RNR_RETRY_EXC_ERR;
        let since = match self.stalled {
            Some((since, before)) if before == for_receive => since,
            _ => self.stalled.insert((Instant::now(), for_receive)).0,
        };
        let waited = since.elapsed();
        let left = self.link.patience(obstacle).saturating_sub(waited);
        if left.is_zero() {
            log::warn(format_args!("a request of QP {:#x} ends with {status:?}: {why}", qp.number));
            self.fail_first(node, qp, status);
            qp.fail(node);
            return None;
        }
        qp.send_cq.note_stalled(qp.number);
        if !std::mem::replace(&mut self.timed, true) {
            node.segment.call_attention(qp.number);
        }
        Some((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)).min(left))
    }

    /// Completes the first request with an error: after the messages that have arrived, and, since
    /// the state changes under the CQ's lock, before the receives that this flushes.
    #[cold]
    fn fail_first(&mut self, node: &Node, qp: &Qp, status: ibv_wc_status) {
        qp.recv_cq.harvest_from(node, qp);
        if let Some(wc) = self.pending.finish(qp, status) {
            qp.send_cq
                .complete_send(node, wc, self.pending.finished, || qp.record(node).settings.fail());
        }
    }

    /// [`advance`](Self::advance), for the progress thread.
    pub fn on_timer(&mut self, node: &Node, qp: &Qp) -> Option<Duration> {
        self.timed = true;
        let delay = self.advance(node, qp);
        self.timed = delay.is_some();
        delay
    }
}

impl Qp {
    /// Retries stalled requests. Returns `false` if another thread has the queue.
    pub(crate) fn retry(&self, node: &Node) -> bool {
        self.send.try_lock().map(|mut queue| queue.advance(node, self)).is_some()
    }
}

/// A batch of sends.
pub struct Sends<'a> {
    node: &'a Node,
    qp: &'a Qp,
    queue: SpinGuard<'a, SendQueue>,
    /// How many of the pending requests are this batch's.
    added: usize,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(node: &'a Node, qp: &'a Qp) -> Self {
        Self { node, qp, queue: qp.send.lock(), added: 0 }
    }
}

#[allow(unsafe_code)]
impl SendBatch<Never> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Never>) -> Result<(), WorkError> {
        if !self.node.home.is_here() {
            return Err(WorkError::Forked);
        }
        let (record, depth) = (self.qp.record(self.node), self.qp.cap.max_send_wr);
        if let early @ (IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_RTR) = record.settings.state() {
            return Err(WorkError::State(early));
        }
        if !OPERATIONS.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        let length = request.checked_length(&self.qp.cap)?;
        // As on an adapter, a request keeps its entry until a completion at or after it is polled.
        let unretired = self.queue.pending.finished.wrapping_sub(record.own.retired.load(Acquire));
        let pending = &mut self.queue.pending;
        if pending.requests.len() + unretired as usize >= depth as usize {
            return Err(WorkError::QueueFull(depth));
        }

        // SAFETY: the caller's promise, and the request and the room for it were just checked.
        unsafe { pending.push(request, length) };
        self.added += 1;
        Ok(())
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        if std::mem::take(&mut self.added) != 0 {
            self.queue.advance(self.node, self.qp);
        }
        Ok(())
    }
}

impl Drop for Sends<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let requests = &mut self.queue.pending.requests;
        requests.truncate(requests.len() - self.added);
    }
}
