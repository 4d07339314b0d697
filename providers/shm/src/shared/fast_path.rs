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

/// An endpoint's segment, and its shared pages.
pub struct Side<'a, W> {
    pub segment: &'a Segment,
    /// Gives a range around one of its addresses that is mapped here, and where.
    pub window: W,
}

#[derive(Default)]
pub struct FastPath {
    responder: Checked,
    local: MappedKey,
    remote: MappedKey,
    receive: MappedKey,
}

/// A QP that takes our requests, for as long as its status stays the same.
#[derive(Default)]
struct Checked {
    /// That of its record, or 0.
    place: u32,
    status: Status,
    generation: u32,
    pd: u32,
    cq: u32,
    /// Those of its own, if it has any.
    receives: Shape,
    allowed: ibv_access_flags,
    /// Up to this length, the two path MTUs do not matter.
    longest: u32,
}

/// A run of shared pages of a region, for as long as two words of its record stay the same.
#[derive(Default)]
struct MappedKey {
    key: u32,
    /// That of its record, or 0.
    place: u32,
    words: [u64; 2],
    access: ibv_access_flags,
    iova: u64,
    length: u64,
    /// Where the run is in this process.
    start: usize,
}

type Window = Option<(Range<usize>, *mut u8)>;

impl MappedKey {
    /// Where the bytes are in this process. The PD that is needed is always the same.
    #[inline(always)]
    fn find(
        &mut self,
        side: &Side<'_, impl Fn(usize) -> Window>,
        (key, address, length): (u32, u64, u32),
        need: Need,
    ) -> Option<*mut u8> {
        let is_current = |record: &KeyRecord| Self::words(record) == self.words;
        let covers = |it: &Self| {
            let offset = address.wrapping_sub(it.iova);
            (offset < it.length && u64::from(length) <= it.length - offset).then_some(offset)
        };
        let is_known = self.key == key && self.access.contains(need.access);
        let offset = match covers(self).filter(|_| is_known) {
            Some(offset) if side.segment.at(self.place).is_some_and(is_current) => offset,
            _ => {
                *self = Self::look_up(side, key, address, need)?;
                covers(self)?
            }
        };
        Some((self.start + offset as usize) as *mut u8)
    }

    #[inline(always)]
    fn words(record: &KeyRecord) -> [u64; 2] {
        [record.seal.load(SeqCst), record.shared.load(SeqCst)]
    }

    #[inline(never)]
    fn look_up(
        side: &Side<'_, impl Fn(usize) -> Window>,
        key: u32,
        address: u64,
        need: Need,
    ) -> Option<Self> {
        let (record, place) = side.segment.key(key >> 8)?;
        let words = Self::words(record);
        let Registered { span, grant, .. } =
            side.segment.translate((key, address, 1), need).ok()?;
        let (region, (backing, shared)) = (grant.region, record.backing(span.address));
        // A window's pages are told by another record.
        if backing != Backing::Shared || !region.access.contains(LOCAL) {
            return None;
        }
        let (mapped, at) = (side.window)(span.address)?;
        let first = shared.start.max(mapped.start).max(region.start as usize);
        let end = shared.end.min(mapped.end).min((region.start + region.length) as usize);
        (Self::words(record) == words).then(|| Self {
            key,
            place,
            words,
            access: region.access,
            iova: region.iova + (first as u64 - region.start),
            length: (end - first) as u64,
            start: at as usize + (first - mapped.start),
        })
    }
}

/// The requester's half of a request.
pub struct Local<'a, W> {
    pub side: Side<'a, W>,
    pub poster: &'a Poster,
    pub pd: u32,
    pub sge: ibv_sge,
    /// The lane that it last had at the responder.
    pub lane: &'a mut u8,
}

