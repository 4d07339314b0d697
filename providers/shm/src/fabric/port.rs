//! The state of the one port, which all endpoints share and `ibvrs fault` changes.
//!
//! All zeros is the port as it starts: up, with the fabric's GID and the P_Key 0xffff.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;

use crate::limits::TABLE_LENGTH;

const DOWN: u32 = 1;
const REMOVED: u32 = 2;
const TABLES_CHANGED: u32 = 4;
const COUNTING_DOWN: u32 = 8;

crate::shared_struct! {
    #[repr(align(64))]
    pub struct Port {
        /// While this is zero, a request has nothing more to check here.
        flags: AtomicU32,
        /// How often each of [`Change`] has happened.
        changes: [AtomicU32; 4],
        /// How many more requests there are up to one that fails.
        countdown: AtomicU32,
        /// The QP whose requests count, or 0 for all, above the status of the failure.
        victim: AtomicU32,
        /// The entries of both tables are kept as their difference from the first state.
        pkeys: [AtomicU32; TABLE_LENGTH],
        gids: [[AtomicU64; 2]; TABLE_LENGTH],
    }
}

/// What endpoints raise events for.
#[derive(Clone, Copy)]
pub enum Change {
    /// Down and up, by turns.
    Link,
    Gid,
    PKey,
    Removal,
}

impl Change {
    pub const ALL: [Self; 4] = [Self::Link, Self::Gid, Self::PKey, Self::Removal];

    /// The event for the change that follows `count` of its kind.
    pub fn event(self, count: u32) -> ibv_event_type {
        match self {
            Self::Link if count.is_multiple_of(2) => IBV_EVENT_PORT_ERR,
            Self::Link => IBV_EVENT_PORT_ACTIVE,
            Self::Gid => IBV_EVENT_GID_CHANGE,
            Self::PKey => IBV_EVENT_PKEY_CHANGE,
            Self::Removal => IBV_EVENT_DEVICE_FATAL,
        }
    }
}

impl Port {
    #[inline(always)]
    pub fn is_disturbed(&self) -> bool {
        self.flags.load(Relaxed) != 0
    }

    pub fn is_up(&self) -> bool {
        self.flags.load(SeqCst) & (DOWN | REMOVED) == 0
    }

    pub fn is_removed(&self) -> bool {
        self.flags.load(SeqCst) & REMOVED != 0
    }

    pub fn count(&self, change: Change) -> u32 {
        self.changes[change as usize].load(SeqCst)
    }

    fn note(&self, change: Change) {
        self.changes[change as usize].fetch_add(1, SeqCst);
    }

    pub fn set_link(&self, up: bool) {
        let before = if up {
            self.flags.fetch_and(!DOWN, SeqCst)
        } else {
            self.flags.fetch_or(DOWN, SeqCst)
        };
        if (before & DOWN == 0) != up {
            self.note(Change::Link);
        }
    }

    pub fn remove(&self) {
        if self.flags.fetch_or(REMOVED, SeqCst) & REMOVED == 0 {
            self.note(Change::Removal);
        }
    }

    /// Lets the device be opened again. Those who had it open before its removal stay without.
    pub fn restore(&self) {
        self.flags.fetch_and(!REMOVED, SeqCst);
    }

    /// An entry of the P_Key table. Zero is a hole.
    pub fn pkey(&self, index: u32) -> Option<u16> {
        Some(self.pkeys.get(index as usize)?.load(SeqCst) as u16 ^ first_pkey(index))
    }

    pub fn set_pkey(&self, index: u32, pkey: u16) {
        self.flags.fetch_or(TABLES_CHANGED, SeqCst);
        self.pkeys[index as usize].store((pkey ^ first_pkey(index)).into(), SeqCst);
        self.note(Change::PKey);
    }

    /// Whether QPs with these indices can talk: in one partition, of which one is a full member.
    pub fn share_a_partition(&self, ours: u32, theirs: u32) -> bool {
        let both = self.pkey(ours).zip(self.pkey(theirs));
        both.is_some_and(|(a, b)| a << 1 == b << 1 && a << 1 != 0 && (a | b) >> 15 == 1)
    }

    /// An entry of the GID table, whose first starts as `own`. Zero is a hole.
    pub fn gid(&self, index: u32, own: ibv_gid) -> Option<ibv_gid> {
        let [high, low] = self.gids.get(index as usize)?.each_ref().map(|half| half.load(SeqCst));
        let raw = (u128::from(high) << 64 | u128::from(low)) ^ first_gid(index, own);
        Some(ibv_gid { raw: raw.to_be_bytes() })
    }

    pub fn set_gid(&self, index: u32, gid: ibv_gid, own: ibv_gid) {
        self.flags.fetch_or(TABLES_CHANGED, SeqCst);
        let ([high, low], raw) =
            (&self.gids[index as usize], u128::from_be_bytes(gid.raw) ^ first_gid(index, own));
        high.store((raw >> 64) as u64, SeqCst);
        low.store(raw as u64, SeqCst);
        self.note(Change::Gid);
    }

    /// Whether the port takes packets for `gid`.
    pub fn has_gid(&self, gid: ibv_gid, own: ibv_gid) -> bool {
        gid.raw != [0; 16]
            && (0..).map_while(|index| self.gid(index, own)).any(|it| it.raw == gid.raw)
    }

    /// Makes the `nth` request from now, of this QP or of any, end with `status`.
    pub fn fail_request(&self, nth: u32, qp: Option<u32>, status: ibv_wc_status) {
        self.victim.store(qp.unwrap_or(0) << 8 | status.0, SeqCst);
        self.countdown.store(nth, SeqCst);
        self.flags.fetch_or(COUNTING_DOWN, SeqCst);
    }

    /// Counts a request, and returns its status if it is the one to fail.
    pub fn count_request(&self, qp: u32) -> Option<ibv_wc_status> {
        let victim = self.victim.load(SeqCst);
        let counts = |left: u32| left.checked_sub(1).filter(|_| [0, qp].contains(&(victim >> 8)));
        self.countdown.fetch_update(SeqCst, SeqCst, counts).ok().filter(|&left| left == 1)?;
        self.flags.fetch_and(!COUNTING_DOWN, SeqCst);
        if self.countdown.load(SeqCst) != 0 {
            self.flags.fetch_or(COUNTING_DOWN, SeqCst);
        }
        Some(ibv_wc_status(victim & 0xff))
    }
}

fn first_pkey(index: u32) -> u16 {
    if index == 0 { 0xffff } else { 0 }
}

fn first_gid(index: u32, own: ibv_gid) -> u128 {
    if index == 0 { u128::from_be_bytes(own.raw) } else { 0 }
}
