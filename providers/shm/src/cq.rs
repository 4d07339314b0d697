//! Completion queues.
//!
//! The completions are private to this process. Those of sends are added as the sends finish.
//! Those of receives are *harvested* from the QPs' inboxes, by a poll or for an armed CQ's event.
//! A few busy QPs are watched directly, which costs their senders nothing. The others are found in
//! the CQ's ready set, so a poll never depends on how many QPs there are.

use std::{
    collections::{HashMap, VecDeque},
    mem::MaybeUninit,
    sync::{
        Arc,
        atomic::{Ordering::*, fence},
    },
};

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Doing, Errno, Error, EventCounts, Events, Result, SpinLock, WorkError,
};

use crate::{
    node::Node,
    os,
    pace::Pace,
    recv::Receiver,
    shared::{ReadySet, Urgency},
};

/// A completion channel.
pub type Channel = Arc<Events<()>>;

/// How many QPs a CQ watches.
const WATCHED: usize = 8;
/// For how many harvests a watched QP must have had nothing before another takes its place.
const IDLE: u32 = 256;

pub struct Cq {
    pub(crate) index: u32,
    inner: SpinLock<Inner>,
    /// The QPs whose sends wait for their peers. A poll retries them, which is sooner than a timer.
    stalled: ReadySet,
}

struct Inner {
    completions: Completions,
    /// The QPs whose receives complete here, by index.
    receivers: HashMap<u32, Arc<Receiver>>,
    /// Some of those, each with the harvest in which it last had something.
    watched: ArrayVec<(Arc<Receiver>, u32), WATCHED>,
    harvests: u32,
    pace: Pace,
    /// How many send and receive queues complete here.
    users: usize,
}

/// The queue itself.
#[derive(Default)]
pub struct Completions {
    entries: VecDeque<Entry>,
    capacity: usize,
    overrun: bool,
    ignore_overrun: bool,
    stamping: bool,
    /// As in the CQ's record.
    armed: u32,
    /// If the last poll found nothing: the highest urgency of the completions since, or 0.
    missed: Option<u32>,
    index: u32,
    cookie: Cookie,
    channel: Option<Channel>,
}

struct Entry {
    wc: ibv_wc,
    origin: Origin,
    time: u64,
}

/// What a completion is of.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// With how many of its QP's sends have retired once it is polled.
    Send(u32),
    Receive,
    /// A receive, with the number of its UD QP or XRC SRQ. That of an SRQ is not in the completion.
    Mailbox(u32),
}

impl Completions {
    /// Adds a completion, and raises the event that it is due.
    #[inline(always)]
    pub fn push(&mut self, node: &Node, wc: ibv_wc, origin: Origin, urgency: Urgency) {
        if (self.entries.len() == self.capacity || self.overrun) && !self.make_room(node) {
            return;
        }
        self.entries.push_back(Entry {
            wc,
            origin,
            time: if self.stamping { os::clock() } else { 0 },
        });
        if urgency.fires(self.armed) {
            self.fire(node);
        } else if let Some(missed) = &mut self.missed {
            *missed = (urgency as u32).max(*missed);
        }
    }

    #[cold]
    fn make_room(&mut self, node: &Node) -> bool {
        if self.ignore_overrun {
            self.pop(node, |_| ());
        } else if !std::mem::replace(&mut self.overrun, true) {
            node.events.raise(self.cookie, IBV_EVENT_CQ_ERR);
        }
        self.ignore_overrun
    }

    #[cold]
    fn fire(&mut self, node: &Node) {
        self.set_armed(node, 0);
        self.missed = None;
        if let Some(channel) = &self.channel {
            channel.raise(self.cookie, ());
        }
    }

    fn set_armed(&mut self, node: &Node, armed: u32) {
        self.armed = armed;
        node.segment.cq(self.index).armed.store(armed, Relaxed);
    }

    /// Removes the oldest completion, if there is one, after showing it to `take`.
    #[inline(always)]
    fn pop(&mut self, node: &Node, take: impl FnOnce(&Entry)) {
        let Some(entry) = self.entries.front() else { return };
        take(entry);
        if let Origin::Send(count) = entry.origin {
            node.segment.qp(entry.wc.qp_num).own.retired.store(count, Release);
        }
        match self.entries.len() {
            // Back to the start of the ring, which is in the cache.
            1 => self.entries.clear(),
            _ => _ = self.entries.pop_front(),
        }
    }

