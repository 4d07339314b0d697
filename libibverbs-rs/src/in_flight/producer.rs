//! Filling slots.

use std::{
    mem::MaybeUninit,
    sync::{Arc, atomic::Ordering::Release},
};

use ibvrs_core::WorkError;

use super::*;

/// The one that fills a table's slots. Within a lap, their wr_ids are consecutive numbers.
pub struct Producer {
    table: Arc<InFlightTable>,
    /// The wr_id of the next slot.
    next: u64,
    /// That of the last slot, in this lap.
    last: u64,
    /// That of the first of the unsignalled requests that come just before `next`, or else `next`.
    run: u64,
    /// The most requests that such a run may have.
    longest_run: u64,
}

/// An empty slot, which is the producer's next.
pub struct FreeSlot<'a> {
    producer: &'a mut Producer,
    wr_id: u64,
}

impl Producer {
    /// A producer and its table, for at least one request.
    pub fn new(depth: u32) -> Self {
        let slot = |_| Slot { wr_id: 0.into(), contents: MaybeUninit::uninit().into() };
        let slots = (0..depth.max(1)).map(slot).collect();
        let table = Arc::new(InFlightTable { slots });
        let next = table.slots.as_ptr().expose_provenance() as u64 >> ALIGNMENT_BITS;
        let last = next + (table.slots.len() - 1) as u64;
        Self { table, next, last, run: next, longest_run: (depth / 2).into() }
    }

    pub fn table(&self) -> &Arc<InFlightTable> {
        &self.table
    }

    pub fn depth(&self) -> u32 {
        self.table.depth()
    }

    /// For a device that refuses unsignalled requests.
    pub fn signal_all(&mut self) {
        self.longest_run = 0;
    }

    #[inline(always)]
    fn is_free(&self, wr_id: u64) -> bool {
        // SAFETY: the wr_id is one of our table's.
        unsafe { Slot::of(wr_id) }.has(0)
    }

    /// Whether a send queue has a [next slot](Self::next_in_turn).
    #[cfg(feature = "tokio")]
    pub fn has_room(&self) -> bool {
        self.is_free(self.next)
    }

    /// The next slot of a send queue, whose slots are used strictly in turn.
    #[inline(always)]
    pub fn next_in_turn(&mut self) -> Result<FreeSlot<'_>, WorkError> {
        let wr_id = self.next;
        if !self.is_free(wr_id) {
            std::hint::cold_path();
            return Err(WorkError::QueueFull(self.depth()));
        }
        Ok(FreeSlot { producer: self, wr_id })
    }

    /// Makes any free slot the [next in turn](Self::next_in_turn), for a send queue that signals every request
    /// and finishes them in any order.
    #[inline(always)]
    pub fn skip_busy(&mut self) {
        if !self.is_free(self.next) {
            self.seek(|| false);
            self.run = self.next;
        }
    }

    /// Any slot. The receives of an SRQ or a UD QP may complete in any order. If there is none,
    /// `reclaim` is called, and says whether it may have emptied some.
    #[inline(always)]
    pub fn next_free(&mut self, reclaim: impl FnOnce() -> bool) -> Result<FreeSlot<'_>, WorkError> {
        let mut wr_id = self.next;
        if !self.is_free(wr_id) {
            wr_id = self.seek(reclaim).ok_or_else(|| WorkError::QueueFull(self.depth()))?;
        }
        Ok(FreeSlot { producer: self, wr_id })
    }

    #[cold]
    fn seek(&mut self, reclaim: impl FnOnce() -> bool) -> Option<u64> {
        let mut lap = || {
            (0..self.depth()).find_map(|_| {
                self.advance(self.next);
                self.is_free(self.next).then_some(self.next)
            })
        };
        lap().or_else(|| reclaim().then(lap)?)
    }

    /// Moves on from `wr_id`, which is `next`.
    #[inline(always)]
    fn advance(&mut self, wr_id: u64) {
        if wr_id == self.last { self.begin_lap() } else { self.next = wr_id + 1 }
    }

    #[cold]
    #[inline(never)]
    fn begin_lap(&mut self) {
        self.last = (self.last + LAP) & !MARKS;
        self.next = self.first();
        self.run = self.next;
    }

    /// The wr_id of the first slot, in this lap.
    fn first(&self) -> u64 {
        self.last - u64::from(self.depth() - 1)
    }

    /// Takes back the last entry, and forgets its buffer.
    ///
    /// # Safety
    ///
    /// The device never had its wr_id, and it has not been taken back before.
    #[cold]
    pub unsafe fn roll_back(&mut self) {
        if self.next == self.first() {
            self.last = self.last.wrapping_sub(LAP) & !MARKS;
            self.next = self.last;
        } else {
            self.next -= 1;
        }
        // SAFETY: the slot is filled, and nobody else can have its wr_id.
        unsafe {
            let slot = Slot::of(self.next);
            self.run = self.next - u64::from((*slot.contents()).notes & EARLIER);
            // The request itself still has a share of what it holds, so this frees nothing.
            slot.let_go(false);
            std::mem::forget(slot.take());
        }
    }
}

