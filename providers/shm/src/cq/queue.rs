//! The completions of a CQ, in the order of their events.
//!
//! The older ones are in a private queue, and the newer in the shared ring. Before the owner adds one of
//! its own, of a send or a flush, it moves those of the ring to the private queue.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Error, Result, WorkError};
use rustc_hash::FxHashMap;
use self_cell::self_cell;

use super::{Channel, pace::Pace};
use crate::{
    context::Context,
    fabric::{Block, Heap},
    os,
    receive::Receiver,
    shared::{CqRecord, Entry, QpRecord, Ring, RingPlace, Urgency},
};

pub struct Queue {
    older: VecDeque<Completion>,
    ring: OwnRing,
    pub notifier: Notifier,
    pub receivers: FxHashMap<u32, Arc<Receiver>>,
    pace: Pace,
    pub capacity: usize,
    has_overrun: bool,
    /// As in the record.
    pub drops: bool,
    pub stamps: bool,
}

self_cell!(
    struct RingBlock {
        owner: Block<AtomicU64>,
        #[covariant]
        dependent: Ring,
    }
);

struct OwnRing {
    block: RingBlock,
    /// For the record.
    place: u64,
    head: u64,
    safe_until: u64,
}

/// What raises a CQ's events.
pub struct Notifier {
    pub record: Block<CqRecord>,
    pub cookie: Cookie,
    pub channel: Option<Channel>,
    /// As in the record.
    pub armed: u32,
    /// If the last poll found nothing: the highest urgency of the completions since, or 0.
    pub missed: Option<u32>,
}

struct Completion {
    wc: ibv_wc,
    origin: Origin,
    time: u64,
}

/// What a completion is of.
#[derive(Clone, Copy)]
pub struct Origin {
    /// The place of the record of its QP, or of its SRQ if that is one of XRC.
    pub record: u32,
    /// For a send: how many of its QP's have retired once it is polled.
    pub retires: Option<u32>,
}

impl OwnRing {
    fn new(heap: &Arc<Heap>, capacity: usize) -> Result<Self> {
        let bits = (capacity + 1).ilog2();
        let words = heap.block(Ring::words(bits))?;
        let place = RingPlace { place: words.place(), bits }.pack();
        let block =
            RingBlock::new(words, |words| Ring::new(words, bits).expect("it was made for that"));
        Ok(Self { block, place, head: 0, safe_until: 0 })
    }

    /// The next entry, if there is one yet.
    #[inline(always)]
    fn peek(&self) -> Option<Entry> {
        self.block.borrow_dependent().entry(self.head)
    }

    #[inline(always)]
    fn publish(&mut self, room: usize) {
        self.block.borrow_dependent().publish(self.head, room as u64, &mut self.safe_until);
    }
}

impl Notifier {
    /// Raises the event that a new completion is due.
    #[inline(always)]
    fn note(&mut self, urgency: Urgency) {
        if urgency.fires(self.armed) {
            self.fire();
        } else if let Some(missed) = &mut self.missed {
            *missed = (urgency as u32).max(*missed);
        }
    }

    #[cold]
    pub fn fire(&mut self) {
        self.set_armed(0);
        self.missed = None;
        self.channel.as_ref().inspect(|channel| channel.raise(self.cookie, ()));
    }

    pub fn set_armed(&mut self, armed: u32) {
        self.armed = armed;
        self.record[0].armed.store(armed, SeqCst);
    }
}

/// As adapters round it.
fn granted(entries: u32) -> usize {
    (entries as usize + 1).next_power_of_two() - 1
}

impl Queue {
    pub fn new(heap: &Arc<Heap>, entries: u32) -> Result<Self> {
        let (capacity, record) = (granted(entries), heap.block::<CqRecord>(1)?);
        let (mut ring, older) = (OwnRing::new(heap, capacity)?, crate::reserved(capacity)?.into());
        ring.publish(capacity);
        record[0].ring.store(ring.place, SeqCst);
        let notifier = Notifier { record, cookie: 0, channel: None, armed: 0, missed: None };
        let (receivers, pace, has_overrun, drops, stamps) = Default::default();
        Ok(Self { older, ring, notifier, receivers, pace, capacity, has_overrun, drops, stamps })
    }

