//! What a work queue holds for the requests that the device has not finished.
//!
//! Each such request has a *slot*, and its `wr_id` is that slot's *ticket*. The one [`Clerk`] of a
//! queue fills slots, and whoever polls a ticket from a CQ empties its slot. The word that holds the
//! ticket passes the slot between them, so neither takes a lock or a reference count.
//!
//! A ticket is its slot's address, so a ledger must outlive its queue's completions. A queue that is
//! destroyed leaves its ledger to its CQs, which keep it until they have been polled empty.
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

/// Set in the ticket of a raw request.
const RAW: u64 = 1 << 63;
/// Set too if that comes back only when it fails.
const QUIET: u64 = 1 << 62;
const MARKS: u64 = RAW | QUIET;
/// Below those bits, a ticket counts the clerk's laps, which tells a slot's requests apart. The rest is
/// the address, without the bits that alignment leaves zero.
const LAP: u64 = 1 << (64 - ALIGNMENT_BITS);
const ALIGNMENT_BITS: u32 = align_of::<Slot>().ilog2();

/// Something that is held only to keep it alive.
pub type Keep = Arc<dyn Send + Sync>;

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
    /// The mark of the scope that waits for it, or 0.
    pub loan: u32,
}

/// Of a raw request, only the entry's id and `earlier` are initialised.
struct Filed {
    entry: Entry,
    dependency: Option<Arc<dyn Dependency>>,
    /// How many of the slots just before this one may hold requests that its completion retires.
    earlier: u32,
}

#[repr(align(64))]
struct Slot {
    /// 0 while the slot is empty.
    ticket: AtomicU64,
    filed: UnsafeCell<MaybeUninit<Filed>>,
}

impl Slot {
    #[inline(always)]
    fn filed(&self) -> *mut Filed {
        self.filed.get().cast()
    }
}

/// The slots of one queue. Dropping it drops what they hold, so the device must be done with them.
pub struct Ledger {
    slots: Box<[Slot]>,
}

// SAFETY: entries are `Send`, and each slot's ticket says which one thread may touch it.
unsafe impl Sync for Ledger {}

impl Ledger {
    pub fn depth(&self) -> u32 {
        self.slots.len() as u32
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let is_whole = |ticket| ticket != 0 && ticket & RAW == 0;
        for slot in self.slots.iter_mut().filter(|slot| is_whole(slot.ticket.load(Relaxed))) {
            // SAFETY: a slot with a ticket that is not raw is wholly filled.
            let mut filed = unsafe { slot.filed.get_mut().assume_init_read() };
            // No completion has said how much of it the device wrote.
            filed.entry.buffer.iter_mut().for_each(Buffer::mark_all_dirty);
        }
    }
}

/// The one that fills a ledger's slots. Within a lap, their tickets are consecutive numbers.
pub struct Clerk {
    ledger: Arc<Ledger>,
    /// The ticket of the next slot.
    next: u64,
    /// That of the last slot, in this lap.
    last: u64,
    /// That of the first of the unsignalled requests that come just before `next`, or else `next`.
    run: u64,
    /// The most requests that such a run may have.
    longest_run: u64,
}

/// An empty slot, which is the clerk's next.
pub struct Vacancy<'a> {
    clerk: &'a mut Clerk,
    ticket: u64,
}

impl Clerk {
    /// A clerk and its ledger, for at least one request.
    pub fn new(depth: u32) -> Self {
        let slot = |_| Slot { ticket: 0.into(), filed: MaybeUninit::uninit().into() };
        let slots = (0..depth.max(1)).map(slot).collect();
        let ledger = Arc::new(Ledger { slots });
        let next = ledger.slots.as_ptr().expose_provenance() as u64 >> ALIGNMENT_BITS;
        let last = next + (ledger.slots.len() - 1) as u64;
        Self { ledger, next, last, run: next, longest_run: (depth / 2).into() }
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub fn depth(&self) -> u32 {
        self.ledger.depth()
    }

    /// For a device that refuses unsignalled requests.
    pub fn signal_all(&mut self) {
        self.longest_run = 0;
    }

    #[inline(always)]
    fn is_vacant(&self, ticket: u64) -> bool {
        // SAFETY: the ticket is one of our ledger's.
        unsafe { slot(ticket) }.ticket.load(Acquire) == 0
    }

    /// The next slot of a send queue, whose slots are used strictly in turn.
    #[inline(always)]
    pub fn next_in_turn(&mut self) -> Result<Vacancy<'_>, WorkError> {
        let ticket = self.next;
        if !self.is_vacant(ticket) {
            std::hint::cold_path();
            return Err(WorkError::QueueFull(self.depth()));
        }
        Ok(Vacancy { clerk: self, ticket })
    }