    /// Makes room for `entries`, rounded up as adapters do, and returns how many that is.
    fn resize(&mut self, entries: u32) -> Result<u32> {
        let (capacity, held) = ((entries as usize + 1).next_power_of_two() - 1, self.entries.len());
        if held > entries as usize {
            return Err(Error::invalid(format!(
                "cqe is {entries}, and {held} completions are queued"
            )));
        }
        let reserved = self.entries.try_reserve_exact(capacity - held);
        reserved
            .map_err(|_| Errno::ENOMEM)
            .doing(format_args!("allocate {capacity} completions"))?;
        self.capacity = capacity;
        Ok(capacity as u32)
    }
}

impl Inner {
    #[inline(always)]
    fn harvest(&mut self, node: &Node) {
        self.harvests = self.harvests.wrapping_add(1);
        for (qp, active) in &mut self.watched {
            if qp.has_news(node) {
                let before = self.completions.entries.len();
                qp.harvest(node, &mut self.completions);
                *active = self.harvests;
                self.pace.note(self.completions.entries.len().saturating_sub(before));
            }
        }
        if !node.segment.cq(self.completions.index).ready.is_empty() {
            self.harvest_ready(node);
        }
    }

    #[inline(never)]
    fn harvest_ready(&mut self, node: &Node) {
        let Self { completions, receivers, watched, harvests, .. } = self;
        let ready = &node.segment.cq(completions.index).ready;
        ready.drain(|index| {
            let Some(qp) = receivers.get(&index) else { return };
            let finished = qp.harvest(node, completions);
            if watched.iter().any(|(other, _)| Arc::ptr_eq(other, qp)) {
                return;
            }
            let idle = |(_, active): &(_, u32)| harvests.wrapping_sub(*active) > IDLE;
            if let Some(at) = watched.iter().position(idle).filter(|_| watched.is_full()) {
                let (old, _) = watched.swap_remove(at);
                old.record(node).settings.watched.store(0, Relaxed);
                // Pairs with the fence in `announce`.
                fence(SeqCst);
                if old.has_news(node) {
                    ready.insert(old.number);
                }
            }
            if !watched.is_full() {
                watched.push((qp.clone(), *harvests));
                qp.record(node).settings.watched.store(1, Relaxed);
            } else if !finished {
                ready.insert(index);
            }
        });
    }
}

impl Cq {
    /// Returns the CQ, and how many entries it has.
    pub(crate) fn new(index: u32, spec: &CqSpec<'_, Channel>) -> Result<(Self, u32)> {
        let mut cq = Self::unused(index);
        let completions = &mut cq.inner.get_mut().completions;
        (completions.cookie, completions.channel) = (spec.cookie, spec.channel.cloned());
        completions.ignore_overrun = spec.ignore_overrun;
        let granted = completions.resize(spec.entries)?;
        Ok((cq, granted))
    }

    /// One that has no entries, and that nobody polls.
    pub(crate) fn unused(index: u32) -> Self {
        let completions = Completions { index, ignore_overrun: true, ..Completions::default() };
        let (receivers, watched) = Default::default();
        let inner =
            Inner { completions, receivers, watched, harvests: 0, pace: Pace::default(), users: 0 };
        Self { index, inner: inner.into(), stalled: ReadySet::default() }
    }

    pub(crate) fn start_stamping(&self) {
        self.inner.lock().completions.stamping = true;
    }

    pub(crate) fn resize(&self, node: &Node, entries: u32) -> Result<u32> {
        let mut inner = self.inner.lock();
        inner.harvest(node);
        inner.completions.resize(entries)
    }

    #[inline(always)]
    pub(crate) fn poll(
        &self,
        node: &Node,
        out: &mut [MaybeUninit<ibv_wc>],
        mut note_time: impl FnMut(u64),
    ) -> Result<usize, WorkError> {
        if !self.stalled.is_empty() {
            self.retry_stalled(node);
        }
        let mut inner = self.inner.lock();
        let has_enough = inner.completions.entries.len() >= out.len();
        if inner.pace.is_due(has_enough) {
            inner.harvest(node);
        }
        let completions = &mut inner.completions;
        if completions.overrun && completions.entries.is_empty() {
            return Err(WorkError::Overrun(completions.capacity as u32));
        }
        let count = completions.entries.len().min(out.len());
        completions.missed = (count == 0).then_some(0);
        for place in &mut out[..count] {
            completions.pop(node, |entry| {
                place.write(entry.wc);
                note_time(entry.time);
            });
        }
        Ok(count)
    }

