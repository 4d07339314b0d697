//! The send queue. Requests are carried out as they are committed, by the thread that posts them.
//! One that cannot finish yet holds up those behind it, and polls and a timer retry it.

use std::{
    mem::{Discriminant, discriminant},
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Result, log, rules::rnr_wait};

use super::{
    Qp,
    flight::Flight,
    pending::{Aim, Pending, Request},
    requester::Requester,
    route::FOR_EVER,
};
use crate::{
    context::Context,
    cq::{Origin, Rest},
    responder::Reason,
};

/// An adapter has credits, and a message takes time on the wire, so a receive that is this little late
/// costs no RNR NAK. A request that could fail for that gets no such grace.
const GRACE: Duration = Duration::from_micros(200);
/// Within the grace, less than the peer needs to work off a full queue. Looking sooner would take from it
/// the very cache lines that it is posting to.
const BREATH: Duration = Duration::from_micros(8);
/// The shortest and the longest time between the progress thread's tries, if no timer says otherwise.
pub const TIMER: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

/// How a request has ended.
pub(super) struct Ending {
    status: ibv_wc_status,
    /// `ENETDOWN` if it has timed out for a fault of a port or a link, and not for want of a peer.
    vendor_err: u32,
}

impl From<ibv_wc_status> for Ending {
    #[inline(always)]
    fn from(status: ibv_wc_status) -> Self {
        Self { status, vendor_err: 0 }
    }
}

pub struct SendQueue {
    pub(super) requester: Requester,
    pub(super) pending: Pending,
    pub(super) flight: Flight,
    /// How many requests have been carried out or flushed.
    pub(super) finished: u32,
    /// Since when the first pending request has waited, and for what kind of reason.
    stalled: Option<(Instant, Discriminant<Reason>)>,
    /// Before it is tried again.
    rest: Rest,
    /// When the progress thread will come back without being called.
    timer: Option<Instant>,
    /// The last request that counted towards a failure on demand, as a value of `finished`.
    counted: Option<u32>,
    /// In SQD: whether an event is due once the request in progress has ended.
    pub(super) announces_drain: bool,
}

impl SendQueue {
    pub fn new(cap: &ibv_qp_cap) -> Result<Self> {
        let (requester, flight, finished, stalled, rest, timer, counted) = Default::default();
        let (pending, announces_drain) = (Pending::new(cap)?, false);
        Ok(Self {
            requester,
            pending,
            flight,
            finished,
            stalled,
            rest,
            timer,
            counted,
            announces_drain,
        })
    }

    pub fn clear(&mut self) {
        self.pending.requests.clear();
        (self.requester, self.flight, self.finished, self.stalled, self.rest, self.counted) =
            Default::default();
    }

    /// Carries out what can be, and returns how long to leave the rest. The thread sleeps no longer than
    /// `patience` for each piece that it hands over.
    #[inline(never)]
    pub fn advance(&mut self, context: &Context, qp: &Qp, patience: Duration) -> Option<Duration> {
        while !self.pending.requests.is_empty() {
            match qp.state() {
                IBV_QPS_SQD if self.requester.is_fresh() && !self.flight.has_arrivals() => break,
                IBV_QPS_RTS | IBV_QPS_SQD => {
                    if let Some(left) = self.rest.left() {
                        return Some(self.come_back(context, qp, left.max(self.least_delay())));
                    }
                    if self.is_stuck(0) {
                        log::warn(format_args!(
                            "QP {} is stuck: its max_rd_atomic is 0",
                            qp.number
                        ));
                        return None;
                    }
                    let outcome = match context.port.has_impaired_links() || !self.flight.is_empty()
                    {
                        true => self.fly(context, qp, patience),
                        false => self.execute(context, qp, 0, patience),
                    };
                    match outcome {
                        Ok(()) => self.finish(context, qp, IBV_WC_SUCCESS.into(), || ()),
                        Err(reason) => {
                            if let Some(delay) = self.meet(context, qp, reason) {
                                return Some(self.come_back(context, qp, delay));
                            }
                        }
                    }
                }
                IBV_QPS_ERR | IBV_QPS_SQE => {
                    self.finish(context, qp, IBV_WC_WR_FLUSH_ERR.into(), || ())
                }
                _ => return None,
            }
        }
        if self.pending.requests.is_empty() {
            // Back to the start of its buffer, which is in the cache.
            self.pending.requests.clear();
        }
        if std::mem::take(&mut self.announces_drain) && qp.state() == IBV_QPS_SQD {
            qp.raise(context, IBV_EVENT_SQ_DRAINED);
        }
        None
    }

