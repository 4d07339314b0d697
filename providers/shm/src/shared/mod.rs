//! An endpoint's segment: the memory that it shares with its peers, and the protocols on that.
//!
//! It is a file that grows with the endpoint's objects. The [`Header`] is at its start, and leads to
//! the records of QPs and keys, which lead to receive queues and CQs. A place is a number of cache
//! lines from the start.
//!
//! Whatever is read from a segment may be wrong. No index or length from it is used unchecked.

mod aliases;
mod backing;
mod completions;
mod fast_path;
mod handover;
mod index_set;
mod joins;
mod keys;
mod lanes;
mod lock;
mod packet;
mod qp;
mod receives;
mod refusal;
mod traffic;

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::ibv_event_type;

pub use self::{
    aliases::*, backing::*, completions::*, fast_path::*, handover::*, index_set::*, joins::*,
    keys::*, lanes::*, lock::*, packet::*, qp::*, receives::*, refusal::*, traffic::*,
};
use crate::{
    limits::{MAX_MR, MAX_QP},
    os::{Doorbell, Growing, LINE, Liveness, Part, Shared},
};

/// Records are allocated so many bytes at a time, and never freed. So a late store to one, by a
/// requester that was stopped, finds a record of the same kind.
pub const CHUNK: usize = 16 << 10;

crate::shared_struct! {
    pub struct Header {
        /// Names the endpoint's progress thread, while the device is open and the process alive.
        pub liveness: Liveness,
        pub identity: Identity,
        /// Held by an atomic on pages that are not shared. Requests that write wait for it.
        pub atomics: Lock,
        /// Wakes the progress thread, which then looks at the next four.
        pub doorbell: Doorbell,
        /// The QPs and SRQs that have work for it.
        pub attention: IndexSet,
        /// The slots of the endpoints that have handed it a request.
        pub requesters: IndexSet,
        /// One more than the indices of regions whose pages are worth sharing, or zeros.
        pub hot: [AtomicU32; 15],
        /// Whether it is to look for lanes whose holders have stopped.
        pub jammed: AtomicU32,
        /// Whether the process has ever had another endpoint beside it: see [`Aliases`].
        pub has_siblings: AtomicU32,
        /// The first of this endpoint's own [`Handover`]s.
        pub handovers: AtomicU32,
        /// The records of QPs and SRQs that are in use.
        pub existing: IndexSet,
        /// The counts of the QPs that are destroyed: of what they sent, and of what they received.
        pub departed: [Tally; 2],
        pub departed_traffic: Totals,
        /// Whether its port has taken its traffic over.
        pub is_retired: AtomicU32,
        pub refusal: Refusal,
        pub lanes: Lanes,
        /// Where each chunk of records is, or 0.
        pub qp_chunks: [AtomicU32; MAX_QP * size_of::<QpRecord>() / CHUNK],
        pub key_chunks: [AtomicU32; MAX_MR * size_of::<KeyRecord>() / CHUNK],
    }

    /// Written once, before the liveness word.
    pub struct Identity {
        pub id: AtomicU64,
        /// That of the fabric's file, which tells a folder that was deleted from one made anew.
        pub fabric: AtomicU64,
        pub pid_namespace: AtomicU64,
        pub process: AtomicU32,
        /// The number of its port in the fabric.
        pub port: AtomicU32,
        /// Whether it can look up the threads of its namespace.
        pub has_procfs: AtomicU32,
        /// Where its shareable pages are.
        pub locator: [AtomicU64; 4],
    }
}

impl Header {
    /// Has the progress thread look at a QP or an SRQ.
    #[inline(never)]
    pub fn call_attention(&self, number: u32) {
        self.attention.insert(number);
        self.doorbell.ring();
    }

    /// Has it raise an asynchronous event, after failing the QP if that is wanted.
    pub fn raise(&self, record: &QpRecord, number: u32, event: ibv_event_type, fails: bool) {
        record.settings.change(|status| status.with_event(event).failed_if(fails));
        self.call_attention(number);
    }
}

/// This endpoint's segment, or a peer's.
pub struct Segment {
    header: Part<Header>,
    memory: Arc<Growing>,
    catch_up: CatchUp,
}

/// Makes the mapping as long as the file is by now, if it can.
pub type CatchUp = Box<dyn Fn(&Growing) + Send + Sync>;

impl Segment {
    /// `None` if the file is too short to be one.
    pub fn new(memory: Arc<Growing>, catch_up: CatchUp) -> Option<Self> {
        let header = Part::of(&memory, |memory| memory.slice(0, 1)?.first())?;
        Some(Self { header, memory, catch_up })
    }

    /// `count` values at a place. The place 0 stands for none.
    #[inline(always)]
    pub fn slice<T: Shared>(&self, place: u32, count: u32) -> Option<&[T]> {
        match self.memory.slice(place, count) {
            _ if place == 0 => None,
            None => self.slice_of_new_part(place, count),
            found => found,
        }
    }

    #[cold]
    fn slice_of_new_part<T: Shared>(&self, place: u32, count: u32) -> Option<&[T]> {
        (self.catch_up)(&self.memory);
        self.memory.slice(place, count)
    }

    #[inline(always)]
    pub fn at<T: Shared>(&self, place: u32) -> Option<&T> {
        self.slice(place, 1)?.first()
    }

    /// The record of the QP or SRQ with this number or index, and its place.
    #[inline(always)]
    pub fn qp(&self, number: u32) -> Option<(&QpRecord, u32)> {
        self.record(&self.qp_chunks, number as usize % MAX_QP)
    }

    /// The record of the keys with this index, and its place.
    #[inline(always)]
    pub fn key(&self, index: u32) -> Option<(&KeyRecord, u32)> {
        self.record(&self.key_chunks, index as usize)
    }

    #[inline(always)]
    fn record<T: Shared>(&self, chunks: &[AtomicU32], index: usize) -> Option<(&T, u32)> {
        let (chunk, lines) = locate::<T>(index);
        let start = Some(chunks.get(chunk)?.load(Acquire)).filter(|&start| start != 0)?;
        let place = start.wrapping_add(lines);
        Some((self.at(place)?, place))
    }
}

/// The chunk that has the record with this index, and how many lines into it that is.
#[inline(always)]
pub fn locate<T>(index: usize) -> (usize, u32) {
    let offset = index * size_of::<T>();
    (offset / CHUNK, (offset % CHUNK / LINE) as u32)
}

impl Deref for Segment {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        &self.header
    }
}