    #[inline(never)]
    fn retry_stalled(&self, node: &Node) {
        self.stalled.drain(|index| {
            if node.qp(index).is_some_and(|qp| !qp.retry(node)) {
                self.stalled.insert(index);
            }
        });
    }

    pub(crate) fn note_stalled(&self, qp: u32) {
        self.stalled.insert(qp);
    }

    /// Asks for an event at the next completion that is urgent enough.
    pub(crate) fn arm(&self, node: &Node, urgency: Urgency) {
        let mut inner = self.inner.lock();
        // What has arrived so far is, on an adapter, in the queue already, and raises no event.
        inner.harvest(node);
        let armed = match inner.completions.armed {
            0 => urgency as u32,
            before => before.min(urgency as u32),
        };
        inner.completions.set_armed(node, armed);
        // Except for what came between an empty poll and now: UCX sleeps without polling again.
        if inner.completions.missed.is_some_and(|missed| missed >= armed) {
            inner.completions.fire(node);
        }
        // Pairs with the fence in `announce`.
        fence(SeqCst);
        inner.harvest(node);

        // What could not be harvested yet must be tried again while the application sleeps.
        let waiting = |qp: &Receiver| node.segment.call_attention(qp.number);
        inner.watched.iter().filter(|(qp, _)| qp.has_news(node)).for_each(|(qp, _)| waiting(qp));
        let ready = &node.segment.cq(self.index).ready;
        if !ready.is_empty() {
            ready.drain(|index| {
                ready.insert(index);
                inner.receivers.get(&index).inspect(|qp| waiting(qp));
            });
        }
    }

    /// Adds the completion of a send, and runs `with` as one step with that.
    #[inline(always)]
    pub(crate) fn complete_send(&self, node: &Node, wc: ibv_wc, retires: u32, with: impl FnOnce()) {
        let urgency =
            if wc.status == IBV_WC_SUCCESS { Urgency::Ordinary } else { Urgency::Solicited };
        let mut inner = self.inner.lock();
        with();
        inner.completions.push(node, wc, Origin::Send(retires), urgency);
    }

    /// Harvests one QP. Returns `false` if some of it has to wait.
    pub(crate) fn harvest_from(&self, node: &Node, qp: &Receiver) -> bool {
        qp.harvest(node, &mut self.inner.lock().completions)
    }

    /// Counts one more queue of a QP as completing here: its receive queue, if it is given.
    pub(crate) fn attach(&self, node: &Node, receiver: Option<&Arc<Receiver>>) {
        let mut inner = self.inner.lock();
        inner.users += 1;
        if let Some(receiver) = receiver {
            let settings = &receiver.record(node).settings;
            settings.recv_cq.store(self.index, Relaxed);
            settings.watched.store(0, Relaxed);
            inner.receivers.insert(receiver.index(), receiver.clone());
        }
    }

    /// Undoes an [`attach`](Self::attach).
    pub(crate) fn detach(&self, receiver: Option<&Receiver>) {
        let mut inner = self.inner.lock();
        inner.users -= 1;
        if let Some(qp) = receiver {
            inner.receivers.remove(&qp.index());
            inner.watched.retain(|(other, _)| other.number != qp.number);
        }
    }

    /// Drops the completions of a QP or SRQ that is reset or destroyed, as adapters do, and runs `rewind`
    /// while nothing is being harvested.
    pub(crate) fn purge(&self, qp: u32, rewind: impl FnOnce()) {
        let mut inner = self.inner.lock();
        inner
            .completions
            .entries
            .retain(|entry| entry.wc.qp_num != qp && entry.origin != Origin::Mailbox(qp));
        rewind();
    }

    pub(crate) fn close(&self, node: &Node) -> Result<EventCounts> {
        let Inner { completions, users, .. } = &mut *self.inner.lock();
        if *users != 0 {
            return Err(Error::new(Errno::EBUSY, format!("{users} queues still use the CQ")));
        }
        completions.set_armed(node, 0);
        let cookie = completions.cookie;
        let completion = completions.channel.as_ref().map_or(0, |channel| channel.forget(cookie));
        Ok(EventCounts { completion, asynchronous: node.events.forget(cookie) })
    }
}
