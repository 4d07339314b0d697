//! The short way for a request with one buffer, between shared pages, on a connection in good order.
//!
//! It remembers what the responder's full checks have found, and only makes sure that nothing has
//! changed since. It can only succeed: at the first thing out of the ordinary it gives up, and the
//! request goes the long way, which knows every error.

#![allow(unsafe_code)]

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;

use super::*;
use crate::os::{Evicted, Poster};

/// Longer requests are made in pieces, so that nobody waits long for their lane.
pub const PIECE: u32 = 1 << 20;

/// How many receives ahead their cache lines are fetched.
const AHEAD: u32 = 16;

/// An endpoint's shared pages.
pub trait Pages {
    /// A range around one of its addresses that is mapped here, and where.
    fn window(&self, address: usize) -> Option<(Range<usize>, *mut u8)>;
}

/// An endpoint's segment, and its pages.
pub struct Side<'a, P> {
    pub segment: &'a Segment,
    pub pages: &'a P,
}

/// For a QP that takes our requests, for as long as its status stays the same.
pub struct FastPath<'a, P> {
    header: &'a Header,
    record: &'a QpRecord,
    status: Status,
    generation: u32,
    allowed: ibv_access_flags,
    /// Up to this length, the two path MTUs do not matter.
    longest: u32,
    /// Its own, if it has any.
    receives: Option<(Receives<'a>, Cq<'a>)>,
    local: Keys<'a, P>,
    remote: Keys<'a, P>,
    receive: Keys<'a, P>,
}

/// Finds the keys of one PD, and remembers the last.
struct Keys<'a, P> {
    side: Side<'a, P>,
    pd: u32,
    last: Option<MappedKey<'a>>,
}

/// A run of shared pages of a region, for as long as its seal stays the same.
#[derive(Clone, Copy)]
struct MappedKey<'a> {
    key: u32,
    access: ibv_access_flags,
    record: &'a KeyRecord,
    /// The seal, and the pages that are shared. Another region may get the same seal.
    words: [u64; 2],
    iova: u64,
    length: u64,
    /// Where the run is in this process.
    start: usize,
}

fn words_of(record: &KeyRecord) -> [u64; 2] {
    [record.seal.load(SeqCst), record.shared.load(SeqCst)]
}

impl MappedKey<'_> {
    #[inline(always)]
    fn find(&self, address: u64, length: u32) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.iova);
        let is_inside = offset < self.length && u64::from(length) <= self.length - offset;
        is_inside.then(|| (self.start + offset as usize) as *mut u8)
    }
}

impl<'a, P: Pages> Keys<'a, P> {
    fn new(side: &Side<'a, P>, pd: u32) -> Self {
        Self { side: Side { ..*side }, pd, last: None }
    }

    /// Where the bytes are in this process.
    #[inline(always)]
    fn find(
        &mut self,
        key: u32,
        address: u64,
        length: u32,
        access: ibv_access_flags,
    ) -> Option<*mut u8> {
        if let Some(last) = &self.last
            && (last.key == key && last.access.contains(access))
            && (last.record.seal.load(SeqCst) == last.words[0])
            && (last.record.shared.load(SeqCst) == last.words[1])
            && let found @ Some(_) = last.find(address, length)
        {
            return found;
        }
        std::hint::cold_path();
        self.look_up(key, address, length, access)
    }

    #[inline(never)]
    fn look_up(
        &mut self,
        key: u32,
        address: u64,
        length: u32,
        access: ibv_access_flags,
    ) -> Option<*mut u8> {
        let (Side { segment, pages }, need) = (&self.side, Need { pd: self.pd, qp: None, access });
        let record = segment.key(key >> 8)?.0;
        let words = words_of(record);
        let Registered { span, grant, .. } = segment.translate((key, address, 1), need).ok()?;
        let (region, shared) = (grant.region, record.shared_range());
        // A window's pages are told by another record.
        if !shared.contains(&span.address)
            || !region.access.contains(LOCAL)
            || words_of(record) != words
        {
            return None;
        }
        let (mapped, at) = pages.window(span.address)?;
        let first = shared.start.max(mapped.start).max(region.start as usize);
        let end = shared.end.min(mapped.end).min((region.start + region.length) as usize);
        let found = MappedKey {
            key,
            access: region.access,
            record,
            words,
            iova: region.iova + (first as u64 - region.start),
            length: (end - first) as u64,
            start: at as usize + (first - mapped.start),
        };
        self.last.insert(found).find(address, length)
    }
}

impl<'a, P: Pages> FastPath<'a, P> {
    /// Looks at the responder after `packet` has succeeded the long way. The requester's keys are of
    /// `pd`, and it may read and make atomics if `reads`. Its settings do not change while this is in use.
    pub fn new(
        ours: &Side<'a, P>,
        pd: u32,
        reads: bool,
        theirs: &Side<'a, P>,
        packet: &Packet,
    ) -> Option<Self> {
        let (segment, record) = (theirs.segment, theirs.segment.qp(packet.to)?.0);
        let (settings, status) = (&record.settings, record.settings.status());
        packet
            .is_heard(settings, status)
            .ok()
            .filter(|()| settings.pkey_index.load(Relaxed) == 0)?;
        let mut allowed = ibv_access_flags(settings.access.load(Relaxed));
        if !reads || settings.max_dest_rd_atomic.load(Relaxed) == 0 {
            allowed -= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        }
        let (mtu, their_pd) = (settings.mtu.load(Relaxed), settings.pd.load(Relaxed));
        Some(Self {
            header: segment,
            record,
            status,
            generation: settings.generation.load(Relaxed),
            allowed,
            longest: if mtu == packet.mtu { PIECE } else { mtu.min(packet.mtu) },
            receives: Receives::of(segment, settings.shape()).zip(Cq::of(segment, record)),
            local: Keys::new(ours, pd),
            remote: Keys::new(theirs, their_pd),
            receive: Keys::new(theirs, their_pd),
        })
    }

