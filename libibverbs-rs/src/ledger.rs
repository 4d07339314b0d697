//! What a work queue holds for the requests that the device has not finished.
//!
//! Each such request has a *slot*, and its `wr_id` is that slot's *ticket*. The one [`Clerk`] of a
//! queue fills slots, and whoever polls a ticket from a CQ empties its slot. The word that holds the
//! ticket passes the slot between them, so neither takes a lock or a reference count.
//!
//! A ticket is its slot's address, so a ledger must outlive its queue's completions. A queue that is
//! destroyed leaves its ledger to its CQs, which keep it until they have been polled empty.

use std::{
    cell::UnsafeCell,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::ibv_wc_opcode;
use ibvrs_core::WorkError;

use crate::Buffer;

/// Set in every ticket, and in no id of a raw request.
pub const TICKET: u64 = 1 << 63;
/// Below that bit, a ticket counts the clerk's laps, which tells a slot's requests apart. The rest is
/// the address, without the bits that alignment leaves zero.
const LAP: u64 = 1 << (64 - ALIGNMENT_BITS);
const ALIGNMENT_BITS: u32 = align_of::<Slot>().ilog2();

/// Something other than a buffer that a request needs alive.
pub type Keep = Arc<dyn Send + Sync>;

/// A request in flight.
pub struct Entry {
    pub id: u64,
    pub buffer: Option<Buffer>,
    #[allow(dead_code, reason = "it is only held")]
    pub keep: Option<Keep>,
    /// What it is, which a completion that failed does not say.
    pub opcode: ibv_wc_opcode,
    /// The length of its data. For a receive, that of the header before the message.
    pub length: u32,
    /// Whether a scope waits for it.
    pub is_lent: bool,
}

struct Filed {
    entry: Entry,
    /// The ticket of the request before, if that was unsignalled, or else 0. Once this request has
    /// completed, the links are turned round to lead from the oldest to the newest.
    link: u64,
}

#[repr(align(64))]
struct Slot {
    /// 0 while the slot is empty.
    ticket: AtomicU64,
    filed: UnsafeCell<MaybeUninit<Filed>>,
}

/// The slots of one queue. Dropping it drops what they hold, so the device must be done with them.
pub struct Ledger {
    slots: Box<[Slot]>,
    is_abandoned: AtomicBool,
}

// SAFETY: entries are `Send`, and each slot's ticket says which one thread may touch it.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// The device has been removed, and may not have stopped yet: no buffer here is to be used again.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.ticket.load(Relaxed) != 0) {
            // SAFETY: a slot with a ticket is filled.
            let mut entry = unsafe { slot.filed.get_mut().assume_init_read() }.entry;
            if let Some(buffer) = entry.buffer.as_mut().filter(|_| *self.is_abandoned.get_mut()) {
                buffer.set_home(None);
            }
        }
    }
}

/// Where a clerk is in its ledger.
struct Mark {
    next: usize,
    /// The bits of a ticket above the address.
    lap: u64,
    /// The ticket of the last request, if that was unsignalled, or else 0.
    unsignalled: u64,
    /// How many requests have been unsignalled since the last that was not.
    run: usize,
}

/// The one that fills a ledger's slots.
pub struct Clerk {
    ledger: Arc<Ledger>,
    mark: Mark,
}

/// An empty slot, which is the clerk's next.
pub struct Vacancy<'a> {
    slot: &'a Slot,
    mark: &'a mut Mark,
    depth: usize,
}

impl Clerk {
    /// A clerk and its ledger, for at least one request.
    pub fn new(depth: u32) -> Self {
        let slot = |_| Slot { ticket: 0.into(), filed: MaybeUninit::uninit().into() };
        let ledger =
            Ledger { slots: (0..depth.max(1)).map(slot).collect(), is_abandoned: false.into() };
        Self {
            ledger: Arc::new(ledger),
            mark: Mark { next: 0, lap: TICKET, unsignalled: 0, run: 0 },
        }
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub fn depth(&self) -> u32 {
        self.ledger.slots.len() as u32
    }

    #[inline(always)]
    fn is_vacant(&self) -> bool {
        // SAFETY: `next` is always an index.
        unsafe { self.ledger.slots.get_unchecked(self.mark.next) }.ticket.load(Acquire) == 0
    }

    #[inline(always)]
    fn vacancy(&mut self) -> Vacancy<'_> {
        let slots = &self.ledger.slots;
        // SAFETY: `next` is always an index.
        let slot = unsafe { slots.get_unchecked(self.mark.next) };
        Vacancy { slot, mark: &mut self.mark, depth: slots.len() }
    }

