//! A CQ, as its reader and its queues share it: room for their completions, and what they leave.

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
    ledger::{Keep, Ledger},
};

pub struct Shared {
    pub object: Box<dyn backend::Cq>,
    pub id: QueueId,
    pub channel: CompletionChannel,
    room: Mutex<Room>,
    estates: Mutex<Estates>,
    /// Whether there are any, here or with the reader.
    pub(super) has_estates: AtomicBool,
    /// That of the process that made it.
    pub(super) generation: u32,
    context: Context,
}

#[derive(Default)]
struct Estates {
    /// What must last until the CQ has been polled empty.
    waiting: Vec<Keep>,
    polling: Polling,
}

#[derive(Default, PartialEq)]
enum Polling {
    /// It has a [`Reader`].
    #[default]
    Attended,
    /// It has none and no estates, and anyone may [sweep](Shared::sweep) it.
    Abandoned,
    /// It is never polled again, so nothing has to outlive its completions.
    Closed,
}

struct Room {
    /// `None` if it may be overcommitted.
    entries: Option<u32>,
    taken: u64,
    /// For the address of each ledger, how many QPs complete its requests here.
    tenants: HashMap<usize, u32>,
}

impl Shared {
    pub(super) fn new(
        context: &Context,
        object: Box<dyn backend::Cq>,
        id: QueueId,
        channel: CompletionChannel,
        entries: Option<u32>,
    ) -> Self {
        let room = Mutex::new(Room { entries, taken: 0, tenants: HashMap::new() });
        Self {
            object,
            id,
            channel,
            room,
            estates: Mutex::default(),
            has_estates: false.into(),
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

    /// Keeps `estate` until the completions that are in the CQ now have been polled, or never will be.
    pub fn inherit(self: &Arc<Self>, estate: Keep) {
        let mut estates = lock(&self.estates);
        if estates.polling != Polling::Closed {
            estates.waiting.push(estate);
            self.has_estates.store(true, Relaxed);
        }
        drop(estates);
        self.sweep();
    }

    /// Dropping an estate may leave another, so that is done with nothing locked.
    pub(super) fn take_estates(&self) -> Vec<Keep> {
        std::mem::take(&mut lock(&self.estates).waiting)
    }

    /// Takes back those that must wait, and notes whether the reader has others.
    pub(super) fn return_estates(&self, mut returned: Vec<Keep>, reader_has_some: bool) {
        let waiting = &mut lock(&self.estates).waiting;
        waiting.append(&mut returned);
        self.has_estates.store(reader_has_some || !waiting.is_empty(), Relaxed);
    }

    /// Lets the reader go, which has polled it empty, unless an estate has come since. An estate may
    /// hold this CQ, so none is left behind.
    pub(super) fn abandon(self: &Arc<Self>) -> bool {
        let mut estates = lock(&self.estates);
        if estates.waiting.is_empty() {
            estates.polling = Polling::Abandoned;
            lock(&self.context.abandoned_cqs().0).insert(self.id, Arc::downgrade(self));
        }
        estates.waiting.is_empty()
    }

    /// Lets the reader go, which cannot poll it.
    pub(super) fn close(&self) {
        let closed = Estates { waiting: Vec::new(), polling: Polling::Closed };
        let estates = std::mem::replace(&mut *lock(&self.estates), closed);
        drop(estates);
    }

    /// If it is abandoned, drops the completions that have come since, and settles its estates.
    fn sweep(self: &Arc<Self>) {
        let mut estates = lock(&self.estates);
        if estates.polling == Polling::Abandoned {
            estates.polling = Polling::Attended;
            drop(estates);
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

/// A work queue's place on a CQ: room for all its completions, whose ledger outlives them.
///
/// It is dropped after its queue has been destroyed.
pub struct Tenancy {
    pub cq: Arc<Shared>,
    ledger: Arc<Ledger>,
}

impl Tenancy {
    pub fn new(cq: &Arc<Shared>, ledger: &Arc<Ledger>) -> Result<Self> {
        let (mut room, key, depth) = (lock(&cq.room), Arc::as_ptr(ledger).addr(), ledger.depth());
        if !room.tenants.contains_key(&key) {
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
        *room.tenants.entry(key).or_default() += 1;
        Ok(Self { cq: cq.clone(), ledger: ledger.clone() })
    }

    /// The queue could not be destroyed, and may go on working for ever.
    pub fn leak(&self) {
        std::mem::forget(self.ledger.clone());
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let (mut room, key) = (lock(&self.cq.room), Arc::as_ptr(&self.ledger).addr());
        if *room.tenants.entry(key).and_modify(|count| *count -= 1).or_default() == 0 {
            room.tenants.remove(&key);
            room.taken -= u64::from(self.ledger.depth());
        }
        drop(room);
        self.cq.inherit(self.ledger.clone());
    }
}
