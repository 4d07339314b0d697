//! The 16-bit ids by which the adapter knows requests.
//!
//! SRD completes in any order, so an id is not a place in the ring. The thread that polls hands ids back
//! through a ring of their own, and the one that posts stacks them up again, so neither waits for the other.
//! Nothing takes a QP's old entries out of its CQs. So an id's spare bits hold a generation, by which those
//! of a QP that has been reset or destroyed are known.

use std::sync::{
    Arc,
    atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::*},
};

/// No id, since those have 16 bits.
const VACANT: u32 = u32::MAX;

struct Slot {
    wr_id: AtomicU64,
    /// The id that has this slot, if one is outstanding.
    id: AtomicU32,
    /// The ring of returned ids has one place in each slot.
    returned: AtomicU16,
    /// And so does the stack, which only the thread that posts touches.
    stacked: AtomicU16,
}

/// What the thread that posts shares with the one that polls.
pub struct Outstanding {
    slots: Box<[Slot]>,
    returned: AtomicU32,
}

impl Outstanding {
    #[inline(always)]
    fn slot(&self, index: u32) -> &Slot {
        // SAFETY: the length is a power of two.
        unsafe { self.slots.get_unchecked(index as usize & (self.slots.len() - 1)) }
    }

    /// Ends the request with this id, if there is one, and returns its `wr_id`. The caller has the CQ's lock.
    #[inline(always)]
    pub fn retire(&self, id: u16) -> Option<u64> {
        let slot = Some(self.slot(id.into())).filter(|slot| slot.id.load(Acquire) == id.into())?;
        let (wr_id, count) = (slot.wr_id.load(Relaxed), self.returned.load(Relaxed));
        slot.id.store(VACANT, Relaxed);
        self.slot(count).returned.store(id, Relaxed);
        self.returned.store(count.wrapping_add(1), Release);
        Some(wr_id)
    }
}

/// What only the thread that posts has.
pub struct Ids {
    pub shared: Arc<Outstanding>,
    /// The stack holds the free ids from here up.
    used: u32,
    collected: u32,
}

impl Ids {
    /// There are at most 32,768.
    pub fn new(count: u32, generation: u16) -> Self {
        let slots = count.next_power_of_two();
        let first = (u32::from(generation) * slots) as u16;
        let slot = |index| Slot {
            wr_id: 0.into(),
            id: VACANT.into(),
            returned: 0.into(),
            stacked: (first | index as u16).into(),
        };
        let shared = Outstanding { slots: (0..slots).map(slot).collect(), returned: 0.into() };
        Self { shared: shared.into(), used: 0, collected: 0 }
    }

    /// Takes back the ids that have been returned, and says how many are in use. The latest is the first
    /// to be used again, while its slot is in the cache.
    #[inline(always)]
    pub fn collect(&mut self) -> u32 {
        let (shared, mut used, mut collected) = (&*self.shared, self.used, self.collected);
        let returned = shared.returned.load(Acquire);
        while collected != returned {
            used -= 1;
            shared.slot(used).stacked.store(shared.slot(collected).returned.load(Relaxed), Relaxed);
            collected = collected.wrapping_add(1);
        }
        (self.used, self.collected) = (used, collected);
        used
    }

    /// The id for a request, when `used` are in use and that is not all.
    #[inline(always)]
    pub fn prepare(&self, used: u32, wr_id: u64) -> u16 {
        let id = self.shared.slot(used).stacked.load(Relaxed);
        self.shared.slot(id.into()).wr_id.store(wr_id, Relaxed);
        id
    }

    /// Makes the ids that have been prepared outstanding, so that `used` are. Returns how many that were.
    #[inline(always)]
    pub fn commit(&mut self, used: u32) -> u32 {
        let (shared, first) = (&*self.shared, std::mem::replace(&mut self.used, used));
        for at in first..used {
            let id = shared.slot(at).stacked.load(Relaxed);
            shared.slot(id.into()).id.store(id.into(), Release);
        }
        used - first
    }
}