    /// The next slot of a send queue, whose slots are used strictly in turn.
    #[inline(always)]
    pub fn next_in_turn(&mut self) -> Result<Vacancy<'_>, WorkError> {
        if self.is_vacant() { Ok(self.vacancy()) } else { Err(WorkError::QueueFull(self.depth())) }
    }

    /// Any slot. The receives of an SRQ or a UD QP may complete in any order.
    #[inline(always)]
    pub fn next_vacant(&mut self) -> Result<Vacancy<'_>, WorkError> {
        if !self.is_vacant() {
            self.seek()?;
        }
        Ok(self.vacancy())
    }

    #[cold]
    fn seek(&mut self) -> Result<(), WorkError> {
        for _ in 0..self.depth() {
            self.mark.advance(self.ledger.slots.len());
            if self.is_vacant() {
                return Ok(());
            }
        }
        Err(WorkError::QueueFull(self.depth()))
    }

    /// Takes back the last entry, and forgets its buffer.
    ///
    /// # Safety
    ///
    /// The device never had its ticket, and it has not been taken back before.
    #[cold]
    pub unsafe fn withdraw(&mut self) {
        let (mark, slots) = (&mut self.mark, &self.ledger.slots);
        if mark.next == 0 {
            (mark.next, mark.lap) = (slots.len(), mark.lap.wrapping_sub(LAP) | TICKET);
        }
        mark.next -= 1;
        let slot = &slots[mark.next];
        // SAFETY: the slot is filled, and nobody else can have its ticket.
        let Filed { entry, link } = unsafe { (*slot.filed.get()).assume_init_read() };
        std::mem::forget(entry.buffer);
        mark.unsignalled = link;
        // The run's length is not kept. Too long a one only makes the next request signalled.
        mark.run = if mark.unsignalled == 0 { 0 } else { slots.len() };
        slot.ticket.store(0, Relaxed);
    }
}

impl Mark {
    #[inline(always)]
    fn advance(&mut self, depth: usize) {
        self.next += 1;
        if self.next == depth {
            std::hint::cold_path();
            (self.next, self.lap) = (0, self.lap.wrapping_add(LAP) | TICKET);
        }
    }
}

impl Vacancy<'_> {
    /// Whether the request may be unsignalled. Half a queue of those is the most, or it could fill
    /// with requests that nothing will ever retire.
    #[inline(always)]
    pub fn may_be_unsignalled(&self) -> bool {
        self.mark.run < self.depth / 2
    }

    /// Files a send, and returns its ticket.
    #[inline(always)]
    pub fn file_send(self, entry: Entry, is_signalled: bool) -> u64 {
        let (link, run, ticket) = (self.mark.unsignalled, self.mark.run, self.ticket());
        (self.mark.unsignalled, self.mark.run) =
            if is_signalled { (0, 0) } else { (ticket, run + 1) };
        self.file(Filed { entry, link }, ticket)
    }

    /// Files a receive, and returns its ticket.
    #[inline(always)]
    pub fn file_receive(self, entry: Entry) -> u64 {
        let ticket = self.ticket();
        self.file(Filed { entry, link: 0 }, ticket)
    }

    #[inline(always)]
    fn ticket(&self) -> u64 {
        self.mark.lap | ptr::from_ref(self.slot).expose_provenance() as u64 >> ALIGNMENT_BITS
    }

    #[inline(always)]
    fn file(self, filed: Filed, ticket: u64) -> u64 {
        self.mark.advance(self.depth);
        // SAFETY: the slot was seen empty, and only this clerk fills it.
        unsafe { (*self.slot.filed.get()).write(filed) };
        self.slot.ticket.store(ticket, Release);
        ticket
    }
}

