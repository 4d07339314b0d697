//! An endpoint's regions and windows, by key.
//!
//! A key is an index above a tag of 8 bits, which changes each time the index is used. A region's
//! local and remote key are the same.

use std::{
    ops::Range,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Region;

use super::{Access, Segment};
use crate::{
    limits::{MAX_QP, QP_INDEX_BITS},
    os::{Evicted, Span},
};

// What a key's rights say besides the access flags.
/// It is a region's, and so good as a local key.
pub const LOCAL: ibv_access_flags = ibv_access_flags(1 << 16);
/// It is that of a window of type 2, which is for one QP.
pub const ONE_QP: ibv_access_flags = ibv_access_flags(1 << 17);
/// No other process can have registered the same memory.
pub const PRIVATE: ibv_access_flags = ibv_access_flags(1 << 18);

/// The heat of a region of which no more will be shared.
const SETTLED: u32 = i32::MIN.cast_unsigned();
/// What sharing one page costs.
const LEAST_HEAT: i32 = 200;

/// What a key stands for.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub pd: u32,
    /// With [`ONE_QP`], the index of that.
    pub qp: u32,
    /// The index of the region: its own, or the one that the window is bound to.
    pub region_index: u32,
    pub region: Region,
}

impl Grant {
    /// Whether it is that of a window of type 2 that is bound to this QP.
    #[inline(always)]
    pub fn is_for(&self, qp: u32) -> bool {
        self.region.access.contains(ONE_QP) && self.qp == qp % MAX_QP as u32
    }
}

crate::shared_struct! {
    #[repr(align(64))]
    pub struct KeyRecord {
        /// A hash of the key and the grant, or 0 once it is revoked. A record that is torn, or that a
        /// stray store has hit, would otherwise send a peer's writes to any address.
        pub(super) seal: AtomicU64,
        /// The PD above the access flags.
        rights: AtomicU64,
        iova: AtomicU64,
        start: AtomicU64,
        length: AtomicU64,
        /// The index of the region above that of the QP.
        binding: AtomicU32,
        /// The rest is for regions. This is about how many microseconds their system calls have taken,
        /// with a sign.
        heat: AtomicU32,
        /// Its pages: see [`Backing`](super::Backing).
        pub(super) shared: AtomicU64,
        pub(super) lost: AtomicU64,
    }
}

