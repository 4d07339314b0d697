//! What requesters need to know of a QP, or of an SRQ, which has a record of the same kind.
//!
//! Each part has its own writers, and so its own cache line.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;

use super::{Access, GRH, Lock, Packet, Shape};
use crate::os::Evicted;

crate::shared_struct! {
    pub struct QpRecord {
        pub settings: Settings,
        pub requests: Requests,
        pub receiving: Receiving,
        pub sending: Sending,
    }

    /// Written by the owner, and seldom. A change of `status` publishes the others.
    #[repr(align(64))]
    pub struct Settings {
        /// A [`Status`]. Requesters change it too.
        status: AtomicU64,
        /// The [`Shape`] of its own receive queue, or 0.
        pub receives: AtomicU64,
        /// An `ibv_qp_type`, or [`SRQ`].
        pub kind: AtomicU32,
        /// Changes with each reset, which outdates the requests that have begun.
        pub generation: AtomicU32,
        /// The number of its SRQ, or 0.
        pub srq: AtomicU32,
        pub pd: AtomicU32,
        /// The place of the record of the CQ that its receives complete on.
        pub cq: AtomicU32,
        /// The number of the one QP that it takes requests from.
        pub peer: AtomicU32,
        /// The `ibv_access_flags` that it allows that QP.
        pub access: AtomicU32,
        pub min_rnr_timer: AtomicU32,
        pub max_dest_rd_atomic: AtomicU32,
        /// The path MTU, in bytes.
        pub mtu: AtomicU32,
        pub pkey_index: AtomicU32,
        /// What a packet must carry: a UD QP's Q_Key, or the path key of a connected QP's peer.
        pub key: AtomicU32,
    }

    /// Written by requesters.
    #[repr(align(64))]
    pub struct Requests {
        /// A [`Sequence`].
        pub sequence: AtomicU64,
        /// For the receive queue of a UD QP or an SRQ. Its note is a [`Cursor`](super::Cursor).
        pub lock: Lock,
        /// An SRQ's `srq_limit`, until it is reached. Then [`LIMIT_REACHED`], until the event is raised.
        pub limit: AtomicU64,
        /// The identity of its XRC domain, or 0.
        pub xrcd: AtomicU64,
        pub served: Served,
    }

    /// Counts the requests that have been carried out here.
    pub struct Served {
        pub requests: AtomicU64,
        pub placed_bytes: AtomicU64,
        /// Those of reads and atomics, which go back.
        pub fetched_bytes: AtomicU64,
    }

    /// Written by the owner as it takes the completions of receives.
    #[repr(align(64))]
    pub struct Receiving {
        /// The ordinal after the latest of them.
        pub completed: AtomicU32,
        pub tally: Tally,
    }

    /// Written by the owner as it sends.
    #[repr(align(64))]
    pub struct Sending {
        /// How many sends have left the send queue, by their own or a later completion's poll. It is
        /// here so that a completion needs no reference to its QP.
        pub retired: AtomicU32,
        pub tally: Tally,
        /// How many of its bytes were those of reads and atomics.
        pub fetched_bytes: AtomicU64,
    }

    /// Counts work requests. It has one writer at a time.
    pub struct Tally {
        pub done: AtomicU64,
        pub bytes: AtomicU64,
        /// Those that ended with an error of their own, and were not just flushed.
        pub errors: AtomicU64,
    }
}

/// The kind of an SRQ's record.
pub const SRQ: ibv_qp_type = ibv_qp_type(0x100);
pub const LIMIT_REACHED: u64 = 1 << 32;

/// From the lowest bit: 8 of an `ibv_qp_state`, 24 for the asynchronous events that the owner is to
/// raise, and a count of changes to the settings. While it stays the same, so do they.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status(u64);

impl Status {
    const EVENTS: u64 = 0xffff_ff00;

    #[inline(always)]
    pub fn state(self) -> ibv_qp_state {
        ibv_qp_state(self.0 as u8 as u32)
    }

    /// Whether it takes requests.
    #[inline(always)]
    pub fn is_ready(self) -> bool {
        matches!(self.state(), IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE)
    }

    /// With this state, and counted as a change.
    pub fn with_state(self, state: ibv_qp_state) -> Self {
        Self((self.0 & !0xff | u64::from(state.0)).wrapping_add(1 << 32))
    }

    /// In the error state if `fails`, unless it has been reset or destroyed.
    pub fn failed_if(self, fails: bool) -> Self {
        if fails && self.state() != IBV_QPS_RESET { self.with_state(IBV_QPS_ERR) } else { self }
    }

    pub fn with_event(self, event: ibv_event_type) -> Self {
        Self(self.0 | 1 << (8 + event.0) & Self::EVENTS)
    }

    pub fn without_events(self) -> Self {
        Self(self.0 & !Self::EVENTS)
    }

    pub fn events(self) -> impl Iterator<Item = ibv_event_type> {
        (0..24).filter(move |bit| self.0 >> (8 + bit) & 1 != 0).map(ibv_event_type)
    }
}

