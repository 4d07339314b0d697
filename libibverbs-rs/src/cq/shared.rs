//! A CQ, as its reader and its queues share it: room for their completions, and what must
//! outlive those.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_core::{Error, Result, lock};

use super::{CompletionChannel, reader::Reader};
use crate::{
    Context, QueueId, backend,
    error::note,
    in_flight::{InFlightTable, KeepAlive},
};

pub struct Shared {
    pub object: Arc<dyn backend::Cq>,
    pub id: QueueId,
    pub channel: CompletionChannel,
    pub(super) has_timestamps: bool,
    room: Mutex<Room>,
    retained: Mutex<Retained>,
    /// Whether anything is retained, here or with the reader.
    pub(super) has_retained: AtomicBool,
    /// Has a task that sleeps poll again, since no event tells of that.
    #[cfg(feature = "tokio")]
    pub retains_more: tokio::sync::Notify,
    /// That of the process that made it.
    pub(super) generation: u32,
    context: Context,
}

/// What destroyed queues have left, which must last until the CQ has been polled empty.
#[derive(Default)]
struct Retained {
    waiting: Vec<KeepAlive>,
    polling: Polling,
}

#[derive(Default, PartialEq)]
enum Polling {
    /// It has a [`Reader`].
    #[default]
    Attended,
    /// It has no reader and retains nothing, and anyone may [sweep](Shared::sweep) it.
    Abandoned,
    /// It is never polled again, so nothing has to outlive its completions.
    Closed,
}

struct Room {
    /// `None` if it may be overcommitted.
    entries: Option<u32>,
    taken: u64,
    /// For the address of each in-flight table, how many QPs complete its requests here.
    users: HashMap<usize, u32>,
}

impl Shared {
    pub(super) fn new(
        context: &Context,
        (object, id): (Arc<dyn backend::Cq>, QueueId),
        channel: CompletionChannel,
        entries: Option<u32>,
        has_timestamps: bool,
    ) -> Self {
        let room = Mutex::new(Room { entries, taken: 0, users: HashMap::new() });
        Self {
            object,
            id,
            channel,
            has_timestamps,
            room,
            retained: Mutex::default(),
            has_retained: false.into(),
            #[cfg(feature = "tokio")]
            retains_more: Default::default(),
            generation: ibvrs_core::generation(),
            context: context.clone(),
        }
    }

    /// Returns how many entries the device has granted.
    pub(super) fn resize(&self, entries: u32) -> Result<u32> {
        let mut room = lock(&self.room);
        if room.entries.is_some() && room.taken > entries.into() {
            return Err(Error::invalid(format!("its queues need {} entries", room.taken)));
        }
        let granted = self.object.resize(entries)?;
        room.entries = room.entries.and(Some(entries));
        Ok(granted)
    }

    /// Keeps `object` until the completions that are in the CQ now have been polled, or never will be.
    pub fn retain_until_drained(self: &Arc<Self>, object: KeepAlive) {
        let mut retained = lock(&self.retained);
        if retained.polling != Polling::Closed {
            retained.waiting.push(object);
            self.has_retained.store(true, Relaxed);
        }
        drop(retained);
        #[cfg(feature = "tokio")]
        self.retains_more.notify_one();
        self.sweep();
    }

    /// Dropping one object may retain another, so that is done with nothing locked.
    pub(super) fn take_retained(&self) -> Vec<KeepAlive> {
        std::mem::take(&mut lock(&self.retained).waiting)
    }

    /// Takes back those that must wait, and notes whether the reader has others.
    pub(super) fn return_retained(&self, mut returned: Vec<KeepAlive>, reader_has_some: bool) {
        let waiting = &mut lock(&self.retained).waiting;
        waiting.append(&mut returned);
        self.has_retained.store(reader_has_some || !waiting.is_empty(), Relaxed);
    }

    /// Lets the reader go, which has polled it empty, unless something has been retained since. That
    /// may hold this CQ, so nothing is left behind.
    pub(super) fn abandon(self: &Arc<Self>) -> bool {
        let mut retained = lock(&self.retained);
        if retained.waiting.is_empty() {
            retained.polling = Polling::Abandoned;
            lock(&self.context.abandoned_cqs().0).insert(self.id, Arc::downgrade(self));
        }
        retained.waiting.is_empty()
    }

    /// Lets the reader go, which cannot poll it.
    pub(super) fn close(&self) {
        let closed = Retained { waiting: Vec::new(), polling: Polling::Closed };
        let retained = std::mem::replace(&mut *lock(&self.retained), closed);
        drop(retained);
    }

    /// If it is abandoned, drops the completions that have come since, and releases what it retains.
    fn sweep(self: &Arc<Self>) {
        let mut retained = lock(&self.retained);
        if retained.polling == Polling::Abandoned {
            retained.polling = Polling::Attended;
            drop(retained);
            drop(Reader::new(self.clone()));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.context.abandoned_cqs().0).remove(&self.id);
        let _ = note("destroy CQ", self.object.destroy());
    }
}

/// The CQs of a context that the program has dropped, and that queues still complete on.
#[derive(Default)]
pub struct Abandoned(Mutex<HashMap<QueueId, Weak<Shared>>>);

impl Abandoned {
    /// Drops their completions, which hold slots. Returns whether there is such a CQ.
    pub fn sweep(&self) -> bool {
        let all = Vec::from_iter(lock(&self.0).values().filter_map(Weak::upgrade));
        all.iter().for_each(Shared::sweep);
        !all.is_empty()
    }
}

/// Room on a CQ for all the completions of a work queue. It keeps the queue's table for them.
///
/// It is dropped after its queue has been destroyed.
pub struct CqReservation {
    pub cq: Arc<Shared>,
    table: Arc<InFlightTable>,
}

impl CqReservation {
    pub fn new(cq: &Arc<Shared>, table: &Arc<InFlightTable>) -> Result<Self> {
        let (mut room, key, depth) = (lock(&cq.room), Arc::as_ptr(table).addr(), table.depth());
        if !room.users.contains_key(&key) {
            let taken = room.taken + u64::from(depth);
            if let Some(entries) = room.entries.filter(|&entries| taken > entries.into()) {
                return Err(Error::invalid(format!(
                    "the CQ has {entries} entries and could overrun: its other queues need {}, and \
                     this one needs {depth}",
                    room.taken
                )));
            }
            room.taken = taken;
        }
        *room.users.entry(key).or_default() += 1;
        Ok(Self { cq: cq.clone(), table: table.clone() })
    }

    /// The queue could not be destroyed, and may go on working for ever.
    pub fn leak(&self) {
        std::mem::forget(self.table.clone());
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        let (mut room, key) = (lock(&self.cq.room), Arc::as_ptr(&self.table).addr());
        if *room.users.entry(key).and_modify(|count| *count -= 1).or_default() == 0 {
            room.users.remove(&key);
            room.taken -= u64::from(self.table.depth());
        }
        drop(room);
        self.cq.retain_until_drained(self.table.clone());
    }
}
