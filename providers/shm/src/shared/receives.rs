//! A receive queue, as requesters read it.
//!
//! Each receive gets an *ordinal* when it is posted, and is consumed in that order. Its SGEs and the
//! details of its completion are under its *tag*, which is its own until the owner has taken that
//! completion: those of an SRQ come through several CQs, in any order.
//!
//! The next ordinal of a connected QP's own queue is in its [`Sequence`](super::Sequence). A queue with
//! many requesters, that of a UD QP or an SRQ, keeps it in the note of a [`Lock`](super::Lock).

use std::sync::atomic::{AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;

use super::{Access, Cq, QpRecord, Segment};
use crate::{
    limits::{MAX_QP, MAX_SGE, MAX_WR, QP_INDEX_BITS},
    os::{self, Evicted},
};

/// Ordinals count modulo this.
pub const ORDINALS: u32 = 1 << (32 - QP_INDEX_BITS);
const POSTED: u64 = 1 << 63;
const DETAILS: u32 = 3;

/// Where a receive queue is, and its sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub place: u32,
    /// It has room for 2 to this power receives.
    pub bits: u8,
    pub max_sge: u8,
}

impl Shape {
    pub fn new(depth: u32, max_sge: u32) -> Self {
        Self { place: 0, bits: depth.next_power_of_two().ilog2() as u8, max_sge: max_sge as u8 }
    }

    #[inline(always)]
    pub fn depth(self) -> u32 {
        1 << (self.bits % 16)
    }

    /// How many words it takes.
    #[inline(always)]
    pub fn words(self) -> u32 {
        self.depth() * (1 + DETAILS + 2 * u32::from(self.max_sge))
    }

    pub fn pack(self) -> u64 {
        u64::from(self.max_sge) << 40 | u64::from(self.bits) << 32 | u64::from(self.place)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        let max_sge = ((word >> 40) as u8).min(MAX_SGE as u8);
        Self { place: word as u32, bits: (word >> 32) as u8, max_sge }
    }
}

/// A receive that has been posted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receive {
    pub tag: u16,
    pub sges: u8,
}

/// What a completion says beyond its [`Entry`](super::Entry).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Details {
    pub status: ibv_wc_status,
    pub length: u32,
    /// `IBV_WC_WITH_IMM` or `IBV_WC_WITH_INV` says what `immediate` is.
    pub flags: ibv_wc_flags,
    pub immediate: u32,
    /// Whether it was an RDMA write, which leaves the receive's buffers alone.
    pub is_write: bool,
    pub sl: u8,
    /// The number of the requester's QP.
    pub from: u32,
    /// On XRC that of the responder's, which the SRQ does not know. Otherwise the requester's LID.
    pub to: u32,
    pub time: u64,
}

#[derive(Clone, Copy)]
pub struct Receives<'a> {
    /// A ring, by ordinal. The other two are by tag.
    cells: &'a [AtomicU64],
    sges: &'a [[AtomicU64; 2]],
    details: &'a [[AtomicU64; DETAILS as usize]],
    max_sge: usize,
}

impl<'a> Receives<'a> {
    /// `words` has as many as the shape takes.
    #[inline(always)]
    pub fn new(words: &'a [AtomicU64], shape: Shape) -> Self {
        let (depth, max_sge) = (shape.depth() as usize, usize::from(shape.max_sge));
        let (cells, rest) = words.split_at(depth);
        let (sges, details) = rest.split_at(2 * depth * max_sge);
        Self { cells, sges: sges.as_chunks().0, details: details.as_chunks().0, max_sge }
    }

    #[inline(always)]
    pub fn of(segment: &'a Segment, shape: Shape) -> Option<Self> {
        Some(Self::new(segment.slice(shape.place, shape.words())?, shape))
    }

    #[inline(always)]
    fn index(&self, number: u32) -> usize {
        number as usize & (self.cells.len() - 1)
    }