/// How far a connected QP's peer has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sequence {
    /// The packet sequence number that the next request must have.
    pub psn: u32,
    /// Whether any request has come.
    pub is_established: bool,
    /// The ordinal of the next receive of its own queue.
    pub receive: u32,
    /// Whether a request has begun on that receive, and [may have](super::Cursor::recover) consumed it.
    pub is_receiving: bool,
}

impl Sequence {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        let flags = u64::from(self.is_established) << 24 | u64::from(self.is_receiving) << 25;
        u64::from(self.receive) << 32 | flags | u64::from(self.psn)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        let (psn, receive) = (word as u32 % (1 << 24), (word >> 32) as u32);
        Self {
            psn,
            is_established: word >> 24 & 1 != 0,
            receive,
            is_receiving: word >> 25 & 1 != 0,
        }
    }

    /// After the completion of the receive.
    #[inline(always)]
    pub fn received(self) -> Self {
        Self { receive: self.receive.wrapping_add(1), is_receiving: false, ..self }
    }
}

impl Settings {
    #[inline(always)]
    pub fn kind(&self) -> ibv_qp_type {
        ibv_qp_type(self.kind.load(Relaxed))
    }

    #[inline(always)]
    pub fn shape(&self) -> Shape {
        Shape::unpack(self.receives.load(Acquire))
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        Status(self.status.load(SeqCst))
    }

    #[inline(always)]
    pub fn state(&self) -> ibv_qp_state {
        self.status().state()
    }

    /// Returns the status before the change.
    pub fn change(&self, to: impl Fn(Status) -> Status) -> Status {
        let before = self.status.fetch_update(SeqCst, SeqCst, |word| Some(to(Status(word)).0));
        Status(before.unwrap_or_else(|word| word))
    }

    /// [`change`](Self::change), by a requester.
    pub fn change_as(
        &self,
        access: &Access<'_>,
        to: impl Fn(Status) -> Status,
    ) -> Result<(), Evicted> {
        loop {
            let found = self.status();
            if access.guard.compare_and_swap(&self.status, found.0, to(found).0)? == found.0 {
                return Ok(());
            }
        }
    }

    pub fn set_state(&self, state: ibv_qp_state) {
        self.change(|status| status.with_state(state));
    }

    /// Changes the state if it is still `from`.
    pub fn change_state(&self, from: ibv_qp_state, to: ibv_qp_state) {
        self.change(|status| if status.state() == from { status.with_state(to) } else { status });
    }

    pub fn fail(&self) {
        self.change(|status| status.failed_if(true));
    }
}

impl Requests {
    #[inline(always)]
    pub fn sequence(&self) -> Sequence {
        Sequence::unpack(self.sequence.load(Acquire))
    }
}

impl QpRecord {
    /// Starts a new generation. Its state is RESET, and its requesters have been waited out.
    pub fn rewind(&self) {
        self.settings.change(Status::without_events);
        self.settings.generation.fetch_add(1, SeqCst);
        self.requests.sequence.store(0, Relaxed);
        self.requests.lock.reset();
        self.receiving.completed.store(0, Relaxed);
        self.sending.retired.store(0, Relaxed);
    }
}

#[inline(always)]
fn increase(count: &AtomicU64, by: u64) {
    count.store(count.load(Relaxed).wrapping_add(by), Relaxed);
}

impl Served {
    /// Only the requesters of an XRC SRQ get here side by side.
    #[inline(always)]
    pub fn count(&self, packet: &Packet) {
        let bytes = if packet.reads() { &self.fetched_bytes } else { &self.placed_bytes };
        let length = packet.length.saturating_sub(if packet.kind == IBV_QPT_UD { GRH } else { 0 });
        for (count, more) in [(&self.requests, 1), (bytes, length.into())] {
            match packet.kind {
                SRQ => _ = count.fetch_add(more, Relaxed),
                _ => increase(count, more),
            }
        }
    }

    /// The same for a connected QP.
    #[inline(always)]
    pub fn count_connected(&self, packet: &Packet) {
        self.count(&Packet { kind: IBV_QPT_RC, ..*packet });
    }
}

impl Sending {
    #[inline(always)]
    pub fn count(&self, status: ibv_wc_status, bytes: u32, is_fetched: bool) {
        if is_fetched && status == IBV_WC_SUCCESS {
            increase(&self.fetched_bytes, bytes.into());
        }
        self.tally.count(status, bytes);
    }
}

impl Tally {
    #[inline(always)]
    pub fn count(&self, status: ibv_wc_status, bytes: u32) {
        match status {
            IBV_WC_SUCCESS => {
                increase(&self.done, 1);
                increase(&self.bytes, bytes.into());
            }
            IBV_WC_WR_FLUSH_ERR => {}
            _ => increase(&self.errors, 1),
        }
    }

    /// Moves the counts to `total`.
    pub fn move_to(&self, total: &Self) {
        for (from, to) in
            [(&self.done, &total.done), (&self.bytes, &total.bytes), (&self.errors, &total.errors)]
        {
            to.fetch_add(from.swap(0, Relaxed), Relaxed);
        }
    }
}