/// Odd multipliers, so that a change to any one word changes the sum.
#[inline(always)]
fn seal(key: u32, binding: u32, [rights, iova, start, length]: [u64; 4]) -> u64 {
    ((u64::from(binding) << 32 | u64::from(key)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .wrapping_add(rights.wrapping_mul(0xc2b2_ae3d_27d4_eb4f))
        .wrapping_add(start.wrapping_mul(0x1656_67b1_9e37_79f9))
        .wrapping_add(length.wrapping_mul(0xff51_afd7_ed55_8ccd))
        .wrapping_add(iova.wrapping_mul(0xd6e8_feb8_6659_fd93))
        .wrapping_add(0x2545_f491_4f6c_dd1d)
}

impl KeyRecord {
    /// Makes a key usable. Its index is not in use.
    pub fn publish(&self, key: u32, grant: &Grant) {
        let Grant { pd, qp, region_index, region: Region { start, length, iova, access } } = *grant;
        let binding = region_index << QP_INDEX_BITS | (qp % MAX_QP as u32);
        let words = [u64::from(pd) << 32 | u64::from(access.0), iova, start, length];
        self.words().into_iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
        self.binding.store(binding, Relaxed);
        self.heat.store(0, Relaxed);
        self.seal.store(seal(key, binding, words), SeqCst);
    }

    /// No new request can use the key after this.
    pub fn revoke(&self) {
        self.seal.store(0, SeqCst);
    }

    /// [`revoke`](Self::revoke), by a requester.
    pub fn revoke_as(&self, access: &Access<'_>) -> Result<(), Evicted> {
        access.guard.store(&self.seal, 0)
    }

    #[inline(always)]
    fn words(&self) -> [&AtomicU64; 4] {
        [&self.rights, &self.iova, &self.start, &self.length]
    }

    /// What `key` stands for, if it is this record's and is valid.
    #[inline(always)]
    pub fn grant(&self, key: u32) -> Option<Grant> {
        let (found, binding) = (self.seal.load(SeqCst), self.binding.load(Relaxed));
        let words @ [rights, iova, start, length] = self.words().map(|word| word.load(Relaxed));
        (found == seal(key, binding, words)).then_some(Grant {
            pd: (rights >> 32) as u32,
            qp: binding % MAX_QP as u32,
            region_index: binding >> QP_INDEX_BITS,
            region: Region { start, length, iova, access: ibv_access_flags(rights as u32) },
        })
    }

    /// The region's addresses in its owner.
    #[inline(always)]
    pub(super) fn bytes(&self) -> Range<usize> {
        let start = self.start.load(Relaxed) as usize;
        start..start.saturating_add(self.length.load(Relaxed) as usize)
    }

    /// Counts a copy through the kernel. Returns whether those have by now cost about as much as it
    /// would to share the region, and to make it private again in the end.
    pub fn warm(&self, bytes: usize) -> bool {
        let heat = self.heat.load(Relaxed);
        if heat == SETTLED {
            return false;
        }
        let heat = heat.cast_signed().saturating_add(1 + (bytes / (12 << 10)) as i32);
        let enough = LEAST_HEAT + (self.length.load(Relaxed) / 1024).min(1 << 30) as i32;
        // A count that a race loses only delays the sharing.
        self.heat.store(if heat >= enough { 0 } else { heat.cast_unsigned() }, Relaxed);
        heat >= enough
    }

    /// Puts the next try off, twice as long for each of the `refusals` before this one.
    pub fn cool(&self, refusals: u32) {
        self.heat.store((-LEAST_HEAT << refusals.min(16)).cast_unsigned(), Relaxed);
    }

    /// Whether no other process can have registered the region's memory.
    pub fn is_private(&self) -> bool {
        ibv_access_flags(self.rights.load(Relaxed) as u32).contains(PRIVATE)
    }

    /// Ends the counting.
    pub fn settle(&self) {
        self.heat.store(SETTLED, Relaxed);
    }
}

/// What an access needs of its keys.
#[derive(Clone, Copy)]
pub struct Need {
    pub pd: u32,
    /// The QP that the request has come to, which only a window cares about.
    pub qp: Option<u32>,
    pub access: ibv_access_flags,
}

impl Need {
    /// For the local keys of a request or a receive.
    #[inline(always)]
    pub fn local(pd: u32, writes: bool) -> Self {
        Self { pd, qp: None, access: if writes { LOCAL | IBV_ACCESS_LOCAL_WRITE } else { LOCAL } }
    }
}

/// Bytes that a key has been checked for.
#[derive(Clone, Copy)]
pub struct Registered<'a> {
    /// In their owner's address space.
    pub span: Span,
    pub grant: Grant,
    /// The record of their region.
    pub region: &'a KeyRecord,
}

impl Segment {
    /// Finds the bytes that a key and an address name, or says why they may not be touched. The answer
    /// holds while the caller does something that deregistration waits out.
    #[inline(always)]
    pub fn translate(
        &self,
        (key, address, length): (u32, u64, u64),
        need: Need,
    ) -> Result<Registered<'_>, &'static str> {
        const UNKNOWN: &str = "the key is not that of a region or a bound window";

        let record = self.key(key >> 8).ok_or(UNKNOWN)?.0;
        let grant = record.grant(key).ok_or(UNKNOWN)?;
        let (region, offset) = (grant.region, address.wrapping_sub(grant.region.iova));
        if grant.pd != need.pd {
            Err("the key is of another PD than the queue")
        } else if !region.access.contains(need.access) {
            Err("the key's access flags do not allow it")
        } else if region.access.contains(ONE_QP) && !need.qp.is_some_and(|qp| grant.is_for(qp)) {
            Err("the window is bound to another QP")
        } else if offset > region.length || length > region.length - offset {
            Err("the range is not inside the region or window")
        } else {
            let span = Span { address: (region.start + offset) as usize, length: length as usize };
            let region = match region.access.contains(LOCAL) {
                true => record,
                false => self.key(grant.region_index).ok_or(UNKNOWN)?.0,
            };
            Ok(Registered { span, grant, region })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::heap_for_tests;

    const NEED: Need = Need { pd: 7, qp: Some(5), access: IBV_ACCESS_REMOTE_READ };
    const REGION: Region = Region { start: 0x5000, length: 64, iova: 0x9000, access: NEED.access };

    fn publish(record: &KeyRecord, key: u32, region: Region) {
        record.publish(key, &Grant { pd: 7, qp: 5, region_index: 0, region });
    }

    #[test]
    fn exactly_the_ranges_inside_a_region_translate() {
        let (heap, mut random) = (heap_for_tests(), fastrand::Rng::with_seed(6));
        let record = heap.key_record(0).unwrap();
        for _ in 0..20_000 {
            let iova = [0, 0x9000, u64::MAX - 64][random.usize(..3)];
            publish(&record, 9, Region { iova, ..REGION });
            let addr = iova.wrapping_add_signed(random.i64(-70..70));
            let length = [random.u64(1..70), u64::MAX - random.u64(..70)][random.usize(..8) / 7];
            let inside = addr >= iova && u128::from(addr - iova) + u128::from(length) <= 64;
            let expected = inside.then(|| 0x5000 + (addr - iova) as usize);
            let found = heap.segment().translate((9, addr, length), NEED);
            assert_eq!(found.ok().map(|found| found.span.address), expected);
        }
    }

    #[test]
    fn only_the_current_key_with_its_pd_qp_and_rights_translates() {
        let heap = heap_for_tests();
        let works = |key, need| heap.segment().translate((key, 0x9000, 1), need).is_ok();
        let record = heap.key_record(0).unwrap();
        assert!(record.grant(0).is_none());
        publish(&record, 9, Region { access: NEED.access | ONE_QP, ..REGION });
        assert!(works(9, NEED) && (0..32).all(|bit| !works(9 ^ 1 << bit, NEED)));
        assert!(!works(9, Need { pd: 8, ..NEED }));
        assert!(!works(9, Need { qp: Some(6), ..NEED }) && !works(9, Need { qp: None, ..NEED }));
        assert!(!works(9, Need { access: IBV_ACCESS_REMOTE_WRITE, ..NEED }));
        assert!(!works(9, Need { access: LOCAL, ..NEED }));
        record.revoke();
        assert!(!works(9, NEED));
    }

    #[test]
    fn a_record_with_any_bit_changed_grants_nothing() {
        let record = heap_for_tests().key_record(0).unwrap();
        publish(&record, 9, REGION);
        for word in record.words().into_iter().chain([&record.seal]) {
            for bit in 0..64 {
                word.fetch_xor(1 << bit, Relaxed);
                assert!(record.grant(9).is_none());
                word.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