    /// Any slot. The receives of an SRQ or a UD QP may complete in any order. If there is none,
    /// `reclaim` is called, and says whether it may have emptied some.
    #[inline(always)]
    pub fn next_vacant(
        &mut self,
        reclaim: impl FnOnce() -> bool,
    ) -> Result<Vacancy<'_>, WorkError> {
        let mut ticket = self.next;
        if !self.is_vacant(ticket) {
            ticket = self.seek(reclaim).ok_or_else(|| WorkError::QueueFull(self.depth()))?;
        }
        Ok(Vacancy { clerk: self, ticket })
    }

    #[cold]
    fn seek(&mut self, reclaim: impl FnOnce() -> bool) -> Option<u64> {
        let mut lap = || {
            (0..self.depth()).find_map(|_| {
                self.advance(self.next);
                self.is_vacant(self.next).then_some(self.next)
            })
        };
        lap().or_else(|| reclaim().then(lap)?)
    }

    /// Moves on from `ticket`, which is `next`.
    #[inline(always)]
    fn advance(&mut self, ticket: u64) {
        if ticket == self.last { self.begin_lap() } else { self.next = ticket + 1 }
    }

    #[cold]
    #[inline(never)]
    fn begin_lap(&mut self) {
        self.last = (self.last + LAP) & !MARKS;
        self.next = self.first();
        self.run = self.next;
    }

    /// The ticket of the first slot, in this lap.
    fn first(&self) -> u64 {
        self.last - u64::from(self.depth() - 1)
    }

    /// Takes back the last entry, and forgets its buffer.
    ///
    /// # Safety
    ///
    /// The device never had its ticket, and it has not been taken back before.
    #[cold]
    pub unsafe fn withdraw(&mut self) {
        if self.next == self.first() {
            self.last = self.last.wrapping_sub(LAP) & !MARKS;
            self.next = self.last;
        } else {
            self.next -= 1;
        }
        // SAFETY: the slot is filled, and nobody else can have its ticket.
        let earlier = unsafe {
            let slot = slot(self.next);
            let earlier = (*slot.filed()).earlier;
            match slot.ticket.load(Relaxed) & RAW {
                0 => std::mem::forget(take(self.next, &IBV_WC_WR_FLUSH_ERR)),
                _ => slot.ticket.store(0, Relaxed),
            }
            earlier
        };
        self.run = self.next - u64::from(earlier);
    }
}