    /// Tells requesters how much room there is.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.ring.publish(match (self.drops, self.has_overrun) {
            (true, _) => self.capacity,
            (_, true) => 0,
            _ => self.capacity - self.older.len(),
        });
    }

    /// Takes the ring's next entry. `Some(None)` is for one that a stray store has made.
    #[inline(always)]
    fn take(&mut self, context: &Context) -> Option<Option<Completion>> {
        let entry = self.ring.peek()?;
        self.ring.head += 1;
        let receiver = self.receivers.get(&entry.qp());
        let Some((receiver, (wc, time))) =
            receiver.zip(receiver.and_then(|it| it.complete(context, entry)))
        else {
            return Some(None);
        };
        self.notifier.note(entry.urgency());
        Some(Some(Completion {
            wc,
            origin: Origin { record: receiver.record.place, retires: None },
            time,
        }))
    }

    /// Moves what is in the ring to the private queue. The caller then [publishes](Self::publish).
    #[inline(always)]
    pub fn collect(&mut self, context: &Context) {
        if self.ring.peek().is_some() {
            self.collect_some(context);
        }
    }

    #[inline(never)]
    fn collect_some(&mut self, context: &Context) {
        while let Some(taken) = self.take(context) {
            taken.into_iter().for_each(|completion| _ = self.keep(context, completion));
        }
    }

    /// Adds a completion of the owner's, after [`collect`](Self::collect).
    #[inline(always)]
    pub fn push(&mut self, context: &Context, wc: ibv_wc, origin: Origin) {
        let time = if self.stamps { os::clock() } else { 0 };
        if self.keep(context, Completion { wc, origin, time }) {
            self.notifier.note(Urgency::of(wc.status != IBV_WC_SUCCESS));
        }
    }

    #[inline(always)]
    fn keep(&mut self, context: &Context, completion: Completion) -> bool {
        let has_room =
            self.older.len() < self.capacity && !self.has_overrun || self.make_room(context);
        if has_room {
            self.older.push_back(completion);
        }
        has_room
    }

    #[cold]
    fn make_room(&mut self, context: &Context) -> bool {
        match self.drops {
            true => self.pop(context, |_| ()),
            false => self.overrun(context),
        }
        self.drops
    }

    /// From now on the CQ takes nothing, and a poll fails once it is empty.
    #[cold]
    pub fn overrun(&mut self, context: &Context) {
        if !self.drops && !std::mem::replace(&mut self.has_overrun, true) {
            context.events.raise(self.notifier.cookie, IBV_EVENT_CQ_ERR);
        }
    }

    /// Removes the oldest completion of the private queue, if there is one, after showing it to `take`.
    #[inline(always)]
    fn pop(&mut self, context: &Context, take: impl FnOnce(&Completion)) {
        let Some(completion) = self.older.front() else { return };
        take(completion);
        if let Origin { record, retires: Some(count) } = completion.origin {
            let record = context.segment().at::<QpRecord>(record);
            record.inspect(|record| record.sending.retired.store(count, Release));
        }
        match self.older.len() {
            // Back to the start of its buffer, which is in the cache.
            1 => self.older.clear(),
            _ => _ = self.older.pop_front(),
        }
    }

    #[inline(always)]
    pub fn poll(
        &mut self,
        context: &Context,
        out: &mut [MaybeUninit<ibv_wc>],
        mut note_time: impl FnMut(u64),
    ) -> Result<usize, WorkError> {
        if self.drops {
            self.collect(context);
        }
        let mut deliver = |place: &mut MaybeUninit<ibv_wc>, completion: &Completion| {
            place.write(completion.wc);
            note_time(completion.time);
        };
        let (mut count, head) = (self.older.len().min(out.len()), self.ring.head);
        for place in &mut out[..count] {
            self.pop(context, |completion| deliver(place, completion));
        }
        if count < out.len() {
            self.pace.wait();
            while let Some(place) = out.get_mut(count)
                && let Some(taken) = self.take(context)
            {
                count +=
                    usize::from(taken.inspect(|completion| deliver(place, completion)).is_some());
            }
            self.pace.note((self.ring.head - head) as usize, count < out.len());
        }
        self.notifier.missed = (count == 0).then_some(0);
        if count != 0 || self.ring.head != head {
            self.publish();
        } else if self.has_overrun && !out.is_empty() {
            return Err(WorkError::Overrun(self.capacity as u32));
        }
        Ok(count)
    }

    /// Drops the completions of a record's.
    pub fn purge(&mut self, record: u32) {
        self.older.retain(|completion| completion.origin.record != record);
    }

    /// Returns how many entries it has now.
    pub fn resize(&mut self, context: &Context, entries: u32) -> Result<u32> {
        self.collect(context);
        self.publish();
        let (capacity, held) = (granted(entries), self.older.len());
        if held > entries as usize {
            return Err(Error::invalid(format!(
                "cqe is {entries}, and {held} completions are queued"
            )));
        }
        crate::allocated(self.older.try_reserve_exact(capacity - held), capacity)?;
        let mut ring = OwnRing::new(&context.heap, capacity)?;
        ring.publish(capacity - held);

        // Requesters go on meanwhile. Those who have the old ring in hand come before those of the new.
        let record = &self.notifier.record[0];
        record.previous_ring.store(self.ring.place, SeqCst);
        record.ring.store(ring.place, SeqCst);
        context.segment().lanes.wait_out(|_| true);
        self.capacity = capacity;
        self.collect(context);
        self.notifier.record[0].previous_ring.store(0, SeqCst);
        self.ring = ring;
        self.publish();
        Ok(capacity as u32)
    }
}
