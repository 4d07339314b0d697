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
//! Raw requests have slots too, which hold only their ids. Nothing else would bound their completions:
//! devices round a depth up, and rxe takes a new request as soon as an old one has finished, polled or
//! not.

use std::{
    cell::UnsafeCell,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::WorkError;

use crate::Buffer;

/// Set in the wr_id of a raw request.
const RAW: u64 = 1 << 63;
/// Set too if that comes back only when it fails.
const QUIET: u64 = 1 << 62;
const MARKS: u64 = RAW | QUIET;
/// Below those bits, a wr_id counts the producer's laps, which tells a slot's requests apart. The rest is
/// the address, without the bits that alignment leaves zero.
const LAP: u64 = 1 << (64 - ALIGNMENT_BITS);
const ALIGNMENT_BITS: u32 = align_of::<Slot>().ilog2();

/// Something that is held only to keep it alive.
pub type KeepAlive = Arc<dyn Send + Sync>;

/// Something other than a buffer that a request needs until it has ended.
pub trait Dependency: Send + Sync {
    /// The request's completion has been polled, and is a success.
    fn succeeded(&self) {}
}

/// A request in flight.
pub struct Entry {
    pub id: u64,
    pub buffer: Option<Buffer>,
    /// What it is, which a completion that failed does not say.
    pub opcode: ibv_wc_opcode,
    /// The length of its data. For a receive, that of the header before the message.
    pub length: u32,
    /// The id of the scope that waits for it, or 0.
    pub scope_id: u32,
}

/// Of a raw request, only the entry's id and `earlier` are initialised.
struct Contents {
    entry: Entry,
    dependency: Option<Arc<dyn Dependency>>,
    /// How many of the slots just before this one may hold requests that its completion retires.
    earlier: u32,
}

#[repr(align(64))]
struct Slot {
    /// 0 while the slot is empty.
    wr_id: AtomicU64,
    contents: UnsafeCell<MaybeUninit<Contents>>,
}

impl Slot {
    #[inline(always)]
    fn contents(&self) -> *mut Contents {
        self.contents.get().cast()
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
        let is_whole = |wr_id| wr_id != 0 && wr_id & RAW == 0;
        for slot in self.slots.iter_mut().filter(|slot| is_whole(slot.wr_id.load(Relaxed))) {
            // SAFETY: a slot with a wr_id that is not raw is wholly filled.
            let mut contents = unsafe { slot.contents.get_mut().assume_init_read() };
            // No completion has said how much of it the device wrote.
            contents.entry.buffer.iter_mut().for_each(Buffer::mark_all_dirty);
        }
    }
}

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
        unsafe { slot(wr_id) }.wr_id.load(Acquire) == 0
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
        let earlier = unsafe {
            let slot = slot(self.next);
            let earlier = (*slot.contents()).earlier;
            match slot.wr_id.load(Relaxed) & RAW {
                0 => std::mem::forget(take(self.next, &IBV_WC_WR_FLUSH_ERR)),
                _ => slot.wr_id.store(0, Relaxed),
            }
            earlier
        };
        self.run = self.next - u64::from(earlier);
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
    pub fn insert_send(
        mut self,
        entry: Entry,
        dependency: Option<Arc<dyn Dependency>>,
        is_signalled: bool,
    ) -> u64 {
        let earlier = self.join_run(is_signalled);
        self.insert(Contents { entry, dependency, earlier })
    }

    /// The same, for a raw request. A quiet one does not come back unless it fails, and any other is
    /// signalled.
    #[inline(always)]
    pub fn insert_raw_send(mut self, id: u64, is_signalled: bool, is_quiet: bool) -> u64 {
        let earlier = self.join_run(is_signalled);
        self.insert_raw(id, earlier, if is_quiet { RAW | QUIET } else { RAW })
    }

    /// Inserts a receive, and returns its wr_id.
    #[inline(always)]
    pub fn insert_receive(self, entry: Entry) -> u64 {
        self.insert(Contents { entry, dependency: None, earlier: 0 })
    }

    /// The same, for a raw one.
    #[inline(always)]
    pub fn insert_raw_receive(self, id: u64) -> u64 {
        self.insert_raw(id, 0, RAW)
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
    fn insert(self, contents: Contents) -> u64 {
        // SAFETY: the slot is of the producer's table and was seen empty, and only the producer fills it.
        unsafe { slot(self.wr_id).contents().write(contents) };
        self.publish(0)
    }

    #[inline(always)]
    fn insert_raw(self, id: u64, earlier: u32, marks: u64) -> u64 {
        // SAFETY: the slot was seen empty, and only the producer fills it. These fields have nothing to
        // drop, so assigning reads nothing.
        unsafe {
            let contents = slot(self.wr_id).contents();
            ((*contents).entry.id, (*contents).earlier) = (id, earlier);
        }
        self.publish(marks)
    }

    #[inline(always)]
    fn publish(self, marks: u64) -> u64 {
        let Self { producer, wr_id } = self;
        // SAFETY: the slot is of the producer's table.
        unsafe { slot(wr_id) }.wr_id.store(wr_id | marks, Release);
        producer.advance(wr_id);
        wr_id | marks
    }
}

/// What a completion's wr_id stands for.
pub enum Retired {
    /// The request itself.
    Own(Entry),
    /// The request itself, which is a raw one with this id.
    Raw(u64),
    /// An unsignalled request before it, which has succeeded. The wr_id is to be presented again.
    Earlier(Entry),
    /// Nothing: the request is quiet and has succeeded, or the device has reported it twice.
    Void,
}

/// # Safety
///
/// The wr_id's table is alive.
#[inline(always)]
unsafe fn slot<'a>(wr_id: u64) -> &'a Slot {
    // SAFETY: the shift drops the lap and the marks, and leaves the address of a slot in a live table,
    // whose provenance `Producer::new` has exposed.
    unsafe { &*ptr::with_exposed_provenance((wr_id << ALIGNMENT_BITS) as usize) }
}

/// Whether the wr_id's request is still in its slot.
///
/// # Safety
///
/// The wr_id's table is alive.
#[inline(always)]
unsafe fn is_in_flight(wr_id: u64) -> bool {
    // SAFETY: this function requires a live table, which is all that `slot` does.
    unsafe { slot(wr_id) }.wr_id.load(Acquire) == wr_id
}

/// Empties the slot of a request that has ended with `status`.
///
/// # Safety
///
/// The wr_id [is in flight](is_in_flight), is not raw, and is the caller's alone.
#[inline(always)]
unsafe fn take(wr_id: u64, status: &ibv_wc_status) -> Entry {
    #[cold]
    #[inline(never)]
    fn let_go(dependency: &mut Option<Arc<dyn Dependency>>, status: &ibv_wc_status) {
        if let (Some(dependency), IBV_WC_SUCCESS) = (dependency.take(), *status) {
            dependency.succeeded();
        }
    }

    // SAFETY: a slot in flight that is not raw is wholly filled, and no other thread has its wr_id. If
    // this lets go of the last hold on the queue, the CQ retains the table. Once the store is made,
    // nothing here refers to the slot.
    unsafe {
        let slot = slot(wr_id);
        let Contents { entry, dependency, .. } = &mut *slot.contents();
        if dependency.is_some() {
            let_go(dependency, status);
        }
        let taken = ptr::read(entry);
        slot.wr_id.store(0, Release);
        taken
    }
}

/// Takes one request that this completion retires, the oldest first.
///
/// # Safety
///
/// The completion has been polled from a CQ by the caller, and its wr_id's table is alive.
#[inline(always)]
pub unsafe fn retire(wc: &ibv_wc) -> Retired {
    let wr_id = wc.wr_id;
    // SAFETY: a slot that shows this wr_id is filled, and is the caller's alone. So are the earlier
    // requests of its run, which are in the same table and complete on the same CQ.
    unsafe {
        if !is_in_flight(wr_id) {
            std::hint::cold_path();
            return Retired::Void;
        }
        let earlier = &mut (*slot(wr_id).contents()).earlier;
        if *earlier != 0 {
            let end = wr_id & !MARKS;
            if !is_in_flight(end - u64::from(*earlier)) {
                *earlier = skip_earlier(end, *earlier);
            }
            if *earlier != 0 {
                let oldest = end - u64::from(*earlier);
                *earlier -= 1;
                return Retired::Earlier(take(oldest, &IBV_WC_SUCCESS));
            }
        }
        if wr_id & RAW == 0 {
            return Retired::Own(take(wr_id, &wc.status));
        }
        let id = (*slot(wr_id).contents()).entry.id;
        slot(wr_id).wr_id.store(0, Release);
        if wr_id & QUIET != 0 && wc.status == IBV_WC_SUCCESS {
            return Retired::Void;
        }
        Retired::Raw(id)
    }
}

/// Passes over the start of a run of `length` requests before `end`, up to the first that is to come
/// back, and returns how many are left. It empties the slots of quiet ones. One that failed has had a
/// completion of its own, which retired it and those before it.
///
/// # Safety
///
/// The run is of a live table, and what is left of it is the caller's alone.
#[cold]
unsafe fn skip_earlier(end: u64, length: u32) -> u32 {
    // SAFETY: the run's slots are in that table.
    let word = |wr_id| &unsafe { slot(wr_id) }.wr_id;
    if word(end - 1).load(Acquire) & !MARKS != end - 1 {
        return 0;
    }
    for wr_id in end - u64::from(length)..end {
        match word(wr_id).load(Acquire) {
            found if found == wr_id | RAW | QUIET => word(wr_id).store(0, Release),
            found if found == wr_id => return (end - wr_id) as u32,
            _ => {}
        }
    }
    0
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Clone, Copy)]
    struct Sent {
        wr_id: u64,
        id: u64,
        is_signalled: bool,
        is_raw: bool,
        is_quiet: bool,
    }

    /// A device that reports signalled requests, and unsignalled ones that fail, some of them twice.
    #[test]
    fn each_request_is_retired_once_and_in_order() {
        let mut random = fastrand::Rng::with_seed(11);
        for depth in [1, 2, 3, 8, 33] {
            let (mut producer, mut posted) = (Producer::new(depth), 0);
            let mut flight = VecDeque::<Sent>::new();
            for _ in 0..20_000 {
                if random.u8(..5) < 3 {
                    let Ok(free_slot) = producer.next_in_turn() else {
                        assert_eq!(flight.len(), depth as usize);
                        assert!(flight.iter().any(|it| it.is_signalled), "stuck");
                        continue;
                    };
                    let is_signalled = random.u8(..4) == 0 || !free_slot.may_be_unsignalled();
                    let (opcode, id, is_raw) = (ibv_wc_opcode(0), posted, random.bool());
                    let is_quiet = is_raw && (!is_signalled || random.bool());
                    let entry = Entry { id, buffer: None, opcode, length: 0, scope_id: 0 };
                    let wr_id = match is_raw {
                        true => free_slot.insert_raw_send(id, is_signalled, is_quiet),
                        false => free_slot.insert_send(entry, None, is_signalled),
                    };
                    if random.u8(..8) == 0 {
                        // SAFETY: the wr_id goes nowhere.
                        unsafe { producer.roll_back() };
                    } else {
                        flight.push_back(Sent { wr_id, id, is_signalled, is_raw, is_quiet });
                        posted += 1;
                    }
                } else if let Some(at) =
                    flight.iter().position(|it| it.is_signalled || random.u8(..6) == 0)
                {
                    let Sent { wr_id, id, is_signalled, is_raw, is_quiet } = flight[at];
                    let fails = !is_signalled || random.u8(..6) == 0;
                    let status = if fails { IBV_WC_WR_FLUSH_ERR } else { IBV_WC_SUCCESS };
                    // SAFETY: the table is alive, and the wr_id is a completion's.
                    let present =
                        || unsafe { retire(&ibv_wc { wr_id, status, ..Default::default() }) };
                    for earlier in flight.drain(..=at).take(at).filter(|it| !it.is_quiet) {
                        assert!(matches!(present(), Retired::Earlier(it) if it.id == earlier.id));
                    }
                    match present() {
                        Retired::Own(it) => assert!(it.id == id && !is_raw),
                        Retired::Raw(it) => assert!(it == id && is_raw && (fails || !is_quiet)),
                        Retired::Void => assert!(is_quiet && !fails),
                        Retired::Earlier(it) => panic!("{} came back twice", it.id),
                    }
                    assert!(matches!(present(), Retired::Void));
                }
            }
            assert!(posted > 1000);
        }
    }
}
