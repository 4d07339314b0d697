//! A responder's segment, with one QP, one CQ and one region, as its owner would set them up.

use std::{
    ops::Range,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Region;
use ibvrs_loom::{
    model,
    os::{Growing, Poster},
    shared::*,
    sync::atomic::AtomicU64,
};

use crate::leak;

// Places, well past the header.
const QPS: u32 = 1000;
const KEYS: u32 = 1300;
const CQ: u32 = 1600;
const RING: RingPlace = RingPlace { place: 1610, bits: 2 };
const RECEIVES: Shape = Shape { place: 1620, bits: 1, max_sge: 1 };
pub const HANDOVER: u32 = 2000;

pub const QP: u32 = 1;
pub const KEY: u32 = 7;
pub static POSTERS: [Poster; 2] = [Poster::new(1), Poster::new(2)];

/// It serves every execution of a model, since its atomics are only names for loom's.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub segment: &'static Segment,
    /// The address of its registered page.
    pub page: usize,
}

#[repr(align(4096))]
struct Page(#[allow(dead_code, reason = "it is reached by its address")] [u8; 4096]);

impl Endpoint {
    pub fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 20).unwrap();
        let memory = Arc::new(Growing::new(file.as_fd()).unwrap());
        let page = Box::into_raw(Box::new(Page([0; 4096]))) as usize;
        Self { segment: leak(Segment::new(memory, Box::new(|_| ())).unwrap()), page }
    }

    pub fn lane(self, poster: usize) -> Access<'static> {
        self.segment.lanes.take(&mut 0, &POSTERS[poster], QP, WRITES).unwrap()
    }

    pub fn qp(self) -> &'static QpRecord {
        self.segment.qp(QP).unwrap().0
    }

    pub fn key(self) -> &'static KeyRecord {
        self.segment.at(KEYS).unwrap()
    }

    pub fn cq(self) -> Cq<'static> {
        Cq::of(self.segment, self.qp()).unwrap()
    }

    fn words(self, place: u32, count: u32) -> &'static [AtomicU64] {
        self.segment.slice(place, count).unwrap()
    }

    pub fn ring(self) -> Ring<'static> {
        Ring::new(self.words(RING.place, Ring::words(RING.bits)), RING.bits).unwrap()
    }

    pub fn receives(self) -> Receives<'static> {
        Receives::of(self.segment, RECEIVES).unwrap()
    }

    /// With room for so many completions.
    pub fn create_cq(self, room: u64) {
        self.ring().publish(0, room, &mut 0);
        self.segment.at::<CqRecord>(CQ).unwrap().ring.store(RING.pack(), Relaxed);
        self.segment.qp_chunks[0].store(QPS, Relaxed);
        self.qp().settings.cq.store(CQ, Relaxed);
    }

    /// An RC QP in RTS, whose peer is the QP 0, with a CQ.
    pub fn create_qp(self) {
        self.create_cq(3);
        let settings = &self.qp().settings;
        settings.kind.store(IBV_QPT_RC.0, Relaxed);
        settings.receives.store(RECEIVES.pack(), Relaxed);
        settings.access.store(u32::MAX, Relaxed);
        settings.max_dest_rd_atomic.store(1, Relaxed);
        settings.set_state(IBV_QPS_RTS);
    }

    /// Registers the page, as shared.
    pub fn register(self) {
        let (start, access) = (self.page as u64, ibv_access_flags(0xf) | LOCAL);
        let region = Region { start, iova: start, length: 4096, access };
        self.segment.key_chunks[0].store(KEYS, Relaxed);
        self.key().set_shared(0..1);
        self.key().publish(KEY, &Grant { pd: 0, qp: 0, region_index: 0, region });
    }

    /// The address of the buffer of the receive with this tag.
    pub fn buffer(self, tag: u16) -> usize {
        self.page + 64 * usize::from(tag)
    }

    pub fn post_receive(self, tag: u16) {
        self.receives()
            .write(tag, &[ibv_sge { addr: self.buffer(tag) as u64, length: 8, lkey: KEY }]);
        self.receives().post(tag.into(), Receive { tag, sges: 1 });
    }

    /// The first byte of a buffer, which no other thread may be writing.
    pub fn byte(self, tag: u16) -> u8 {
        model::reads(self.buffer(tag));
        // SAFETY: the page is never freed.
        unsafe { *(self.buffer(tag) as *const u8) }
    }

    /// Stores a byte in a buffer, as a requester does.
    pub fn place(self, access: &Access<'_>, tag: u16, byte: u8) -> bool {
        // SAFETY: the page is never freed.
        unsafe { access.guard.copy(&byte, self.buffer(tag) as *mut u8, 1) }.is_ok()
    }
}

impl Pages for Endpoint {
    fn window(&self, _: usize) -> Option<(Range<usize>, *mut u8)> {
        Some((self.page..self.page + 4096, self.page as *mut u8))
    }
}

pub fn entry(tag: u16, length: u16) -> Entry {
    Entry::new(QP, tag, Urgency::Ordinary, Some(length.into()))
}
