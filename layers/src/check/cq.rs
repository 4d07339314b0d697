//! The rules about CQs: how many completions one must hold, and sleeping on one.

use std::sync::{Mutex, atomic::Ordering::Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_core::lock;
use rustc_hash::FxHashMap;

use super::{Verdict, budget, connection::Link, found, work::Pending};
use crate::{
    CompletionQueue, Context, Queue,
    board::{CqRecord, QueueRecord, Record},
    finding::{Finding, Site, keeping_errno},
    shared::{blocks, is_readable, this_thread},
};

/// The threads that are in `ibv_get_cq_event`.
#[derive(Default)]
pub struct Sleepers(Mutex<FxHashMap<u64, Sleeper>>);

struct Sleeper {
    channel: u64,
    since: u32,
    site: Option<Site>,
}

impl Sleepers {
    /// The call site of a thread that has slept on this channel since that tick, if there is such a thread.
    pub(super) fn on(&self, channel: u64, since: u32) -> Option<Option<Site>> {
        lock(&self.0)
            .values()
            .find(|it| it.channel == channel && it.since <= since)
            .map(|it| it.site.clone())
    }
}

impl<'a> Queue<'a> {
    /// The CQ of its sends or of its receives, if that is recorded. An SRQ has one while its QPs agree.
    #[inline(always)]
    pub(super) fn cq(self, is_receive: bool) -> Option<CompletionQueue<'a>> {
        let index = if is_receive { &self.record.recv_cq } else { &self.record.send_cq }
            .get()
            .checked_sub(1)?;
        Some(CompletionQueue {
            context: self.context,
            index,
            record: self.context.board.at(index)?,
        })
    }

    /// Records that a QP whose receives complete on this CQ uses this SRQ.
    pub(crate) fn attach(self, cq: u32) {
        let mut pending = self.pending(true).lock();
        let count = pending.work.len() as u32;
        if self.record.recv_cq.get() != cq && !pending.has_many_cqs {
            self.unexpect(&pending, true, count);
            pending.has_many_cqs = self.record.recv_cq.get() != 0;
            self.record.recv_cq.set(cq);
            let _ = self.expect(&pending, true, count);
        }
    }

    /// The CQ, if that must count these completions.
    #[inline(always)]
    fn counted_cq(
        self,
        pending: &Pending,
        is_receive: bool,
        count: u32,
    ) -> Option<CompletionQueue<'a>> {
        if count == 0 || pending.has_many_cqs { None } else { self.cq(is_receive) }
    }

    /// Counts completions that its CQ is to get, and checks that they fit.
    #[inline(always)]
    pub(super) fn expect(self, pending: &Pending, is_receive: bool, count: u32) -> Verdict {
        let Some(cq) = self.counted_cq(pending, is_receive, count) else { return Ok(()) };
        let (expected, cqe) = (cq.record.expected.add(count), cq.record.cqe.get());
        let depth = if is_receive { &self.record.max_recv_wr } else { &self.record.max_send_wr };
        // What is beyond the queue's own depth is about to be refused.
        if expected <= cqe
            || cqe == 0
            || pending.work.len() > depth.get() as usize
                && expected - count <= cqe
                && depth.get() <= cqe
        {
            return Ok(());
        }
        cq.record.was_oversubscribed.set(true);
        match self.context.mode.checks {
            true => Err(cq.about(found!(CqMayOverrun, "the work in flight will give {expected} completions to {cq}, whose cqe is {cqe}, so it overruns unless it is polled in time"))),
            false => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn unexpect(self, pending: &Pending, is_receive: bool, count: u32) {
        if let Some(cq) = self.counted_cq(pending, is_receive, count) {
            cq.record.expected.add(count.wrapping_neg());
        }
    }

    /// Whether the peer has sent a message, for which there is a receive, that has not been polled here.
    pub(super) fn has_unpolled_message(self) -> bool {
        let (own, receiver) = (self.record, self.receiver().record);
        if own.kind() != IBV_QPT_RC
            || !own.is_ready()
            || receiver.receives.value.get() <= receiver.received.value.get()
        {
            return false;
        }
        let link = self.link();
        link.as_ref().and_then(Link::peer).is_some_and(|peer| {
            peer.qp.is_ready() && peer.qp.messages.value.get() > own.received.value.get()
        })
    }

    /// A QP that came to RTR before its peer, and has sent nothing, has yet to find that. A peer on another machine is
    /// looked for ever more seldom.
    fn link(self) -> Option<Link> {
        let mut pending = self.pending(false).lock();
        pending.searches = pending.searches.saturating_add(1);
        if pending.link.is_none() && pending.searches.is_power_of_two() {
            pending.link = self.find_peer();
        }
        pending.link.clone()
    }

    /// Whether a completion for this CQ is there, or on its way.
    pub(super) fn feeds(self, cq: CompletionQueue<'_>) -> bool {
        let is_its = |place: u32| place == cq.index + 1;
        is_its(self.record.send_cq.get())
            && self.pending(false).lock().work.iter().any(|it| it.is_signalled)
            || is_its(self.record.recv_cq.get()) && self.has_unpolled_message()
    }
}

impl std::fmt::Display for CompletionQueue<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the CQ at {:#x}", self.record.entry().key())
    }
}

impl<'a> CompletionQueue<'a> {
    pub(super) fn about(self, finding: Box<Finding>) -> Box<Finding> {
        finding.about("the CQ", self.record.entry().key())
    }

    /// Records a poll, which has found the CQ empty if it `is_drained`.
    #[inline(always)]
    pub fn polled(self, is_drained: bool) {
        let (record, tick) = (self.record, self.context.process.now());
        record.missed.set(0_u32);
        record.touched_at.set(tick);
        if is_drained {
            record.empty_at.set(tick);
        }
    }