impl Vacancy<'_> {
    /// Whether the request may be unsignalled. Half a queue of those is the most, or it could fill
    /// with requests that nothing will ever retire. A run of them also ends with its lap, so that its
    /// tickets are consecutive.
    #[inline(always)]
    pub fn may_be_unsignalled(&self) -> bool {
        let Self { clerk, ticket } = self;
        ticket - clerk.run < clerk.longest_run && *ticket != clerk.last
    }

    /// Files a send, and returns its ticket. It is signalled unless it [need not
    /// be](Self::may_be_unsignalled).
    #[inline(always)]
    pub fn file_send(
        mut self,
        entry: Entry,
        dependency: Option<Arc<dyn Dependency>>,
        is_signalled: bool,
    ) -> u64 {
        let earlier = self.join_run(is_signalled);
        self.file(Filed { entry, dependency, earlier })
    }

    /// The same, for a raw request. A quiet one does not come back unless it fails, and any other is
    /// signalled.
    #[inline(always)]
    pub fn file_raw_send(mut self, id: u64, is_signalled: bool, is_quiet: bool) -> u64 {
        let earlier = self.join_run(is_signalled);
        self.file_raw(id, earlier, if is_quiet { RAW | QUIET } else { RAW })
    }

    /// Files a receive, and returns its ticket.
    #[inline(always)]
    pub fn file_receive(self, entry: Entry) -> u64 {
        self.file(Filed { entry, dependency: None, earlier: 0 })
    }

    /// The same, for a raw one.
    #[inline(always)]
    pub fn file_raw_receive(self, id: u64) -> u64 {
        self.file_raw(id, 0, RAW)
    }

    /// Returns how many unsignalled requests come just before this one.
    #[inline(always)]
    fn join_run(&mut self, ends_it: bool) -> u32 {
        let earlier = (self.ticket - self.clerk.run) as u32;
        if ends_it {
            self.clerk.run = self.ticket + 1;
        }
        earlier
    }

    #[inline(always)]
    fn file(self, filed: Filed) -> u64 {
        // SAFETY: the slot is of the clerk's ledger and was seen empty, and only the clerk fills it.
        unsafe { slot(self.ticket).filed().write(filed) };
        self.publish(0)
    }

    #[inline(always)]
    fn file_raw(self, id: u64, earlier: u32, marks: u64) -> u64 {
        // SAFETY: as in `file`. These fields have nothing to drop, so assigning reads nothing.
        unsafe {
            let filed = slot(self.ticket).filed();
            ((*filed).entry.id, (*filed).earlier) = (id, earlier);
        }
        self.publish(marks)
    }

    #[inline(always)]
    fn publish(self, marks: u64) -> u64 {
        let Self { clerk, ticket } = self;
        // SAFETY: the slot is of the clerk's ledger.
        unsafe { slot(ticket) }.ticket.store(ticket | marks, Release);
        clerk.advance(ticket);
        ticket | marks
    }
}

/// What a completion's ticket stands for.
pub enum Redeemed {
    /// The request itself.
    Own(Entry),
    /// The request itself, which is a raw one with this id.
    Raw(u64),
    /// An unsignalled request before it, which has succeeded. The ticket is to be presented again.
    Earlier(Entry),
    /// Nothing: the request is quiet and has succeeded, or the device has reported it twice.
    Void,
}

/// # Safety
///
/// The ticket's ledger is alive.
#[inline(always)]
unsafe fn slot<'a>(ticket: u64) -> &'a Slot {
    // SAFETY: the caller's promise.
    unsafe { &*ptr::with_exposed_provenance((ticket << ALIGNMENT_BITS) as usize) }
}

/// Whether the ticket's request is still in its slot.
///
/// # Safety
///
/// The ticket's ledger is alive.
#[inline(always)]
unsafe fn is_filed(ticket: u64) -> bool {
    // SAFETY: the caller's promise.
    unsafe { slot(ticket) }.ticket.load(Acquire) == ticket
}

/// Empties the slot of a request that has ended with `status`.
///
/// # Safety
///
/// The ticket [is filed](is_filed), is not raw, and is the caller's alone.
#[inline(always)]
unsafe fn take(ticket: u64, status: &ibv_wc_status) -> Entry {
    #[cold]
    #[inline(never)]
    fn let_go(dependency: &mut Option<Arc<dyn Dependency>>, status: &ibv_wc_status) {
        if let (Some(dependency), IBV_WC_SUCCESS) = (dependency.take(), *status) {
            dependency.succeeded();
        }
    }

    // SAFETY: the caller's promise. If this lets go of the last hold on the queue, the CQ inherits the
    // ledger. Once the store is made, nothing here refers to the slot.
    unsafe {
        let slot = slot(ticket);
        let Filed { entry, dependency, .. } = &mut *slot.filed();
        if dependency.is_some() {
            let_go(dependency, status);
        }
        let taken = ptr::read(entry);
        slot.ticket.store(0, Release);
        taken
    }
}

