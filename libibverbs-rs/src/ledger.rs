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
        atomic::{AtomicU64, Ordering::*},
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
    /// What it is, which a completion that failed does not say.
    pub opcode: ibv_wc_opcode,
    /// The length of its data. For a receive, that of the header before the message.
    pub length: u32,
    /// The mark of the scope that waits for it, or 0.
    pub loan: u32,
}

struct Filed {
    entry: Entry,
    keep: Option<Keep>,
    /// How many of the slots just before this one may hold requests that its completion retires.
    earlier: u32,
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
        for slot in self.slots.iter_mut().filter(|slot| slot.ticket.load(Relaxed) != 0) {
            // SAFETY: a slot with a ticket is filled.
            unsafe { slot.filed.get_mut().assume_init_drop() };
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
        let next = TICKET | ledger.slots.as_ptr().expose_provenance() as u64 >> ALIGNMENT_BITS;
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

    /// Any slot. The receives of an SRQ or a UD QP may complete in any order.
    #[inline(always)]
    pub fn next_vacant(&mut self) -> Result<Vacancy<'_>, WorkError> {
        let mut ticket = self.next;
        if !self.is_vacant(ticket) {
            ticket = self.seek().ok_or_else(|| WorkError::QueueFull(self.depth()))?;
        }
        Ok(Vacancy { clerk: self, ticket })
    }

    #[cold]
    fn seek(&mut self) -> Option<u64> {
        (0..self.depth()).find_map(|_| {
            self.advance(self.next);
            self.is_vacant(self.next).then_some(self.next)
        })
    }

    /// Moves on from `ticket`, which is `next`.
    #[inline(always)]
    fn advance(&mut self, ticket: u64) {
        if ticket == self.last { self.begin_lap() } else { self.next = ticket + 1 }
    }

    #[cold]
    #[inline(never)]
    fn begin_lap(&mut self) {
        self.last = self.last.wrapping_add(LAP) | TICKET;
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
            self.last = self.last.wrapping_sub(LAP) | TICKET;
            self.next = self.last;
        } else {
            self.next -= 1;
        }
        // SAFETY: the slot is filled, and nobody else can have its ticket.
        let (entry, earlier) = unsafe { take(self.next) };
        std::mem::forget(entry.buffer);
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
    pub fn file_send(self, entry: Entry, keep: Option<Keep>, is_signalled: bool) -> u64 {
        let earlier = (self.ticket - self.clerk.run) as u32;
        if is_signalled {
            self.clerk.run = self.ticket + 1;
        }
        self.file(Filed { entry, keep, earlier })
    }

    /// Files a receive, and returns its ticket.
    #[inline(always)]
    pub fn file_receive(self, entry: Entry) -> u64 {
        self.file(Filed { entry, keep: None, earlier: 0 })
    }

    #[inline(always)]
    fn file(self, filed: Filed) -> u64 {
        let Self { clerk, ticket } = self;
        // SAFETY: the slot is of the clerk's ledger and was seen empty, and only the clerk fills it.
        unsafe {
            let slot = slot(ticket);
            (*slot.filed.get()).write(filed);
            slot.ticket.store(ticket, Release);
        }
        clerk.advance(ticket);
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

/// Empties a slot, and returns its entry and how many were [`earlier`](Filed::earlier).
///
/// # Safety
///
/// The ticket [is filed](is_filed), and is the caller's alone.
#[inline(always)]
unsafe fn take(ticket: u64) -> (Entry, u32) {
    #[cold]
    #[inline(never)]
    fn let_go(keep: &mut Option<Keep>) {
        drop(keep.take());
    }

    // SAFETY: the caller's promise. If this lets go of the last hold on the queue, the CQ inherits the
    // ledger. Once the store is made, nothing here refers to the slot.
    unsafe {
        let slot = slot(ticket);
        let Filed { entry, keep, earlier } = (*slot.filed.get()).assume_init_mut();
        if keep.is_some() {
            let_go(keep);
        }
        let taken = (ptr::read(entry), *earlier);
        slot.ticket.store(0, Release);
        taken
    }
}

/// Takes one request that the completion with this ticket retires, the oldest first.
///
/// # Safety
///
/// The ticket has been polled from a CQ by the caller, and its ledger is alive.
#[inline(always)]
pub unsafe fn redeem(ticket: u64) -> Redeemed {
    // SAFETY: a slot that shows this ticket is filled, and is the caller's alone. So are the earlier
    // requests of its run, which are in the same ledger and complete on the same CQ.
    unsafe {
        if !is_filed(ticket) {
            std::hint::cold_path();
            return Redeemed::Void;
        }
        let earlier = &mut (*slot(ticket).filed.get()).assume_init_mut().earlier;
        if *earlier != 0 && !is_filed(ticket - u64::from(*earlier)) {
            *earlier = count_filed_before(ticket, *earlier);
        }
        if *earlier == 0 {
            return Redeemed::Own(take(ticket).0);
        }
        let oldest = ticket - u64::from(*earlier);
        *earlier -= 1;
        Redeemed::Earlier(take(oldest).0)
    }
}

/// How many requests of a run are left. One that failed has had a completion of its own, which
/// retired it and those before it.
///
/// # Safety
///
/// The `most` tickets before this one are of a live ledger.
#[cold]
unsafe fn count_filed_before(ticket: u64, most: u32) -> u32 {
    // SAFETY: the caller's promise.
    (1..=most).take_while(|&back| unsafe { is_filed(ticket - u64::from(back)) }).count() as u32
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
            let (mut posted, mut retired) = (0, 0);
            for _ in 0..20_000 {
                if random.u8(..5) < 3 {
                    let Ok(vacancy) = clerk.next_in_turn() else {
                        assert_eq!(posted - retired, u64::from(depth));
                        assert!(flight.iter().any(|&(_, _, signalled)| signalled), "stuck");
                        continue;
                    };
                    let signalled = random.u8(..4) == 0 || !vacancy.may_be_unsignalled();
                    let (opcode, id) = (ibv_wc_opcode(0), posted);
                    let entry = Entry { id, buffer: None, opcode, length: 0, loan: 0 };
                    let ticket = vacancy.file_send(entry, None, signalled);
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
                    let present = || unsafe { redeem(ticket) };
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
