//! The shared half of a CQ: a ring to which requesters add the completions of receives.
//!
//! An entry is one word, and adding it is one compare-and-swap. So there is no half-written entry for
//! a stopped requester to leave, and the order of the ring is the order of events.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use super::{Access, Header, QpRecord, Segment};
use crate::{
    limits::MAX_QP,
    os::{self, LINE},
};

crate::shared_struct! {
    #[repr(align(64))]
    pub struct CqRecord {
        /// A [`RingPlace`].
        pub ring: AtomicU64,
        /// The ring before a resize, until its entries have been taken, or 0.
        pub previous_ring: AtomicU64,
        /// An [`Urgency`]: what is enough to raise an event. Zero is "not armed".
        pub armed: AtomicU32,
        /// Whether completions carry the time.
        pub stamps: AtomicU32,
        /// Whether the owner drops old completions to make room, and the CQ never overruns.
        pub drops: AtomicU32,
    }
}

/// How much a completion wants the attention of a CQ that is armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Ordinary = 1,
    /// Solicited, or an error.
    Solicited = 2,
}

impl Urgency {
    #[inline(always)]
    pub fn of(solicited: bool) -> Self {
        if solicited { Self::Solicited } else { Self::Ordinary }
    }

    #[inline(always)]
    pub fn fires(self, armed: u32) -> bool {
        armed != 0 && self as u32 >= armed
    }
}

/// The completion of a receive. From the lowest bit: the QP, the tag, the urgency and the length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry(u64);

/// A cell has a count of laps above its entry.
const LAP_SHIFT: u32 = 44;
const LAPS: u64 = 1 << (64 - LAP_SHIFT);

impl Entry {
    /// The longest send that needs no details.
    pub const LONGEST: u32 = (1 << 14) - 2;

    #[inline(always)]
    pub fn new(qp: u32, tag: u16, urgency: Urgency, length: Option<u32>) -> Self {
        const { assert!(MAX_QP == 1 << 14) };
        let length = length.map_or(0, |length| u64::from(length) + 1);
        let solicited = u64::from(urgency == Urgency::Solicited);
        Self(length << 30 | solicited << 29 | u64::from(tag) << 14 | (u64::from(qp) % (1 << 14)))
    }

    #[inline(always)]
    fn in_cell(cell: u64) -> Self {
        Self(cell % (1 << LAP_SHIFT))
    }

    /// The index of the QP, or of the SRQ if it is one of XRC.
    #[inline(always)]
    pub fn qp(self) -> u32 {
        self.0 as u32 % (1 << 14)
    }

    /// Which receive of that one's queue.
    #[inline(always)]
    pub fn tag(self) -> u16 {
        (self.0 >> 14) as u16 % (1 << 15)
    }

    #[inline(always)]
    pub fn urgency(self) -> Urgency {
        Urgency::of(self.0 >> 29 & 1 != 0)
    }

    /// The length of a plain send, of which there is no more to say. Otherwise the queue has the
    /// [`Details`](super::Details).
    #[inline(always)]
    pub fn length(self) -> Option<u32> {
        ((self.0 >> 30) as u32).checked_sub(1)
    }
}

/// Where a ring is, and that it has 2 to the power `bits` cells.
#[derive(Clone, Copy)]
pub struct RingPlace {
    pub place: u32,
    pub bits: u32,
}

impl RingPlace {
    pub fn pack(self) -> u64 {
        u64::from(self.bits) << 32 | u64::from(self.place)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self { place: word as u32, bits: (word >> 32) as u32 % 32 }
    }
}

// The words before the cells. They have three writers and rhythms, and so a cache line each.
/// Positions before this one are free. It is at most [`LIMIT`], and seldom changes.
const SAFE_UNTIL: usize = 0;
/// The first position that would overrun the CQ, which also holds completions of the owner's.
const LIMIT: usize = LINE / 8;
/// The first position that the owner has not taken.
const HEAD: usize = LIMIT + 1;
/// A position at or before the first empty one.
const TAIL: usize = 2 * LINE / 8;
const CELLS: usize = 3 * LINE / 8;

/// Positions count from 0, and all zeros is an empty ring with no room.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    marks: &'a [AtomicU64; CELLS],
    cells: &'a [AtomicU64],
    bits: u32,
}

/// Why a completion was not added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NotAdded {
    Evicted,
    Full,
}

impl<'a> Ring<'a> {
    /// How many words a ring takes.
    #[inline(always)]
    pub fn words(bits: u32) -> u32 {
        CELLS as u32 + (1 << bits)
    }

    #[inline(always)]
    pub fn new(words: &'a [AtomicU64], bits: u32) -> Option<Self> {
        let (marks, cells) = words.split_first_chunk()?;
        Some(Self { marks, cells: cells.get(..1 << bits)?, bits })
    }

    #[inline(always)]
    fn at(segment: &'a Segment, word: u64) -> Option<Self> {
        let RingPlace { place, bits } = RingPlace::unpack(word);
        Self::new(segment.slice(place, Self::words(bits))?, bits)
    }

