//! The send queue. Requests are carried out as they are committed, by the thread that posts them.
//! One that cannot finish yet holds up those behind it, and polls and a timer retry it.

use std::{
    sync::atomic::{Ordering::*, fence},
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Rejected, SendBatch, SendRequest, SpinGuard, WorkError, log, operation_bit,
};

use super::{
    Ah, Obstacle, Qp, SOON,
    link::Link,
    pending::{Aim, Pending, Summary},
};
use crate::{node::Node, os, pace::Rest};

/// What a QP of this kind can send.
pub fn operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
    let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    match kind {
        IBV_QPT_UD => datagram,
        IBV_QPT_UC => datagram | writes | windows,
        IBV_QPT_RC | IBV_QPT_XRC_SEND => {
            datagram | writes | windows | atomics | IBV_QP_EX_WITH_RDMA_READ
        }
        _ => ibv_qp_create_send_ops_flags::empty(),
    }
}

pub struct SendQueue {
    pub(super) link: Link,
    pending: Pending,
    /// Since when, and whether for a receive, the first pending request has waited.
    stalled: Option<(Instant, bool)>,
    /// Before it is tried again: see [`Link::rest`].
    rest: Rest,
    /// Whether the progress thread will come back without being called.
    timed: bool,
    /// The last request that counted towards a failure on demand, as a value of `pending.finished`.
    counted: Option<u32>,
}

impl SendQueue {
    pub fn new(cap: &ibv_qp_cap) -> Self {
        Self {
            link: Link::default(),
            pending: Pending::new(cap),
            stalled: None,
            rest: Rest::default(),
            timed: false,
            counted: None,
        }
    }

    pub fn clear(&mut self) {
        self.pending.requests.clear();
        self.rest = Rest::default();
        (self.link, self.pending.finished, self.stalled, self.counted) = Default::default();
    }

