//! A member's regions and windows, by key.
//!
//! A key is an index above a tag of 8 bits, which changes each time the index is used. A region's
//! local and remote key are the same.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::*;
use ibvrs_core::Region;

use crate::{
    limits::{MAX_MR, MAX_SGE},
    os::{self, Span},
};

// What a key's rights say besides the access flags.
/// It is a region's, and so good as a local key.
pub const LOCAL: ibv_access_flags = ibv_access_flags(1 << 16);
/// Peers can map the pages that lie wholly inside its range.
pub const PAGES_SHARED: ibv_access_flags = ibv_access_flags(1 << 17);
/// They can map all of it.
pub const ALL_SHARED: ibv_access_flags = ibv_access_flags(1 << 18);

/// The buffers of one request, or of several that are copied together.
pub struct Places {
    pub spans: ArrayVec<Span, { 2 * MAX_SGE as usize }>,
    /// Whether peers can map them all.
    pub shared: bool,
    /// Whether any is paged on demand, and so may not be mapped at all.
    pub on_demand: bool,
}

impl Places {
    #[inline(always)]
    pub fn new() -> Self {
        Self { spans: ArrayVec::new(), shared: true, on_demand: false }
    }

    #[inline(always)]
    pub fn push(&mut self, place: Place) {
        self.spans.push(place.span);
        self.shared &= place.is_shared();
        self.on_demand |= place.grant.region.access.contains(IBV_ACCESS_ON_DEMAND);
    }

    /// For buffers in this process: pages in those that need it, so that a plain copy cannot fault.
    #[inline(always)]
    pub fn page_in(&self, writable: bool) -> Result<(), &'static str> {
        let present = |span: &Span| os::populate(span.address, span.length, writable).is_ok();
        match !self.on_demand || self.spans.iter().all(present) {
            true => Ok(()),
            false => Err("the range of an on-demand region is not mapped with these rights"),
        }
    }
}

/// A range that a key has been checked for.
#[derive(Clone, Copy)]
pub struct Place {
    pub span: Span,
    pub grant: Grant,
}

impl Place {
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        let (Region { start, length, access, .. }, Span { address, length: size }) =
            (self.grant.region, self.span);
        let in_whole_pages = || {
            let page = !(os::page_size() - 1);
            address & page >= start as usize && address + size <= (start + length) as usize & page
        };
        access.intersects(ALL_SHARED | PAGES_SHARED)
            && (access.contains(ALL_SHARED) || in_whole_pages())
    }
}

/// What a key stands for.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub pd: u32,
    /// The one QP that a window of type 2 is for, or 0.
    pub qp: u32,
    pub region: Region,
}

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
        qp: AtomicU32,
        iova: AtomicU64,
        start: AtomicU64,
        length: AtomicU64,
        /// A hash of the fields from `key` on. A record that is torn, or that a stray store has
        /// hit, would otherwise send a peer's writes to any address.
        seal: AtomicU64,
    }
}

#[inline(always)]
fn seal(key: u32, grant: &Grant) -> u64 {
    let Grant { pd, qp, region: Region { start, length, iova, access } } = *grant;
    let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    let (owner, rights) = (join(pd, key), join(qp, access.0));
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
    /// The QP that the request has come to, which only a window cares about.
    pub qp: u32,
    pub access: ibv_access_flags,
    pub standing: Standing,
}

impl Need {
    /// For the local keys of a request or a receive.
    #[inline(always)]
    pub fn local(pd: u32, access: ibv_access_flags, standing: Standing) -> Self {
        Self { pd, qp: 0, access: access | LOCAL, standing }
    }
}

impl Keys {
    /// The key for the next use of an index. `salt` chooses its first tag.
    pub fn fresh(&self, index: u32, salt: u32) -> u32 {
        let key = &self.records[index as usize].key;
        let last = match key.load(Relaxed) {
            0 => salt.wrapping_add(index.wrapping_mul(101)),
            key => key & 0xff,
        };
        // No tag is zero, so no key is.
        key.store(index << 8 | (last % 255 + 1), Relaxed);
        key.load(Relaxed)
    }

    /// Makes a key usable. Its index is not in use.
    pub fn publish(&self, key: u32, grant: &Grant) {
        let (record, region) = (&self.records[key as usize >> 8], grant.region);
        record.key.store(key, Relaxed);
        record.pd.store(grant.pd, Relaxed);
        record.qp.store(grant.qp, Relaxed);
        record.access.store(region.access.0, Relaxed);
        record.iova.store(region.iova, Relaxed);
        record.start.store(region.start, Relaxed);
        record.length.store(region.length, Relaxed);
        record.seal.store(seal(key, grant), Relaxed);
        self.set_standing(key >> 8, Standing::Valid);
    }

    pub fn set_standing(&self, index: u32, standing: Standing) {
        self.records[index as usize].standing.store(standing as u32, SeqCst);
    }

    /// What `key` stands for, if it has come at least as far as `standing`.
    #[inline(always)]
    pub fn grant(&self, key: u32, standing: Standing) -> Option<Grant> {
        let record = self.records.get(key as usize >> 8)?;
        if record.standing.load(SeqCst) < standing as u32 {
            return None;
        }
        let region = Region {
            start: record.start.load(Relaxed),
            length: record.length.load(Relaxed),
            iova: record.iova.load(Relaxed),
            access: ibv_access_flags(record.access.load(Relaxed)),
        };
        let grant = Grant { pd: record.pd.load(Relaxed), qp: record.qp.load(Relaxed), region };
        (record.seal.load(Relaxed) == seal(key, &grant)).then_some(grant)
    }