/// What a completion's ticket stands for.
pub enum Redeemed {
    /// The request itself.
    Own(Entry),
    /// An unsignalled request before it, which has succeeded. The ticket is to be presented again.
    Earlier(Entry),
    /// Nothing: the device has reported the request twice.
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

/// The contents of the ticket's slot, unless they have been taken.
///
/// # Safety
///
/// As for [`redeem`], of this ticket or of a later one that leads to it.
#[inline(always)]
unsafe fn filed<'a>(ticket: u64) -> Option<&'a mut Filed> {
    // SAFETY: a slot that shows this ticket is filled, and is the caller's alone.
    unsafe {
        let slot = slot(ticket);
        (slot.ticket.load(Acquire) == ticket).then(|| (*slot.filed.get()).assume_init_mut())
    }
}

/// Empties a slot.
///
/// # Safety
///
/// [`filed`] has found it.
#[inline(always)]
unsafe fn take(ticket: u64) -> Filed {
    // SAFETY: the caller's promise. Once the store is made, nothing here refers to the slot.
    unsafe {
        let slot = slot(ticket);
        let filed = (*slot.filed.get()).assume_init_read();
        slot.ticket.store(0, Release);
        filed
    }
}

/// Takes one request that the completion with this ticket retires, the oldest first. `turned` is
/// `false` when a ticket is first presented.
///
/// # Safety
///
/// The ticket has been polled from a CQ by the caller, and its ledger is alive.
#[inline(always)]
pub unsafe fn redeem(ticket: u64, turned: &mut bool) -> Redeemed {
    // SAFETY: the caller's promise.
    unsafe {
        match filed(ticket).map(|filed| filed.link) {
            Some(0) => Redeemed::Own(take(ticket).entry),
            Some(_) => redeem_run(ticket, turned),
            None => Redeemed::Void,
        }
    }
}

/// # Safety
///
/// As for [`redeem`], and [`filed`] has found the ticket.
#[inline(never)]
unsafe fn redeem_run(ticket: u64, turned: &mut bool) -> Redeemed {
    // SAFETY: the earlier requests of a send queue complete on the same CQ, so they are the caller's
    // too. One that failed has had its own completion, and `filed` does not find it.
    unsafe {
        let mut oldest = filed(ticket).map_or(0, |last| last.link);
        if !*turned {
            let mut before = std::mem::take(&mut oldest);
            while let Some(earlier) = (before != 0).then(|| filed(before)).flatten() {
                (before, oldest) = (std::mem::replace(&mut earlier.link, oldest), before);
            }
        }
        if oldest == 0 {
            return Redeemed::Own(take(ticket).entry);
        }
        let Filed { entry, link } = take(oldest);
        *turned = link != 0;
        filed(ticket).into_iter().for_each(|last| last.link = link);
        Redeemed::Earlier(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// A device that reports signalled requests, and unsignalled ones that fail, some of them twice.
    #[test]
    fn each_request_is_retired_once_and_in_order() {
        let mut random = fastrand::Rng::with_seed(11);
        for depth in [1, 2, 3, 8, 33] {
            let (mut clerk, mut flight) = (Clerk::new(depth), VecDeque::new());
            let (mut posted, mut retired, mut turned) = (0, 0, false);
            for _ in 0..20_000 {
                if random.u8(..5) < 3 {
                    let Ok(vacancy) = clerk.next_in_turn() else {
                        assert_eq!(posted - retired, u64::from(depth));
                        assert!(flight.iter().any(|&(_, _, signalled)| signalled), "stuck");
                        continue;
                    };
                    let signalled = random.u8(..4) == 0 || !vacancy.may_be_unsignalled();
                    let (opcode, id) = (ibv_wc_opcode(0), posted);
                    let entry =
                        Entry { id, buffer: None, keep: None, opcode, length: 0, is_lent: false };
                    let ticket = vacancy.file_send(entry, signalled);
                    if random.u8(..8) == 0 {
                        // SAFETY: the ticket goes nowhere.
                        unsafe { clerk.withdraw() };
                    } else {
                        flight.push_back((ticket, id, signalled));
                        posted += 1;
                    }
                } else if let Some(at) = flight.iter().position(|it| it.2 || random.u8(..6) == 0) {
                    let (ticket, id, _) = flight.drain(..=at).next_back().unwrap();
                    // SAFETY: the ledger is alive, and the ticket is a completion's.
                    let mut present = || unsafe { redeem(ticket, &mut turned) };
                    for expected in retired..id {
                        assert!(matches!(present(), Redeemed::Earlier(it) if it.id == expected));
                    }
                    assert!(matches!(present(), Redeemed::Own(it) if it.id == id));
                    assert!(matches!(present(), Redeemed::Void));
                    retired = id + 1;
                }
            }
            assert!(retired > 1000);
        }
    }
}