    /// Records that a poll has failed, or that the CQ has had `IBV_EVENT_CQ_ERR`, which `is_certain`.
    #[cold]
    pub fn failed(self, is_certain: bool) {
        if is_certain || self.record.was_oversubscribed.get() != 0 {
            self.overrun().into_iter().for_each(Finding::explain);
        }
    }

    /// The finding that it has overrun, unless that has been given before.
    pub(super) fn overrun(self) -> Option<Box<Finding>> {
        if self.record.has_overrun.0.swap(1, Relaxed) != 0 {
            return None;
        }
        let (cqe, expected) = (self.record.cqe.get(), self.record.expected.get());
        Some(self.about(found!(
            CqOverrun,
            "{self} has overrun: its cqe is {cqe}, and {expected} completions have not been polled"
        )))
    }

    /// Records `ibv_req_notify_cq`. It raises no event for what has completed already.
    pub fn armed(self, solicited_only: bool) {
        let record = self.record;
        record.arms.set((record.arms.get() + 1).min(2));
        record.is_solicited_only.set(solicited_only);
        record.touched_at.set(self.context.process.now());
        // An earlier arming still stands, or has raised its event.
        let is_racing = record.arms.get() == 1 && !solicited_only && record.empty_at.get() != 0;
        if record.was_armed.0.swap(1, Relaxed) == 0 || is_racing {
            let _spending = self.context.mode.checks.then(budget::spend).flatten();
            let feeder = _spending
                .as_ref()
                .and_then(|_| keeping_errno(|| self.queues().find(|qp| qp.feeds(self))));
            record.missed.set(feeder.filter(|_| !solicited_only).map_or(0, |qp| qp.index + 1));
        }
    }

    fn queues(self) -> impl Iterator<Item = Queue<'a>> {
        let (context, place) = (self.context, self.index + 1);
        let own = context
            .board
            .live::<QueueRecord>()
            .filter(move |(_, it)| it.send_cq.get() == place || it.recv_cq.get() == place);
        own.map(move |(index, record)| Queue { context, index, record })
    }

    /// Records that its event has been read.
    pub fn notified(self) {
        self.record.arms.set(self.record.arms.get().saturating_sub(1));
        self.record.missed.set(0_u32);
        self.record.is_reported.set(false);
        self.record.touched_at.set(self.context.process.now());
    }

    /// Why nothing will wake a program for the completion that `qp` has had for this CQ `since` that tick.
    pub(super) fn oversleeping(self, qp: Queue<'_>, since: u32) -> Option<Box<Finding>> {
        let (record, sleeper) =
            (self.record, self.context.process.sleepers.on(self.record.channel.get(), since));
        let waits_for_events = sleeper.is_some() || record.was_armed.get() != 0;
        if !waits_for_events
            || record.is_solicited_only.get() != 0
            || is_readable(record.channel_fd.get().cast_signed())
        {
            return None;
        }
        let finding = match record.arms.get() {
            0 => found!(
                CqNotArmed,
                "for seconds {self} has had a completion of {qp}, but it is not armed, so its channel gets no event"
            ),
            _ => found!(
                CqNotEmpty,
                "for seconds {self} has had a completion of {qp} from before it was armed, which raises no event"
            ),
        };
        Some(self.about(finding.with_site("ibv_get_cq_event waits at", sleeper.flatten().as_ref())))
    }
}

impl Context {
    /// Looks for a thread that has slept `since` that tick on a channel with work in flight, and no CQ that is armed.
    pub(super) fn unarmed_channel(&self, since: u32) -> Option<Box<Finding>> {
        let asleep = Vec::from_iter(
            lock(&self.process.sleepers.0)
                .values()
                .filter(|it| it.since <= since)
                .map(|it| (it.channel, it.site.clone())),
        );
        asleep.into_iter().find_map(|(channel, site)| {
            let cqs = || self.board.live::<CqRecord>().filter(move |it| it.1.channel.get() == channel);
            let is_idle = |it: &CqRecord| it.arms.get() == 0 && it.touched_at.get() <= since && it.is_reported.get() == 0;
            let (index, record) = cqs().find(|it| it.1.expected.get() != 0).filter(|_| cqs().all(|it| is_idle(it.1)))?;
            record.is_reported.set(true);
            let cq = CompletionQueue { context: self, index, record };
            let finding = found!(CqNotArmed, "ibv_get_cq_event has waited for seconds, but {cq} is not armed, so its work will raise no event");
            Some(cq.about(finding.with_site("it waits at", site.as_ref())))
        })
    }

    /// Records that this thread is about to wait in `ibv_get_cq_event`, and checks the channel's CQs.
    pub fn sleeping(&self, channel: u64, fd: i32) {
        if !self.mode.explains || !keeping_errno(|| blocks(fd)) {
            return;
        }
        let site = self.mode.checks.then(budget::spend).flatten().map(|_spending| {
            for (index, record) in self.board.live::<CqRecord>().filter(|it| it.1.channel.get() == channel) {
                let missed = record.missed.0.swap(0, Relaxed).checked_sub(1).and_then(|it| self.board.at::<QueueRecord>(it));
                let cq = CompletionQueue { context: self, index, record };
                if let Some(qp) = missed {
                    let message = found!(CqNotEmpty, "ibv_get_cq_event waits though {cq} was not polled after ibv_req_notify_cq, when a completion of {qp} was due. One that comes before the arming raises no event");
                    cq.about(message).report();
                }
            }
            keeping_errno(Site::here)
        });
        lock(&self.process.sleepers.0)
            .insert(this_thread(), Sleeper { channel, since: self.process.now(), site });
    }

    /// Records that it has returned.
    pub fn woke(&self) {
        lock(&self.process.sleepers.0).remove(&this_thread());
    }
}
