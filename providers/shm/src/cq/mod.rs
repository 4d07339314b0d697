//! Completion queues.
//!
//! Requesters add the completions of receives to a shared [ring](crate::shared::Ring), so a poll never
//! depends on how many QPs there are. `queue` merges those with the owner's own.

mod extended;
mod pace;
mod queue;

use std::{
    mem::MaybeUninit,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::*, fence},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{CqSpec, Errno, Error, EventCounts, Events, Result, SpinLock, WorkError};

use self::queue::Queue;
pub use self::{extended::Cqe, pace::Rest, queue::Origin};
use crate::{
    context::Context,
    fabric::Heap,
    receive::Receiver,
    shared::{IndexSet, Urgency},
};

/// A completion channel.
pub type Channel = Arc<Events<()>>;

pub struct Cq {
    pub(crate) index: u32,
    /// That of its record.
    pub(crate) place: u32,
    queue: SpinLock<Queue>,
    /// What the last extended poll found.
    current: SpinLock<(ibv_wc, u64)>,
    /// How many send and receive queues complete here.
    users: AtomicUsize,
    /// The QPs whose sends wait for their peers. A poll retries them, which is sooner than a timer.
    stalled: IndexSet,
}

impl Cq {
    /// Returns the CQ, and how many entries it has.
    pub(crate) fn new(
        heap: &Arc<Heap>,
        index: u32,
        spec: &CqSpec<'_, Channel>,
    ) -> Result<(Self, u32)> {
        let mut queue = Queue::new(heap, spec.entries)?;
        (queue.notifier.cookie, queue.notifier.channel) = (spec.cookie, spec.channel.cloned());
        (queue.drops, queue.stamps) = (spec.options.ignore_overrun, spec.options.timestamps);
        queue.notifier.record[0].stamps.store(queue.stamps.into(), Relaxed);
        queue.notifier.record[0].drops.store(queue.drops.into(), Relaxed);
        let (place, granted) = (queue.notifier.record.place(), queue.capacity as u32);
        let (current, users, stalled) = Default::default();
        Ok((Self { index, place, queue: queue.into(), current, users, stalled }, granted))
    }

    /// One that nobody polls.
    pub(crate) fn unused(heap: &Arc<Heap>) -> Result<Self> {
        let options = ibvrs_core::CqOptions { ignore_overrun: true, ..Default::default() };
        let spec = CqSpec { entries: 1, channel: None, vector: 0, options, cookie: 0 };
        Ok(Self::new(heap, 0, &spec)?.0)
    }

    pub(crate) fn resize(&self, context: &Context, entries: u32) -> Result<u32> {
        self.queue.lock().resize(context, entries)
    }

    #[inline(always)]
    pub(crate) fn poll(
        &self,
        context: &Context,
        out: &mut [MaybeUninit<ibv_wc>],
        note_time: impl FnMut(u64),
    ) -> Result<usize, WorkError> {
        if !self.stalled.is_empty() || context.wants_program_thread.load(Relaxed) {
            self.help(context);
        }
        self.queue.lock().poll(context, out, note_time)
    }

    /// Does what waits for a thread of the program's.
    #[inline(never)]
    fn help(&self, context: &Context) {
        context.share_from_program_thread();
        self.stalled.drain(|index| {
            if context.qp(index).is_some_and(|qp| !qp.retry(context)) {
                self.stalled.insert(index);
            }
        });
    }

    pub(crate) fn note_stalled(&self, qp: u32) {
        self.stalled.insert(qp);
    }

    /// Runs `body` when all that has happened so far is in the private queue.
    #[inline(always)]
    fn in_order<T>(&self, context: &Context, body: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        queue.collect(context);
        let outcome = body(&mut queue);
        queue.publish();
        outcome
    }

    /// Asks for an event at the next completion that is urgent enough.
    pub(crate) fn arm(&self, context: &Context, urgency: Urgency) {
        // What has arrived so far is, on an adapter, in the queue already, and raises no event.
        self.in_order(context, |queue| {
            let armed = match queue.notifier.armed {
                0 => urgency as u32,
                before => before.min(urgency as u32),
            };
            queue.notifier.set_armed(armed);
            // Except for what came between an empty poll and now: UCX sleeps without polling again.
            if queue.notifier.missed.is_some_and(|missed| missed >= armed) {
                queue.notifier.fire();
            }
            // Pairs with the fence of a requester's push.
            fence(SeqCst);
            queue.collect(context);
        });
    }

    /// Raises the events that requesters have asked for: that of an armed CQ, and that of an overrun.
    pub(crate) fn attend(&self, context: &Context, has_overrun: bool) {
        self.in_order(context, |queue| has_overrun.then(|| queue.overrun(context)));
    }

    /// Adds the completion of a send, and runs `with` as one step with that.
    #[inline(always)]
    pub(crate) fn complete_send(
        &self,
        context: &Context,
        wc: ibv_wc,
        origin: Origin,
        with: impl FnOnce(),
    ) {
        let mut queue = self.queue.lock();
        queue.collect(context);
        with();
        queue.push(context, wc, origin);
        queue.publish();
    }

    /// Flushes a QP's receives if it `still_may`. Its requesters have been waited out.
    pub(crate) fn flush(
        &self,
        context: &Context,
        receiver: &Receiver,
        still_may: impl FnOnce() -> bool,
    ) {
        let origin = Origin { record: receiver.record.place, retires: None };
        self.in_order(context, |queue| {
            if still_may() {
                receiver.flush(|wc| queue.push(context, wc, origin));
            }
        });
    }

    /// Drops the completions of a QP or SRQ that is reset or destroyed, as adapters do, and runs `with`
    /// as one step with that. Its requesters have been waited out.
    pub(crate) fn purge(&self, context: &Context, receiver: &Receiver, with: impl FnOnce()) {
        self.in_order(context, |queue| {
            queue.purge(receiver.record.place);
            with();
        });
    }

    /// Counts one more queue of a QP as completing here: its receive queue, if it is given.
    pub(crate) fn attach(&self, receiver: Option<&Arc<Receiver>>) {
        self.users.fetch_add(1, Relaxed);
        self.queue.lock().receivers.extend(receiver.map(|it| (it.record.index(), it.clone())));
    }

    /// Undoes an [`attach`](Self::attach).
    pub(crate) fn detach(&self, receiver: Option<&Receiver>) {
        drop(receiver.map(|it| self.queue.lock().receivers.remove(&it.record.index())));
        self.users.fetch_sub(1, Relaxed);
    }

    pub(crate) fn close(&self, context: &Context) -> Result<EventCounts> {
        if let users @ 1.. = self.users.load(Relaxed) {
            return Err(Error::new(Errno::EBUSY, format!("{users} queues still use the CQ")));
        }
        // The progress thread may still have it, through a QP that is destroyed.
        let mut queue = self.queue.lock();
        queue.drops = true;
        let (cookie, channel) = (queue.notifier.cookie, queue.notifier.channel.take());
        let completion = channel.map_or(0, |channel| channel.forget(cookie));
        Ok(EventCounts { completion, asynchronous: context.events.forget(cookie) })
    }
}