    #[inline(always)]
    fn sge_words(&self, tag: u16) -> &'a [[AtomicU64; 2]] {
        &self.sges[self.index(tag.into()) * self.max_sge..][..self.max_sge]
    }

    #[inline(always)]
    fn detail_words(&self, tag: u16) -> &'a [AtomicU64; DETAILS as usize] {
        &self.details[self.index(tag.into())]
    }

    /// For the owner: writes at most `max_sge` SGEs, which nobody reads until they are posted.
    #[inline(always)]
    pub fn write(&self, tag: u16, sges: &[ibv_sge]) {
        let store = |([address, rest], sge): (&[AtomicU64; 2], &ibv_sge)| {
            address.store(sge.addr, Relaxed);
            rest.store(u64::from(sge.lkey) << 32 | u64::from(sge.length), Relaxed);
        };
        match sges {
            [only] => store((&self.sges[usize::from(tag) * self.max_sge], only)),
            _ => self.sge_words(tag).iter().zip(sges).for_each(store),
        }
    }

    /// For the owner: makes a receive the one with this ordinal.
    #[inline(always)]
    pub fn post(&self, ordinal: u32, Receive { tag, sges }: Receive) {
        let rest = u64::from(sges) << 16 | u64::from(tag);
        self.cells[self.index(ordinal)].store(Self::mark(ordinal) | rest, Release);
    }

    #[inline(always)]
    fn mark(ordinal: u32) -> u64 {
        POSTED | u64::from(ordinal % ORDINALS) << 32
    }

    /// For the owner: withdraws all receives, when nobody can be reading them.
    pub fn clear(&self) {
        self.cells.iter().for_each(|cell| cell.store(0, Relaxed));
    }

    /// For the owner: fills a deeper queue with what this one has, from the ordinal `next` on.
    pub fn copy_to(&self, new: &Receives<'_>, next: u32) {
        let copy = |from: &[AtomicU64], to: &[AtomicU64]| {
            from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
        };
        new.clear();
        for (tag, ordinal) in (0..self.cells.len()).zip(next..) {
            let tag = tag as u16;
            copy(self.sge_words(tag).as_flattened(), new.sge_words(tag).as_flattened());
            copy(self.detail_words(tag), new.detail_words(tag));
            self.get(ordinal).inspect(|&receive| new.post(ordinal, receive));
        }
    }

    /// The receive with this ordinal, if it has been posted.
    #[inline(always)]
    pub fn get(&self, ordinal: u32) -> Option<Receive> {
        let cell = self.cells[self.index(ordinal)].load(Acquire);
        let receive = Receive { tag: cell as u16 % MAX_WR as u16, sges: (cell >> 16) as u8 };
        (cell >> 32 == Self::mark(ordinal) >> 32).then_some(receive)
    }

    #[inline(always)]
    pub fn sges(&self, receive: Receive) -> impl Iterator<Item = ibv_sge> + use<'a> {
        self.sge_words(receive.tag).iter().take(receive.sges.into()).map(load_sge)
    }

    #[inline(always)]
    pub fn first_sge(&self, receive: Receive) -> Option<ibv_sge> {
        let first = self.sges.get(usize::from(receive.tag) * self.max_sge);
        first.filter(|_| receive.sges != 0).map(load_sge)
    }

    /// Where a receive is, in a queue whose tags follow its ordinals.
    #[inline(always)]
    fn places(&self, ordinal: u32) -> [*const AtomicU64; 2] {
        let (cells, sges, index) = (self.cells.as_ptr(), self.sges.as_ptr(), self.index(ordinal));
        [cells.wrapping_add(index), sges.wrapping_add(index * self.max_sge).cast()]
    }

    /// Starts to fetch such a receive.
    #[inline(always)]
    pub fn prefetch(&self, ordinal: u32) {
        self.places(ordinal).into_iter().for_each(os::prefetch);
    }

    /// For the owner, when such a receive has completed: starts to take back the cache lines that the
    /// requester has now done with, so that the next post to them need not wait.
    #[inline(always)]
    pub fn take_back(&self, ordinal: u32) {
        // A line has the SGEs of at most four.
        if ordinal % 4 == 3 || self.max_sge > 1 {
            let [cell, sges] = self.places(ordinal);
            os::prefetch_to_write(sges);
            if ordinal % 8 == 7 {
                os::prefetch_to_write(cell);
            }
        }
    }

    #[inline]
    pub fn set_details(&self, access: &Access<'_>, tag: u16, to: &Details) -> Result<(), Evicted> {
        let small = to.status.0 | to.flags.0 << 5 | u32::from(to.is_write) << 9;
        let small = u64::from(small | u32::from(to.sl % 16) << 10);
        let words = [
            u64::from(to.length) << 32 | u64::from(to.immediate),
            u64::from(to.from) << 40 | u64::from(to.to) << 16 | small,
            to.time,
        ];
        let mut stores = self.detail_words(tag).iter().zip(words);
        stores.try_for_each(|(to, word)| access.guard.store(to, word))
    }

    #[inline]
    pub fn details(&self, tag: u16) -> Details {
        const FLAGS: ibv_wc_flags = IBV_WC_GRH.union(IBV_WC_WITH_IMM).union(IBV_WC_WITH_INV);

        let [first, second, time] = self.detail_words(tag).each_ref().map(|it| it.load(Relaxed));
        Details {
            status: ibv_wc_status(second as u32 % 32),
            length: (first >> 32) as u32,
            flags: ibv_wc_flags(second as u32 >> 5) & FLAGS,
            immediate: first as u32,
            is_write: second >> 9 & 1 != 0,
            sl: (second >> 10) as u8 % 16,
            from: (second >> 40) as u32,
            to: (second >> 16) as u32 % (1 << 24),
            time,
        }
    }
}

