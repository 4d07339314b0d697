//! A CQ, as its reader and its queues share it: room for their completions, and what they leave.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_core::{Error, Result, lock};

use super::CompletionChannel;
use crate::{
    QueueId, backend,
    error::note,
    ledger::{Keep, Ledger},
};

pub struct Shared {
    pub object: Box<dyn backend::Cq>,
    pub id: QueueId,
    pub channel: CompletionChannel,
    room: Mutex<Room>,
    /// What must last until the CQ has been polled empty. `None` once it has no reader.
    estates: Mutex<Option<Vec<Keep>>>,
    /// Whether there are any, here or with the reader.
    pub(super) has_estates: AtomicBool,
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
            estates: Some(Vec::new()).into(),
            has_estates: false.into(),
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
    pub fn inherit(&self, estate: Keep) {
        if let Some(estates) = &mut *lock(&self.estates) {
            estates.push(estate);
            self.has_estates.store(true, Relaxed);
        }
    }

    /// Dropping an estate may leave another, so that is done with nothing locked.
    pub(super) fn take_estates(&self) -> Vec<Keep> {
        lock(&self.estates).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Takes back those that must wait, and notes whether the reader has others.
    pub(super) fn return_estates(&self, mut waiting: Vec<Keep>, reader_has_some: bool) {
        if let Some(estates) = &mut *lock(&self.estates) {
            estates.append(&mut waiting);
            self.has_estates.store(reader_has_some || !estates.is_empty(), Relaxed);
        }
    }

    /// The reader is gone. An estate may hold this CQ, so none is kept from now on.
    pub(super) fn close(&self) {
        let estates = lock(&self.estates).take();
        drop(estates);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = note("destroy CQ", self.object.destroy());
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
