//! The 16-bit ids by which the adapter knows requests.
//!
//! SRD completes in any order, so an id is not a place in the ring. The free ids wait in a ring of their
//! own. The thread that polls adds to it and the one that posts takes from it, so neither waits for the
//! other. Nothing takes a QP's old entries out of its CQs. So an id's spare bits hold a generation, by which
//! those of a QP that has been reset or destroyed are known.

use std::sync::{
    Arc,
    atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_uverbs::Slots;

/// No id, since those have 16 bits.
const VACANT: u32 = u32::MAX;

struct Slot {
    wr_id: AtomicU64,
    /// The id that has this slot, if one is in use.
    id: AtomicU32,
    /// The ring of free ids has one place in each slot.
    free: AtomicU16,
}

/// What the thread that posts shares with the one that polls.
pub struct Outstanding {
    slots: Slots<Slot>,
    returned: AtomicU32,
}

impl Outstanding {
    /// Ends the request with this id, if there is one, and returns its `wr_id`. The caller has the CQ's lock.
    #[inline(always)]
    pub fn retire(&self, id: u16) -> Option<u64> {
        let count = self.returned.load(Relaxed);
        let (slot, last) = (self.slots.at(id.into()), self.slots.at(count));
        (slot.id.load(Acquire) == id.into()).then(|| {
            let wr_id = slot.wr_id.load(Relaxed);
            slot.id.store(VACANT, Relaxed);
            last.free.store(id, Relaxed);
            self.returned.store(count.wrapping_add(1), Release);
            wr_id
        })
    }
}

/// What only the thread that posts has. It counts the requests, from 0.
pub struct Ids {
    pub shared: Arc<Outstanding>,
    slots: Slots<Slot>,
    /// The count at which the ids run out, unless more have been returned since the last look.
    limit: u32,
    /// How many may be in use.
    room: u32,
}

impl Ids {
    /// There are at most 32,768.
    pub fn new(count: u32, generation: u16) -> Self {
        let first = (u32::from(generation) * count.next_power_of_two()) as u16;
        let slots = Slots::new(count, |index| Slot {
            wr_id: 0.into(),
            id: VACANT.into(),
            free: (first | index as u16).into(),
        });
        let shared = Outstanding { slots: slots.clone(), returned: 0.into() }.into();
        Self { shared, slots, limit: 0, room: 0 }
    }

    /// Lets that many be in use, from the time that there have been `requests`.
    pub fn allow(&mut self, room: u32, requests: u32) {
        (self.room, self.limit) = (room, requests);
    }

    pub fn room(&self) -> u32 {
        self.room
    }

    /// Whether there is an id for the next request. It seldom reads what the thread that polls writes.
    #[inline(always)]
    pub fn has_free(&mut self, requests: u32) -> bool {
        if requests == self.limit {
            std::hint::cold_path();
            let used = requests.wrapping_sub(self.shared.returned.load(Acquire));
            self.limit = requests.wrapping_add(self.room.saturating_sub(used));
        }
        requests != self.limit
    }

    /// The id for the next request, if one [is free](Self::has_free). A request that is never posted
    /// leaves it for the next.
    #[inline(always)]
    pub fn take(&self, requests: u32, wr_id: u64) -> u16 {
        let id = self.slots.at(requests).free.load(Relaxed);
        let slot = self.slots.at(id.into());
        slot.wr_id.store(wr_id, Relaxed);
        slot.id.store(id.into(), Release);
        id
    }
}
