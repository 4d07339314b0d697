//! A member's regions, by key.
//!
//! A key is a region's index above a tag of 8 bits, which changes each time the index is used. The
//! local and the remote key are the same.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::{ibv_access_flags, ibv_sge};
use ibvrs_core::Region;

use crate::{
    limits::{MAX_MR, MAX_SGE},
    os::Span,
};

/// The buffers of one request, or of several that are copied together.
pub type Spans = ArrayVec<Span, { 2 * MAX_SGE as usize }>;

/// How far a key has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Gone = 0,
    /// Being deregistered: good only for placing the messages that were accepted before.
    Revoked = 1,
    Valid = 2,
}

crate::shared_struct! {
    pub struct Keys {
        records: [KeyRecord; MAX_MR],
    }

    #[repr(align(64))]
    pub struct KeyRecord {
        standing: AtomicU32,
        key: AtomicU32,
        pd: AtomicU32,
        access: AtomicU32,
        iova: AtomicU64,
        start: AtomicU64,
        length: AtomicU64,
        /// A hash of the fields from `key` on. A record that is torn, or that a stray store has
        /// hit, would otherwise send a peer's writes to any address.
        seal: AtomicU64,
    }
}

#[inline(always)]
fn seal(key: u32, pd: u32, region: &Region) -> u64 {
    let Region { start, length, iova, access } = *region;
    let (owner, rights) = (u64::from(key) << 32 | u64::from(pd), u64::from(access.0));
    // Odd multipliers, so that a change to any one field changes the sum.
    (owner.wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .wrapping_add(rights.wrapping_mul(0xc2b2_ae3d_27d4_eb4f))
        .wrapping_add(start.wrapping_mul(0x1656_67b1_9e37_79f9))
        .wrapping_add(length.wrapping_mul(0xff51_afd7_ed55_8ccd))
        .wrapping_add(iova.wrapping_mul(0xd6e8_feb8_6659_fd93))
}

/// What an access needs of its keys.
#[derive(Clone, Copy)]
pub struct Need {
    pub pd: u32,
    pub access: ibv_access_flags,
    pub standing: Standing,
}

impl Keys {
    /// Makes a region usable, and returns its key. `salt` chooses the first tag of an index.
    pub fn publish(&self, index: u32, salt: u32, pd: u32, region: &Region) -> u32 {
        let record = &self.records[index as usize];
        let last = match record.key.load(Relaxed) {
            0 => salt.wrapping_add(index.wrapping_mul(101)),
            key => key & 0xff,
        };
        // No tag is zero, so no key is.
        let key = index << 8 | (last % 255 + 1);
        record.key.store(key, Relaxed);
        record.pd.store(pd, Relaxed);
        record.access.store(region.access.0, Relaxed);
        record.iova.store(region.iova, Relaxed);
        record.start.store(region.start, Relaxed);
        record.length.store(region.length, Relaxed);
        record.seal.store(seal(key, pd, region), Relaxed);
        self.set_standing(index, Standing::Valid);
        key
    }

    pub fn set_standing(&self, index: u32, standing: Standing) {
        self.records[index as usize].standing.store(standing as u32, SeqCst);
    }

    /// Where the bytes that `sge` names are in their owner's address space, or why they may not be
    /// touched. The answer holds while the caller has a claim that deregistration waits for.
    #[inline(always)]
    pub fn translate(&self, sge: &ibv_sge, need: Need) -> Result<Span, &'static str> {
        const UNKNOWN: &str = "the key is not that of a region";
        let record = self.records.get(sge.lkey as usize >> 8).ok_or(UNKNOWN)?;
        if record.standing.load(SeqCst) < need.standing as u32 {
            return Err(UNKNOWN);
        }
        let pd = record.pd.load(Relaxed);
        let region = Region {
            start: record.start.load(Relaxed),
            length: record.length.load(Relaxed),
            iova: record.iova.load(Relaxed),
            access: ibv_access_flags(record.access.load(Relaxed)),
        };
        let offset = sge.addr.wrapping_sub(region.iova);
        if record.seal.load(Relaxed) != seal(sge.lkey, pd, &region) {
            Err(UNKNOWN)
        } else if pd != need.pd {
            Err("the region is in another PD than the QP")
        } else if !region.access.contains(need.access) {
            Err("the region's access flags do not allow it")
        } else if offset > region.length || u64::from(sge.length) > region.length - offset {
            Err("the range is not inside the region")
        } else {
            Ok(Span { address: (region.start + offset) as usize, length: sge.length as usize })
        }
    }

    /// Translates the first `length` bytes of a list onto `spans`. Returns how many it lacks.
    #[inline(always)]
    pub fn translate_list(
        &self,
        sges: impl Iterator<Item = ibv_sge>,
        mut length: u32,
        need: Need,
        spans: &mut Spans,
    ) -> Result<u32, &'static str> {
        for mut sge in sges {
            sge.length = sge.length.min(length);
            // The key of no bytes is not looked at.
            if sge.length != 0 {
                spans.push(self.translate(&sge, need)?);
                length -= sge.length;
            }
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use ibvrs_abi::verbs::*;

    use super::*;
    use crate::shared::Segment;

    const NEED: Need = Need { pd: 7, access: IBV_ACCESS_REMOTE_READ, standing: Standing::Valid };
    const REGION: Region = Region { start: 0x5000, length: 64, iova: 0x9000, access: NEED.access };

    #[test]
    fn exactly_the_ranges_inside_a_region_translate() {
        let (segment, mut random) = (Segment::create().unwrap(), fastrand::Rng::with_seed(6));
        for _ in 0..20_000 {
            let iova = [0, 0x9000, u64::MAX - 64][random.usize(..3)];
            let lkey = segment.keys.publish(3, 0, 7, &Region { iova, ..REGION });
            let addr = iova.wrapping_add_signed(random.i64(-70..70));
            let length = [random.u32(1..70), u32::MAX - random.u32(..70)][random.usize(..8) / 7];
            let inside = addr >= iova && u128::from(addr - iova) + u128::from(length) <= 64;
            let expected = inside.then(|| 0x5000 + (addr - iova) as usize);
            let span = segment.keys.translate(&ibv_sge { addr, length, lkey }, NEED);
            assert_eq!(span.ok().map(|span| span.address), expected);
        }
    }

    #[test]
    fn only_the_current_key_with_its_pd_and_rights_translates() {
        let segment = Segment::create().unwrap();
        let keys = &segment.keys;
        let works =
            |lkey, need| keys.translate(&ibv_sge { addr: 0x9000, length: 1, lkey }, need).is_ok();
        let (old, key) = (keys.publish(0, 9, 7, &REGION), keys.publish(0, 9, 7, &REGION));
        assert!(works(key, NEED) && !works(old, NEED) && !works(0, NEED));
        assert!((0..32).all(|bit| !works(key ^ 1 << bit, NEED)));
        assert!(!works(key, Need { pd: 8, ..NEED }));
        assert!(!works(key, Need { access: IBV_ACCESS_REMOTE_WRITE, ..NEED }));

        let placing = Need { standing: Standing::Revoked, ..NEED };
        keys.set_standing(0, Standing::Revoked);
        assert!(!works(key, NEED) && works(key, placing));
        keys.set_standing(0, Standing::Gone);
        assert!(!works(key, placing));
    }

    #[test]
    fn a_record_with_any_bit_changed_translates_nothing() {
        let segment = Segment::create().unwrap();
        let lkey = segment.keys.publish(0, 0, 7, &REGION);
        let record = &segment.keys.records[0];
        for field in [&record.start, &record.length, &record.iova, &record.seal] {
            for bit in 0..64 {
                field.fetch_xor(1 << bit, Relaxed);
                let sge = ibv_sge { addr: record.iova.load(Relaxed), length: 1, lkey };
                assert!(segment.keys.translate(&sge, NEED).is_err());
                field.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