    #[inline(always)]
    fn cell(&self, position: u64) -> &'a AtomicU64 {
        &self.cells[position as usize & (self.cells.len() - 1)]
    }

    /// The cell of a position, what it holds, and how many times it has been filled for this position
    /// or a later one.
    #[inline(always)]
    fn look(&self, position: u64) -> (&'a AtomicU64, u64, u64) {
        let cell = self.cell(position);
        let found = cell.load(Acquire);
        (cell, found, (found >> LAP_SHIFT).wrapping_sub(position >> self.bits) % LAPS)
    }

    /// The entry at a position, if there is one yet.
    #[inline(always)]
    pub fn entry(&self, position: u64) -> Option<Entry> {
        let (_, found, fills) = self.look(position);
        (fills == 1).then(|| Entry::in_cell(found))
    }

    /// Adds an entry. That is a sequentially consistent fence.
    #[inline(always)]
    pub fn push(&self, access: &Access<'_>, entry: Entry) -> Result<(), NotAdded> {
        let (mut position, mut tried_head) = (self.marks[TAIL].load(Relaxed), None);
        loop {
            match self.look(position) {
                (cell, found, 0) => {
                    let is_before = |mark: usize| position < self.marks[mark].load(Acquire);
                    if !is_before(SAFE_UNTIL) && !is_before(LIMIT) {
                        return Err(NotAdded::Full);
                    }
                    let new = (found >> LAP_SHIFT).wrapping_add(1) << LAP_SHIFT | entry.0;
                    let before = access.guard.compare_and_swap(cell, found, new);
                    position = position.wrapping_add(1);
                    if before.map_err(|_| NotAdded::Evicted)? == found {
                        os::fence_after_exchange();
                        let _ = access.guard.store(&self.marks[TAIL], position);
                        if position.is_multiple_of(LINE as u64 / 8) {
                            os::prefetch_to_write(
                                self.cell(position.wrapping_add(LINE as u64 / 8)),
                            );
                        }
                        return Ok(());
                    }
                }
                (_, _, 1) => position = position.wrapping_add(1),
                // The ring has gone round since we read the tail, or else it is damaged.
                _ => {
                    position = self.marks[HEAD].load(Acquire);
                    if tried_head.replace(position) == Some(position) {
                        return Err(NotAdded::Full);
                    }
                }
            }
        }
    }

    /// For the owner: says that it has taken the entries before `head`, and has `room` for so many
    /// more, which is less than the number of cells. `safe_until` is its own copy of that mark.
    #[inline(always)]
    pub fn publish(&self, head: u64, room: u64, safe_until: &mut u64) {
        self.marks[HEAD].store(head, Release);
        self.marks[LIMIT].store(head + room, Release);
        // Requesters read this mark for each message, so it moves only when it must, or is far behind.
        let quarter = self.cells.len() as u64 / 4;
        if (head + room).wrapping_sub(*safe_until) > 2 * quarter {
            *safe_until = (head + room).saturating_sub(quarter);
            self.marks[SAFE_UNTIL].store(*safe_until, Release);
        }
    }

    fn holds(&self, qp: u32, tag: u16) -> bool {
        // A cell that has been filled again had an entry that is taken, and later ones may follow.
        let head = self.marks[HEAD].load(Acquire);
        let cells = (0..self.cells.len() as u64).map(|ahead| self.look(head.wrapping_add(ahead)));
        cells.take_while(|&(_, _, fills)| fills != 0).any(|(_, found, fills)| {
            let entry = Entry::in_cell(found);
            fills == 1 && (entry.qp(), entry.tag()) == (qp % MAX_QP as u32, tag)
        })
    }
}

/// A CQ as a requester uses it, within one lane or for as long as it [is current](Self::is_current).
#[derive(Clone, Copy)]
pub struct Cq<'a> {
    header: &'a Header,
    pub record: &'a CqRecord,
    /// The ring, and the word that led to it.
    ring: Ring<'a>,
    place: u64,
}

impl<'a> Cq<'a> {
    /// The one that a record's receives complete on.
    #[inline]
    pub fn of(segment: &'a Segment, qp: &QpRecord) -> Option<Self> {
        let record: &CqRecord = segment.at(qp.settings.cq.load(Relaxed))?;
        let place = record.ring.load(SeqCst);
        Some(Self { header: segment, record, ring: Ring::at(segment, place)?, place })
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.record.ring.load(SeqCst) == self.place
    }

    /// Adds a completion, and sees to the event that it is due.
    #[inline(always)]
    pub fn push(&self, access: &Access<'_>, entry: Entry) -> Result<(), NotAdded> {
        self.ring.push(access, entry)?;
        // The owner sets `armed`, fences, and looks at the ring. So it sees the entry, or we the flag.
        if entry.urgency().fires(self.record.armed.load(Relaxed)) {
            self.header.call_attention(entry.qp());
        }
        Ok(())
    }

    /// Whether the completion of a receive is in the ring. If not, it may have been taken already.
    pub fn holds(&self, segment: &Segment, qp: u32, tag: u16) -> bool {
        let previous = || Ring::at(segment, self.record.previous_ring.load(SeqCst));
        self.ring.holds(qp, tag) || previous().is_some_and(|ring| ring.holds(qp, tag))
    }
}