    /// Whether a request is a read that waits for a resource which the QP was never given.
    #[inline(always)]
    pub(super) fn is_stuck(&self, index: usize) -> bool {
        self.requester.route.max_rd_atomic == 0
            && self.pending.requests[index].packet().needs_resources()
    }

    /// Carries out a request, after all those before it.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(super) fn execute(
        &mut self,
        context: &Context,
        qp: &Qp,
        index: usize,
        patience: Duration,
    ) -> Result<(), Reason> {
        if context.endpoint.subnet().directory.countdown.watches(&context.port, qp.number) {
            self.count_down(context, self.finished.wrapping_add(index as u32))?;
        }
        let (pd, requester) = (qp.domain(), &mut self.requester);
        let buffers = self.pending.buffers(index, pd.0);
        let request = buffers.request;
        if let Some(sge) = buffers.only().filter(|_| requester.is_fresh())
            // SAFETY: inline data is in the queue.
            && unsafe { requester.try_fast(context, request, &sge) }.is_some()
        {
            return Ok(());
        }
        match &request.aim {
            Aim::Window(binding) => context.bind_window(qp.number, pd, binding),
            _ if request.is_local() => context.invalidate_window(pd, request.immediate),
            _ => requester.send(context, buffers, patience),
        }
    }

    #[cold]
    fn count_down(&mut self, context: &Context, ordinal: u32) -> Result<(), Reason> {
        let is_new = self.counted.replace(ordinal) != Some(ordinal);
        let failure =
            is_new.then(|| context.endpoint.subnet().directory.countdown.count()).flatten();
        failure.map_or(Ok(()), |status| Err(Reason::Local(status, "it was made to fail")))
    }

    /// Takes the first request off the queue. `with` is one step with its completion.
    #[inline(always)]
    fn finish(&mut self, context: &Context, qp: &Qp, ending: Ending, with: impl FnOnce()) {
        if !self.flight.land() {
            self.requester.finish();
        }
        (self.stalled, self.rest) = Default::default();
        if let Some(request) = self.pending.requests.pop_front() {
            self.complete(context, qp, &request, ending, with);
        }
    }

    /// Counts a request that has ended, and adds its completion if it asked for one or failed.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        context: &Context,
        qp: &Qp,
        request: &Request,
        Ending { status, vendor_err }: Ending,
        with: impl FnOnce(),
    ) {
        let Request { id: wr_id, opcode, flags, length: byte_len, .. } = *request;
        self.finished = self.finished.wrapping_add(1);
        qp.record().sending.count(status, byte_len, request.packet().reads());
        if !qp.signal_all && !flags.contains(IBV_SEND_SIGNALED) && status == IBV_WC_SUCCESS {
            return;
        }
        let opcode = match opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
            IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
            IBV_WR_ATOMIC_WRITE => IBV_WC_ATOMIC_WRITE,
            IBV_WR_BIND_MW => IBV_WC_BIND_MW,
            IBV_WR_LOCAL_INV => IBV_WC_LOCAL_INV,
            _ => IBV_WC_SEND,
        };
        let wc = ibv_wc {
            wr_id,
            status,
            vendor_err,
            opcode,
            byte_len,
            qp_num: qp.number,
            ..Default::default()
        };
        let origin = Origin { record: qp.receiver.record.place, retires: Some(self.finished) };
        qp.send_cq.complete_send(context, wc, origin, with);
    }

    /// Fails or drops the first request, or returns when the progress thread is to try it again.
    #[cold]
    fn meet(&mut self, context: &Context, qp: &Qp, reason: Reason) -> Option<Duration> {
        let (kind, route) = (discriminant(&reason), self.requester.route);
        self.stalled.take_if(|(_, before)| *before != kind);
        let waited = self.stalled.get_or_insert_with(|| (Instant::now(), kind)).0.elapsed();
        let left = route.patience(reason).saturating_sub(waited);
        if left.is_zero() {
            self.give_up(context, qp, reason);
            return None;
        }
        let rest = match reason {
            Reason::InFlight(due) => return Some(due.saturating_duration_since(Instant::now())),
            Reason::Rnr(_) if route.rnr_retry == FOR_EVER && waited < GRACE => BREATH,
            Reason::Rnr(code) => rnr_wait(code),
            // Each try may itself wait, which holds up the CQ's other QPs.
            Reason::Busy => waited.clamp(TIMER[0], TIMER[1]) / 2,
            _ => Duration::ZERO,
        };
        self.rest = Rest::of(rest.min(left));
        Some(rest.max(self.least_delay()).min(left))
    }

    /// A request that has waited for long is not worth waking up for often.
    fn least_delay(&self) -> Duration {
        self.stalled.map_or(TIMER[0], |(since, _)| (since.elapsed() / 4).clamp(TIMER[0], TIMER[1]))
    }

    fn give_up(&mut self, context: &Context, qp: &Qp, reason: Reason) {
        let ((status, why), is_reliable) = (reason.verdict(), self.requester.route.is_reliable());
        if !is_reliable && !matches!(reason, Reason::Local(..)) {
            log::warn(format_args!("a request of QP {} is dropped: {why}", qp.number));
            self.stalled = None;
            if !self.requester.skip_member() {
                self.finish(context, qp, IBV_WC_SUCCESS.into(), || ());
            }
            return;
        }
        log::warn(format_args!("a request of QP {} ends with {status:?}: {why}", qp.number));
        let (ours, theirs) =
            (&context.port, self.requester.destination(context, &self.pending.requests[0]));
        let is_cut_off = matches!(reason, Reason::Timeout(_))
            && theirs
                .is_some_and(|it| ours.is_connected_to(it).and(it.is_connected_to(ours)).is_err());
        let vendor_err = if is_cut_off { libc::ENETDOWN as u32 } else { 0 };
        // The state changes under the CQ's lock, so the error comes before the receives that it flushes.
        // An unreliable QP goes on receiving.
        let settings = &qp.record().settings;
        self.finish(context, qp, Ending { status, vendor_err }, || match is_reliable {
            true => settings.fail(),
            false => settings.change_state(IBV_QPS_RTS, IBV_QPS_SQE),
        });
        qp.flush(context);
    }

    /// Has polls try again, and the progress thread within `delay`, which this returns.
    fn come_back(&mut self, context: &Context, qp: &Qp, delay: Duration) -> Duration {
        qp.send_cq.note_stalled(qp.number);
        let due = Instant::now() + delay;
        if self.timer.is_none_or(|timer| timer > due + TIMER[0]) {
            self.timer = Some(due);
            context.segment().call_attention(qp.number);
        }
        delay
    }

    /// [`advance`](Self::advance), for the progress thread.
    pub fn on_timer(&mut self, context: &Context, qp: &Qp) -> Option<Duration> {
        self.timer = Some(Instant::now());
        let delay = self.advance(context, qp, Duration::ZERO);
        self.timer = delay.map(|delay| Instant::now() + delay);
        delay
    }
}

impl Qp {
    /// A QP that is busy does this itself.
    pub(crate) fn drop_dead_peers(&self) {
        if let Some(mut queue) = self.send.try_lock() {
            queue.requester.others.drop_dead();
        }
    }

    /// Retries stalled requests. Returns `false` if another thread has the queue.
    pub(crate) fn retry(&self, context: &Context) -> bool {
        self.send.try_lock().map(|mut queue| queue.advance(context, self, Duration::ZERO)).is_some()
    }
}