impl FastPath {
    /// Looks at the responder after `packet` has succeeded the long way. The requester may read and
    /// make atomics if `reads`. Its peer and its own settings stay the same for the life of `self`.
    pub fn learn(&mut self, segment: &Segment, packet: &Packet, reads: bool) {
        let Some((QpRecord { settings, .. }, place)) = segment.qp(packet.to) else { return };
        let status = settings.status();
        if (self.responder.place, self.responder.status) == (place, status) {
            return;
        }
        *self = Self::default();
        if packet.is_heard(settings, status).is_err() || settings.pkey_index.load(Relaxed) != 0 {
            return;
        }
        let mut allowed = ibv_access_flags(settings.access.load(Relaxed));
        if !reads || settings.max_dest_rd_atomic.load(Relaxed) == 0 {
            allowed -= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        }
        let mtu = settings.mtu.load(Relaxed);
        self.responder = Checked {
            place,
            status,
            generation: settings.generation.load(Relaxed),
            pd: settings.pd.load(Relaxed),
            cq: settings.cq.load(Relaxed),
            receives: settings.shape(),
            allowed,
            longest: if mtu == packet.mtu { PIECE } else { mtu.min(packet.mtu) },
        };
    }

    /// Carries out a request. If it gives up, `progress` says how far it came.
    ///
    /// # Safety
    ///
    /// Inline data is readable, and the windows are true and stay mapped for the life of `self`.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        local: Local<'_, impl Fn(usize) -> Window>,
        peer: &Side<'_, impl Fn(usize) -> Window>,
        packet: &Packet,
        progress: &mut Progress,
    ) -> Option<()> {
        let (responder, segment, length) = (&self.responder, peer.segment, packet.length);
        let is_unusual = matches!(packet.opcode, IBV_WR_SEND_WITH_INV | IBV_WR_ATOMIC_WRITE);
        let is_allowed = responder.allowed.contains(packet.rights());
        if is_unusual || !is_allowed || length.wrapping_sub(1) >= responder.longest {
            return None;
        }
        let record: &QpRecord = segment.at(responder.place)?;
        let writes = if packet.opcode == IBV_WR_RDMA_READ { 0 } else { WRITES };
        let _using_keys = local.poster.using_keys.enter_unfenced();
        let access = &segment.lanes.take(local.lane, local.poster, packet.to, writes)?;
        let sequence = record.requests.sequence();
        if record.settings.status() != responder.status
            || !segment.liveness.is_alive()
            || segment.atomics.is_in_demand()
            || sequence.psn != packet.psn
            || sequence.is_receiving
        {
            return None;
        }

        let ours = match packet.flags.contains(IBV_SEND_INLINE) {
            true => local.sge.addr as *mut u8,
            false => {
                let need = Need::local(local.pd, packet.reads());
                self.local.find(&local.side, (local.sge.lkey, local.sge.addr, length), need)?
            }
        };
        let mut receive = None;
        if packet.consumes_a_receive() {
            let receives = Receives::of(segment, responder.receives)?;
            receive = Some((receives, receives.get(sequence.receive)?));
            receives.prefetch(sequence.receive.wrapping_add(16));
        }
        let theirs = match receive.filter(|_| packet.is_send()) {
            Some((receives, receive)) => {
                let sge = receives.sges(receive).next().filter(|sge| length <= sge.length)?;
                let need = Need::local(responder.pd, true);
                self.receive.find(peer, (sge.lkey, sge.addr, length), need)?
            }
            None => {
                let need = Need { pd: responder.pd, qp: None, access: packet.rights() };
                self.remote.find(peer, (packet.rkey, packet.address, length), need)?
            }
        };
        let is_word = length == 8 && (packet.address | theirs as u64).is_multiple_of(8);
        if packet.is_atomic() && !is_word {
            return None;
        }

        let accepted =
            Sequence { psn: packet.next_psn, is_receiving: receive.is_some(), ..sequence };
        access.guard.store(&record.requests.sequence, accepted.pack()).ok()?;
        let mut give_up = |done| {
            let generation = responder.generation;
            *progress = Progress { is_accepted: 1, generation, done, ..Progress::default() };
        };
        // SAFETY: both ranges are inline data or in regions that allow this, whose deregistration waits
        // for the phase that we are in, and waits for our lane or evicts it.
        unsafe { transfer(access, packet, ours, theirs) }.map_err(|_| give_up(0)).ok()?;
        if let Some((receives, Receive { tag, .. })) = receive {
            let complete =
                |cq| packet.complete((segment, access), (receives, tag), cq, IBV_WC_SUCCESS);
            segment
                .at(responder.cq)
                .map_or(Err(NotAdded::Full), complete)
                .map_err(|_| give_up(length))
                .ok()?;
            let _ = access.guard.store(&record.requests.sequence, accepted.received().pack());
        }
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
    // SAFETY: the caller's promise covers the request's length, which for an atomic is 8.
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
#[inline]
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