#[inline(always)]
fn load_sge([address, rest]: &[AtomicU64; 2]) -> ibv_sge {
    let (addr, rest) = (address.load(Relaxed), rest.load(Relaxed));
    ibv_sge { addr, length: rest as u32, lkey: (rest >> 32) as u32 }
}

/// Where a requester is in a queue. It is also the note of that one's lock, if it has many.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cursor {
    /// The ordinal of the next receive.
    pub next: u32,
    /// The index of the record whose CQ the requester completes it on.
    pub qp: u32,
}

impl Cursor {
    #[inline(always)]
    pub fn pack(self) -> u32 {
        self.next << QP_INDEX_BITS | (self.qp % MAX_QP as u32)
    }

    #[inline(always)]
    pub fn unpack(note: u32) -> Self {
        Self { next: note >> QP_INDEX_BITS, qp: note % MAX_QP as u32 }
    }

    #[inline(always)]
    pub fn advanced(self) -> Self {
        Self { next: self.next.wrapping_add(1), ..self }
    }

    /// Where `queue` stands after a requester that was here has stopped, died or given up.
    ///
    /// It consumed the receive just if it added the completion. That is then in the CQ's ring or,
    /// by the time that it no longer is, counted by the owner.
    pub fn recover(self, segment: &Segment, queue: &QpRecord) -> Self {
        let is_in_ring = || {
            let tag = Receives::of(segment, queue.settings.shape())?.get(self.next)?.tag;
            Some(Cq::of(segment, segment.qp(self.qp)?.0)?.holds(segment, self.qp, tag))
        };
        let is_counted = || precedes(self.next, queue.receiving.completed.load(Acquire));
        if is_in_ring() == Some(true) || is_counted() { self.advanced() } else { self }
    }
}

/// Whether one ordinal comes before another.
#[inline(always)]
fn precedes(first: u32, second: u32) -> bool {
    (1..ORDINALS / 2).contains(&(second.wrapping_sub(first) % ORDINALS))
}