impl FreeSlot<'_> {
    /// Whether the request may be unsignalled. Half a queue of those is the most, or it could fill
    /// with requests that nothing will ever retire. A run of them also ends with its lap, so that its
    /// wr_ids are consecutive.
    #[inline(always)]
    pub fn may_be_unsignalled(&self) -> bool {
        let Self { producer, wr_id } = self;
        wr_id - producer.run < producer.longest_run && *wr_id != producer.last
    }

    /// Inserts a send, and returns its wr_id. It is signalled unless it [need not
    /// be](Self::may_be_unsignalled).
    #[inline(always)]
    pub fn insert_send(mut self, entry: Entry, holds: Holds, is_signalled: bool) -> u64 {
        let earlier = self.join_run(is_signalled);
        self.insert(entry, holds, earlier, 0)
    }

    /// The same, for a raw request. A quiet one does not come back unless it fails, and any other is
    /// signalled.
    #[inline(always)]
    pub fn insert_raw_send(mut self, id: u64, is_signalled: bool, is_quiet: bool) -> u64 {
        let earlier = self.join_run(is_signalled);
        let (note, mark) = if is_quiet { (PECULIAR, QUIET) } else { (0, 0) };
        self.insert(raw(id), Holds::default(), earlier | note, RAW | mark)
    }

    /// Inserts a receive, and returns its wr_id.
    #[inline(always)]
    pub fn insert_receive(self, entry: Entry, holds: Holds) -> u64 {
        let notes = if entry.length == 0 { 0 } else { PECULIAR };
        self.insert(entry, holds, notes, 0)
    }

    /// The same, for a raw one.
    #[inline(always)]
    pub fn insert_raw_receive(self, id: u64) -> u64 {
        self.insert(raw(id), Holds::default(), 0, RAW)
    }

    /// Returns how many unsignalled requests come just before this one.
    #[inline(always)]
    fn join_run(&mut self, ends_it: bool) -> u32 {
        let earlier = (self.wr_id - self.producer.run) as u32;
        if ends_it {
            self.producer.run = self.wr_id + 1;
        }
        earlier
    }

    #[inline(always)]
    fn insert(self, entry: Entry, holds: Holds, notes: u32, marks: u64) -> u64 {
        let (Self { producer, wr_id }, Entry { id, buffer, opcode, length, waiter }) =
            (self, entry);
        let (notes, holds) = match holds {
            Holds { memory: None, dependency: None } => (notes, MaybeUninit::uninit()),
            holds => (notes | HOLDS, MaybeUninit::new(holds)),
        };
        // SAFETY: the slot is of the producer's table and was seen empty, and only the producer fills it.
        unsafe {
            let slot = Slot::of(wr_id);
            slot.contents().write(Contents { id, buffer, length, waiter, opcode, notes, holds });
            slot.wr_id.store(wr_id | marks, Release);
        }
        producer.advance(wr_id);
        wr_id | marks
    }
}

/// The device says the rest of a raw request.
#[inline(always)]
fn raw(id: u64) -> Entry {
    Entry { id, buffer: None, opcode: UNKNOWN, length: 0, waiter: 0 }
}