    /// Whether there is no need for a new one.
    pub fn is_current(&self) -> bool {
        self.record.settings.status() == self.status
            && self.receives.is_none_or(|(_, cq)| cq.is_current())
    }

    /// Carries out a request whose own buffer is `sge`. If it gives up, `progress` says how far it came.
    ///
    /// # Safety
    ///
    /// Inline data is readable, and the windows are true.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        (poster, lane): (&Poster, &mut u8),
        packet: &Packet,
        sge: &ibv_sge,
        progress: &mut Progress,
    ) -> Option<()> {
        let (header, record, length) = (self.header, self.record, packet.length);
        let is_unusual = matches!(packet.opcode, IBV_WR_SEND_WITH_INV | IBV_WR_ATOMIC_WRITE);
        if is_unusual
            || !self.allowed.contains(packet.rights())
            || length.wrapping_sub(1) >= self.longest
        {
            return None;
        }
        if packet.consumes_a_receive() && self.receives.is_none() {
            return None;
        }
        let writes = if packet.opcode == IBV_WR_RDMA_READ { 0 } else { WRITES };
        let _using_keys = poster.using_keys.enter_unfenced();
        let access = &header.lanes.take(lane, poster, packet.to, writes)?;
        let sequence = record.requests.sequence();
        if record.settings.status() != self.status
            || !header.liveness.is_alive()
            || header.atomics.is_in_demand()
            || sequence.psn != packet.psn
            || sequence.is_receiving
        {
            return None;
        }

        let ours = match packet.flags.contains(IBV_SEND_INLINE) {
            true => sge.addr as *mut u8,
            false => self.local.find(
                sge.lkey,
                sge.addr,
                length,
                Need::local(0, packet.reads()).access,
            )?,
        };
        let mut target = None;
        if packet.consumes_a_receive() {
            let (receives, cq) = self.receives.as_ref().filter(|(_, cq)| cq.is_current())?;
            target = Some((receives, receives.get(sequence.receive)?, cq));
            receives.prefetch(sequence.receive.wrapping_add(AHEAD));
        }
        let theirs = match target.filter(|_| packet.is_send()) {
            Some((receives, receive, _)) => {
                let sge = receives.first_sge(receive).filter(|sge| length <= sge.length)?;
                self.receive.find(sge.lkey, sge.addr, length, Need::local(0, true).access)?
            }
            None => self.remote.find(packet.rkey, packet.address, length, packet.rights())?,
        };
        if packet.is_atomic()
            && (length != 8 || !(packet.address | theirs as u64).is_multiple_of(8))
        {
            return None;
        }

        let (is_established, is_receiving) = (true, target.is_some());
        let accepted = Sequence { psn: packet.next_psn, is_established, is_receiving, ..sequence };
        access.guard.store(&record.requests.sequence, accepted.pack()).ok()?;
        let mut give_up = |done| {
            let generation = self.generation;
            *progress = Progress { is_accepted: 1, generation, done, ..Progress::default() };
            None
        };
        // SAFETY: both ranges are inline data or in regions that allow this, whose deregistration waits
        // for the phase that we are in, and waits for our lane or evicts it.
        if unsafe { transfer(access, packet, ours, theirs) }.is_err() {
            return give_up(0);
        }
        if let Some((receives, Receive { tag, .. }, cq)) = target {
            if packet.complete(access, (receives, tag), cq, IBV_WC_SUCCESS).is_err() {
                return give_up(length);
            }
            let _ = access.guard.store(&record.requests.sequence, accepted.received().pack());
        }
        record.requests.served.count_connected(packet);
        Some(())
    }
}

/// # Safety
///
/// The request may use both addresses, and that of an atomic is aligned.
#[inline(always)]
unsafe fn transfer(
    access: &Access<'_>,
    packet: &Packet,
    ours: *mut u8,
    theirs: *mut u8,
) -> Result<(), Evicted> {
    let (from, to) = if packet.reads() { (theirs, ours) } else { (ours, theirs) };
    // SAFETY: this function's contract covers the request's length, which for an atomic is 8.
    unsafe {
        if !packet.is_atomic() {
            return access.guard.copy(from, to, packet.length as usize);
        }
        let old = apply_atomic(access, packet, AtomicU64::from_ptr(theirs.cast()))?;
        ours.cast::<u64>().write_unaligned(old);
    }
    Ok(())
}

/// Carries out an atomic with the processor's own, and returns the old value.
#[inline(always)]
pub fn apply_atomic(
    access: &Access<'_>,
    packet: &Packet,
    word: &AtomicU64,
) -> Result<u64, Evicted> {
    let mut old = word.load(Relaxed);
    loop {
        match access.guard.compare_and_swap(word, old, packet.applied_to(old))? {
            found if found == old => return Ok(old),
            found => old = found,
        }
    }
}