    /// Carries out what can be, and returns how long to leave the rest.
    #[inline(never)]
    pub fn advance(&mut self, node: &Node, qp: &Qp) -> Option<Duration> {
        while !self.pending.requests.is_empty() {
            let obstacle = match qp.record(node).settings.state() {
                IBV_QPS_RTS if !self.rest.is_over() => {
                    self.come_back(node, qp);
                    return Some(SOON);
                }
                IBV_QPS_RTS => self.run(node, qp).err(),
                IBV_QPS_ERR | IBV_QPS_SQE => {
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

    /// Carries out at least one request, unless that meets an obstacle.
    #[inline(always)]
    fn run(&mut self, node: &Node, qp: &Qp) -> Result<(), Obstacle> {
        // While the port is disturbed, each request passes through here by itself.
        let mut most = usize::MAX;
        if node.member.port().is_disturbed() {
            most = 1;
            self.count_down(node, qp)?;
        }
        if self.pending.requests[0].is_local() {
            return self.run_locally(node, qp);
        }
        // The send queue's lock is held.
        let (_sending, pd) = (qp.sending.take_alone(&node.member), qp.domain().0);
        if qp.kind == IBV_QPT_UD {
            fence(SeqCst);
            node.segment.note_busy(qp.number);
            self.link.send_datagram(node, pd, &self.pending)?;
            self.succeed(node, qp);
            return Ok(());
        }
        let mut visit = match self.link.visit(node, pd) {
            Ok(visit) => visit,
            Err(far) => return Err(self.pending.local_fault(node, pd).unwrap_or(far)),
        };
        // Taking the peer's claim has made ours visible too.
        os::fence_after_exchange();
        node.segment.note_busy(qp.number);
        loop {
            for _ in 0..visit.carry_out(&self.pending, most)? {
                if let Some(wc) = self.pending.finish(node, qp, IBV_WC_SUCCESS) {
                    // Whoever sees the completion may exit at once, so the peer is told first.
                    visit.announce();
                    qp.send_cq.complete_send(node, wc, self.pending.finished, || ());
                }
            }
            self.stalled = None;
            if most == 1 || self.pending.requests.front().is_none_or(|next| next.is_local()) {
                return Ok(());
            }
        }
    }

    #[cold]
    fn count_down(&mut self, node: &Node, qp: &Qp) -> Result<(), Obstacle> {
        let is_new = self.counted.replace(self.pending.finished) != Some(self.pending.finished);
        let failure = is_new.then(|| node.member.port().count_request(qp.number)).flatten();
        failure.map_or(Ok(()), |status| Err(Obstacle::Local(status, "it was made to fail")))
    }

    #[inline(never)]
    fn run_locally(&mut self, node: &Node, qp: &Qp) -> Result<(), Obstacle> {
        let request = &self.pending.requests[0];
        let done = match &request.aim {
            Aim::Window(binding) => node.bind_window(qp.number, qp.domain(), binding),
            _ => node.invalidate_window(qp.domain(), request.word),
        };
        done.map(|()| self.succeed(node, qp))
    }

    fn succeed(&mut self, node: &Node, qp: &Qp) {
        if let Some(wc) = self.pending.finish(node, qp, IBV_WC_SUCCESS) {
            qp.send_cq.complete_send(node, wc, self.pending.finished, || ());
        }
        self.stalled = None;
    }

    /// Fails or drops the first request, or returns when to try it again.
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
            let ours =
                matches!(obstacle, Obstacle::Local(..)) || self.pending.requests[0].is_local();
            if ours || self.link.route.is_reliable() {
                log::warn(format_args!(
                    "a request of QP {:#x} ends with {status:?}: {why}",
                    qp.number
                ));
                self.fail_first(node, qp, status);
                if self.link.route.is_reliable() {
                    qp.receiver.fail(node);
                }
            } else {
                log::warn(format_args!("a request of QP {:#x} is dropped: {why}", qp.number));
                self.succeed(node, qp);
            }
            return None;
        }
        self.rest = Rest::of(self.link.rest(obstacle, waited));
        self.come_back(node, qp);
        Some((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)).min(left))
    }

    /// Has polls and the progress thread try again.
    fn come_back(&mut self, node: &Node, qp: &Qp) {
        qp.send_cq.note_stalled(qp.number);
        if !std::mem::replace(&mut self.timed, true) {
            node.segment.call_attention(qp.number);
        }
    }

    /// Completes the first request with an error: after the messages that have arrived, and, since
    /// the state changes under the CQ's lock, before the receives that this flushes.
    #[cold]
    fn fail_first(&mut self, node: &Node, qp: &Qp, status: ibv_wc_status) {
        let (settings, reliable) = (&qp.record(node).settings, self.link.route.is_reliable());
        // An unreliable QP goes on receiving.
        let stop = || {
            if reliable {
                settings.fail()
            } else if status != IBV_WC_WR_FLUSH_ERR {
                _ = settings.change_state(IBV_QPS_RTS, IBV_QPS_SQE)
            }
        };
        qp.harvest(node);
        if let Some(wc) = self.pending.finish(node, qp, status) {
            qp.send_cq.complete_send(node, wc, self.pending.finished, stop);
        }
        self.stalled = None;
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
    srq: u32,
    /// Whether the next request is certain to be committed.
    ending: bool,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(node: &'a Node, qp: &'a Qp) -> Self {
        Self { node, qp, queue: qp.send.lock(), added: 0, srq: 0, ending: false }
    }
}

#[allow(unsafe_code)]
impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        if !self.node.home.is_here() {
            return Err(WorkError::Forked);
        }
        let (record, depth) = (self.qp.record(self.node), self.qp.cap.max_send_wr);
        let state = record.settings.state();
        if matches!(state, IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_RTR) {
            return Err(WorkError::State(state));
        }
        if !self.qp.operations.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        let length = request.checked_length(&self.qp.cap)?;
        // As on an adapter, a request keeps its entry until a completion at or after it is polled.
        let unretired = self.queue.pending.finished.wrapping_sub(record.own.retired.load(Acquire));
        let SendQueue { link, pending, .. } = &mut *self.queue;
        if pending.requests.len() + unretired as usize >= depth as usize {
            return Err(WorkError::QueueFull(depth));
        }

        let (node, qp, &SendRequest { id, opcode, flags, .. }) = (self.node, self.qp, request);
        let is_next = self.ending && state == IBV_QPS_RTS && pending.requests.is_empty();
        // SAFETY: the caller's promise, and we have the lock.
        if is_next && unsafe { link.express(node, qp, request) }.is_some() {
            let done = Summary { id, opcode, flags, length };
            if let Some(wc) = pending.count(node, qp, done, IBV_WC_SUCCESS) {
                qp.send_cq.complete_send(node, wc, pending.finished, || ());
            }
            return Ok(());
        }
        // SAFETY: the caller's promise, and the request and the room for it were just checked.
        unsafe { pending.push(request, length, self.srq) };
        self.added += 1;
        Ok(())
    }

    #[inline(always)]
    fn aim_at_srq(&mut self, srq: u32) {
        self.srq = srq;
    }

    #[inline(always)]
    fn ends_with_next(&mut self) {
        self.ending = true;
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
        if self.added != 0 {
            let requests = &mut self.queue.pending.requests;
            requests.truncate(requests.len() - self.added);
        }
    }
}
