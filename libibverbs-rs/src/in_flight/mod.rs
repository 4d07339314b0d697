//! The in-flight table: what a work queue holds for the requests that the device has not finished.
//!
//! Each such request has a *slot*, and the `wr_id` that the device is given names that slot. The one
//! [`Producer`] of a queue fills slots, and whoever polls a `wr_id` from a CQ empties its slot. The
//! slot's first word, which holds the `wr_id` while it is full, passes the slot between them, so
//! neither takes a lock or a reference count.
//!
//! A `wr_id` holds its slot's address, so a table must outlive its queue's completions. A queue that is
//! destroyed leaves its table to its CQs, which keep it until they have been polled empty.
//!
//! Raw requests have slots too, which own nothing. Nothing else would bound their completions:
//! devices round a depth up, and rxe takes a new request as soon as an old one has finished, polled or
//! not.

mod producer;
mod retire;
#[cfg(test)]
mod tests;

use std::{
    cell::UnsafeCell,
    mem::{ManuallyDrop, MaybeUninit},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;

pub use self::{
    producer::{FreeSlot, Producer},
    retire::{Retired, reclaim, retire, retire_plain},
};
use crate::{Buffer, memory::registration::Registration};

/// Set in the wr_id of a raw request.
const RAW: u64 = 1 << 63;
/// Set too if that comes back only when it fails.
const QUIET: u64 = 1 << 62;
const MARKS: u64 = RAW | QUIET;
/// Below those bits, a wr_id counts the producer's laps, which tells a slot's requests apart. The rest is
/// the address, without the bits that alignment leaves zero.
const LAP: u64 = 1 << (64 - ALIGNMENT_BITS);
const ALIGNMENT_BITS: u32 = align_of::<Slot>().ilog2();

/// In a slot's notes: it has [`Holds`].
const HOLDS: u32 = 1 << 31;
/// The request is quiet, or is a receive with a header.
const PECULIAR: u32 = 1 << 30;
/// How many of the slots just before this one may hold requests that its completion retires.
const EARLIER: u32 = PECULIAR - 1;

/// The opcode in the entry of a raw request.
pub const UNKNOWN: ibv_wc_opcode = ibv_wc_opcode(u32::MAX);

/// Something that is held only to keep it alive.
pub type KeepAlive = Arc<dyn Send + Sync>;

/// Something that a request needs until it has ended.
pub trait Dependency: Send + Sync {
    /// The request's completion has been polled, and is a success.
    fn succeeded(&self) {}
}

/// What a request keeps alive, and does not give back.
#[derive(Default)]
#[expect(missing_debug_implementations, reason = "only a sealed trait names it")]
pub struct Holds {
    pub(crate) memory: Option<Arc<Registration>>,
    pub(crate) dependency: Option<Arc<dyn Dependency>>,
}

impl Holds {
    /// It allocates if there is a dependency already.
    #[inline(always)]
    pub(crate) fn add(&mut self, dependency: Arc<dyn Dependency>) {
        self.dependency = Some(match self.dependency.take() {
            Some(first) => Arc::new([first, dependency]),
            None => dependency,
        });
    }
}

impl Dependency for [Arc<dyn Dependency>; 2] {
    fn succeeded(&self) {
        self.iter().for_each(|it| it.succeeded());
    }
}

impl Dependency for Vec<Arc<Registration>> {}

/// A request in flight.
pub struct Entry {
    pub id: u64,
    pub buffer: Option<Buffer>,
    /// What it is, which a completion that failed does not say.
    pub opcode: ibv_wc_opcode,
    /// The length of its data. For a receive, that of the header before the message.
    pub length: u32,
    /// The mark of the scope or the future that waits for it, or 0.
    pub waiter: u32,
}

/// The fields of an [`Entry`], which leave no room for more if they are a struct of their own.
#[repr(C)]
struct Contents {
    id: u64,
    buffer: Option<Buffer>,
    length: u32,
    waiter: u32,
    opcode: ibv_wc_opcode,
    /// 0 for a *plain* request, whose completion has only to take these fields.
    notes: u32,
    holds: MaybeUninit<Holds>,
}

#[repr(align(64))]
struct Slot {
    /// 0 while the slot is empty.
    wr_id: AtomicU64,
    contents: UnsafeCell<MaybeUninit<Contents>>,
}

const _: () = assert!(size_of::<Slot>() == 64);

impl Slot {
    /// # Safety
    ///
    /// The wr_id's table is alive.
    #[inline(always)]
    unsafe fn of<'a>(wr_id: u64) -> &'a Self {
        // SAFETY: the shift drops the lap and the marks, and leaves the address of a slot in a live table,
        // whose provenance `Producer::new` has exposed.
        unsafe { &*ptr::with_exposed_provenance((wr_id << ALIGNMENT_BITS) as usize) }
    }

    #[inline(always)]
    fn contents(&self) -> *mut Contents {
        self.contents.get().cast()
    }

    /// Whether the wr_id's request is still here.
    #[inline(always)]
    fn has(&self, wr_id: u64) -> bool {
        self.wr_id.load(Acquire) == wr_id
    }

    /// Lets go of what the request holds. That may run the program's code, and after a panic there the
    /// slot is still full.
    ///
    /// # Safety
    ///
    /// The slot is full, and is the caller's alone.
    #[inline(always)]
    unsafe fn let_go(&self, has_succeeded: bool) {
        #[inline(never)]
        fn end(holds: Holds, has_succeeded: bool) {
            holds.dependency.iter().filter(|_| has_succeeded).for_each(|it| it.succeeded());
        }

        // SAFETY: the note says that the holds are there, and is cleared as they are moved out. If they are
        // the last on the queue, the CQ retains the table.
        unsafe {
            let contents = self.contents();
            if (*contents).notes & HOLDS != 0 {
                (*contents).notes &= !HOLDS;
                end((*contents).holds.assume_init_read(), has_succeeded);
            }
        }
    }

    /// Empties it.
    ///
    /// # Safety
    ///
    /// The slot is full, holds nothing, and is the caller's alone.
    #[inline(always)]
    unsafe fn take(&self) -> Entry {
        // SAFETY: by this function's contract.
        let entry = unsafe { self.peek() };
        self.release(entry)
    }

    /// A bitwise copy of its entry.
    ///
    /// # Safety
    ///
    /// As for [`take`](Self::take). The copy is forgotten, or else [released](Self::release).
    #[inline(always)]
    unsafe fn peek(&self) -> ManuallyDrop<Entry> {
        // SAFETY: no other thread has the slot.
        unsafe {
            let Contents { id, ref buffer, length, waiter, opcode, .. } = *self.contents();
            ManuallyDrop::new(Entry { id, buffer: ptr::read(buffer), opcode, length, waiter })
        }
    }

    /// Empties it, which makes the copy of its entry the only one.
    #[inline(always)]
    fn release(&self, entry: ManuallyDrop<Entry>) -> Entry {
        self.wr_id.store(0, Release);
        ManuallyDrop::into_inner(entry)
    }
}

/// The slots of one queue. Dropping it drops what they hold, so the device must be done with them.
pub struct InFlightTable {
    slots: Box<[Slot]>,
}

// SAFETY: entries are `Send`, and each slot's wr_id says which one thread may touch it.
unsafe impl Sync for InFlightTable {}

impl InFlightTable {
    pub fn depth(&self) -> u32 {
        self.slots.len() as u32
    }
}

impl Drop for InFlightTable {
    fn drop(&mut self) {
        for slot in self.slots.iter().filter(|slot| !slot.has(0)) {
            // SAFETY: a slot with a wr_id is full, and nothing else has the table.
            let mut entry = unsafe {
                slot.let_go(false);
                slot.take()
            };
            // No completion has said how much of it the device wrote.
            entry.buffer.iter_mut().for_each(Buffer::mark_all_dirty);
        }
    }
}