/// Takes one request that this completion retires, the oldest first.
///
/// # Safety
///
/// The completion has been polled from a CQ by the caller, and its ticket's ledger is alive.
#[inline(always)]
pub unsafe fn redeem(wc: &ibv_wc) -> Redeemed {
    let ticket = wc.wr_id;
    // SAFETY: a slot that shows this ticket is filled, and is the caller's alone. So are the earlier
    // requests of its run, which are in the same ledger and complete on the same CQ.
    unsafe {
        if !is_filed(ticket) {
            std::hint::cold_path();
            return Redeemed::Void;
        }
        let earlier = &mut (*slot(ticket).filed()).earlier;
        if *earlier != 0 {
            let end = ticket & !MARKS;
            if !is_filed(end - u64::from(*earlier)) {
                *earlier = skip_earlier(end, *earlier);
            }
            if *earlier != 0 {
                let oldest = end - u64::from(*earlier);
                *earlier -= 1;
                return Redeemed::Earlier(take(oldest, &IBV_WC_SUCCESS));
            }
        }
        if ticket & RAW == 0 {
            return Redeemed::Own(take(ticket, &wc.status));
        }
        let id = (*slot(ticket).filed()).entry.id;
        slot(ticket).ticket.store(0, Release);
        if ticket & QUIET != 0 && wc.status == IBV_WC_SUCCESS {
            return Redeemed::Void;
        }
        Redeemed::Raw(id)
    }
}

/// Passes over the start of a run of `length` requests before `end`, up to the first that is to come
/// back, and returns how many are left. It empties the slots of quiet ones. One that failed has had a
/// completion of its own, which retired it and those before it.
///
/// # Safety
///
/// The run is of a live ledger, and what is left of it is the caller's alone.
#[cold]
unsafe fn skip_earlier(end: u64, length: u32) -> u32 {
    // SAFETY: the run's slots are in that ledger.
    let word = |ticket| &unsafe { slot(ticket) }.ticket;
    if word(end - 1).load(Acquire) & !MARKS != end - 1 {
        return 0;
    }
    for ticket in end - u64::from(length)..end {
        match word(ticket).load(Acquire) {
            found if found == ticket | RAW | QUIET => word(ticket).store(0, Release),
            found if found == ticket => return (end - ticket) as u32,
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
        ticket: u64,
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
            let (mut clerk, mut posted) = (Clerk::new(depth), 0);
            let mut flight = VecDeque::<Sent>::new();
            for _ in 0..20_000 {
                if random.u8(..5) < 3 {
                    let Ok(vacancy) = clerk.next_in_turn() else {
                        assert_eq!(flight.len(), depth as usize);
                        assert!(flight.iter().any(|it| it.is_signalled), "stuck");
                        continue;
                    };
                    let is_signalled = random.u8(..4) == 0 || !vacancy.may_be_unsignalled();
                    let (opcode, id, is_raw) = (ibv_wc_opcode(0), posted, random.bool());
                    let is_quiet = is_raw && (!is_signalled || random.bool());
                    let entry = Entry { id, buffer: None, opcode, length: 0, loan: 0 };
                    let ticket = match is_raw {
                        true => vacancy.file_raw_send(id, is_signalled, is_quiet),
                        false => vacancy.file_send(entry, None, is_signalled),
                    };
                    if random.u8(..8) == 0 {
                        // SAFETY: the ticket goes nowhere.
                        unsafe { clerk.withdraw() };
                    } else {
                        flight.push_back(Sent { ticket, id, is_signalled, is_raw, is_quiet });
                        posted += 1;
                    }
                } else if let Some(at) =
                    flight.iter().position(|it| it.is_signalled || random.u8(..6) == 0)
                {
                    let Sent { ticket: wr_id, id, is_signalled, is_raw, is_quiet } = flight[at];
                    let fails = !is_signalled || random.u8(..6) == 0;
                    let status = if fails { IBV_WC_WR_FLUSH_ERR } else { IBV_WC_SUCCESS };
                    // SAFETY: the ledger is alive, and the ticket is a completion's.
                    let present =
                        || unsafe { redeem(&ibv_wc { wr_id, status, ..Default::default() }) };
                    for earlier in flight.drain(..=at).take(at).filter(|it| !it.is_quiet) {
                        assert!(matches!(present(), Redeemed::Earlier(it) if it.id == earlier.id));
                    }
                    match present() {
                        Redeemed::Own(it) => assert!(it.id == id && !is_raw),
                        Redeemed::Raw(it) => assert!(it == id && is_raw && (fails || !is_quiet)),
                        Redeemed::Void => assert!(is_quiet && !fails),
                        Redeemed::Earlier(it) => panic!("{} came back twice", it.id),
                    }
                    assert!(matches!(present(), Redeemed::Void));
                }
            }
            assert!(posted > 1000);
        }
    }
}