    /// Where `length` bytes at `address` are in their owner's address space, or why they may not be
    /// touched. The answer holds while the caller has a claim that deregistration waits for.
    #[inline(always)]
    pub fn translate(
        &self,
        key: u32,
        address: u64,
        length: u64,
        need: Need,
    ) -> Result<Place, &'static str> {
        let grant = self
            .grant(key, need.standing)
            .ok_or("the key is not that of a region or a bound window")?;
        let (region, offset) = (grant.region, address.wrapping_sub(grant.region.iova));
        if grant.pd != need.pd {
            Err("the key is of another PD than the queue")
        } else if !region.access.contains(need.access) {
            Err("the key's access flags do not allow it")
        } else if grant.qp != 0 && grant.qp != need.qp {
            Err("the window is bound to another QP")
        } else if offset > region.length || length > region.length - offset {
            Err("the range is not inside the region or window")
        } else {
            let span = Span { address: (region.start + offset) as usize, length: length as usize };
            Ok(Place { span, grant })
        }
    }

    /// Translates one buffer, if plain loads and stores of its owner can touch it.
    #[inline(always)]
    pub fn resident(&self, sge: ibv_sge, need: Need) -> Option<Place> {
        let place = self.translate(sge.lkey, sge.addr, sge.length.into(), need).ok();
        place.filter(|place| !place.grant.region.access.contains(IBV_ACCESS_ON_DEMAND))
    }

    /// Translates the first `length` bytes of a list onto `places`. Returns how many it lacks.
    #[inline(always)]
    pub fn translate_list(
        &self,
        sges: impl Iterator<Item = ibv_sge>,
        mut length: u32,
        need: Need,
        places: &mut Places,
    ) -> Result<u32, &'static str> {
        for sge in sges {
            let part = sge.length.min(length);
            // The key of no bytes is not looked at.
            if part != 0 {
                places.push(self.translate(sge.lkey, sge.addr, part.into(), need)?);
                length -= part;
            }
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Segment;

    const NEED: Need =
        Need { pd: 7, qp: 5, access: IBV_ACCESS_REMOTE_READ, standing: Standing::Valid };
    const REGION: Region = Region { start: 0x5000, length: 64, iova: 0x9000, access: NEED.access };

    fn publish(keys: &Keys, qp: u32, region: Region) -> u32 {
        let key = keys.fresh(0, 9);
        keys.publish(key, &Grant { pd: 7, qp, region });
        key
    }

    #[test]
    fn exactly_the_ranges_inside_a_region_translate() {
        let (segment, mut random) = (Segment::create().unwrap(), fastrand::Rng::with_seed(6));
        for _ in 0..20_000 {
            let iova = [0, 0x9000, u64::MAX - 64][random.usize(..3)];
            let key = publish(&segment.keys, 0, Region { iova, ..REGION });
            let addr = iova.wrapping_add_signed(random.i64(-70..70));
            let length = [random.u64(1..70), u64::MAX - random.u64(..70)][random.usize(..8) / 7];
            let inside = addr >= iova && u128::from(addr - iova) + u128::from(length) <= 64;
            let expected = inside.then(|| 0x5000 + (addr - iova) as usize);
            let place = segment.keys.translate(key, addr, length, NEED);
            assert_eq!(place.ok().map(|place| place.span.address), expected);
        }
    }

    #[test]
    fn only_the_current_key_with_its_pd_qp_and_rights_translates() {
        let segment = Segment::create().unwrap();
        let keys = &segment.keys;
        let works = |key, need| keys.translate(key, 0x9000, 1, need).is_ok();
        let (old, key) = (publish(keys, 5, REGION), publish(keys, 5, REGION));
        assert!(works(key, NEED) && !works(old, NEED) && !works(0, NEED));
        assert!((0..32).all(|bit| !works(key ^ 1 << bit, NEED)));
        assert!(!works(key, Need { pd: 8, ..NEED }) && !works(key, Need { qp: 6, ..NEED }));
        assert!(!works(key, Need { access: IBV_ACCESS_REMOTE_WRITE, ..NEED }));
        assert!(!works(key, Need { access: LOCAL, ..NEED }));

        let placing = Need { standing: Standing::Revoked, ..NEED };
        keys.set_standing(0, Standing::Revoked);
        assert!(!works(key, NEED) && works(key, placing));
        keys.set_standing(0, Standing::Gone);
        assert!(!works(key, placing));
    }

    #[test]
    fn only_whole_pages_of_a_remapped_region_are_shared() {
        let (segment, page) = (Segment::create().unwrap(), os::page_size() as u64);
        let (start, access) = (page + 100, NEED.access | PAGES_SHARED);
        let key =
            publish(&segment.keys, 0, Region { start, iova: start, length: 3 * page, access });
        let shared =
            |at, length| segment.keys.translate(key, at, length, NEED).unwrap().is_shared();
        assert!(shared(2 * page, 2 * page) && shared(4 * page - 1, 1));
        assert!(!shared(2 * page - 1, 2) && !shared(4 * page - 1, 2) && !shared(start, 1));
    }

    #[test]
    fn a_record_with_any_bit_changed_translates_nothing() {
        let segment = Segment::create().unwrap();
        let key = publish(&segment.keys, 0, REGION);
        let record = &segment.keys.records[0];
        for field in [&record.start, &record.length, &record.iova, &record.seal] {
            for bit in 0..64 {
                field.fetch_xor(1 << bit, Relaxed);
                assert!(segment.keys.translate(key, record.iova.load(Relaxed), 1, NEED).is_err());
                field.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
