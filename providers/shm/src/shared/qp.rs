//! What peers need to know of a QP, or of an SRQ, which has a record of the same kind.
//!
//! Each part has one writer at a time, and a cache line.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_abi::verbs::*;

use super::{Claim, Mailbox, Shape};

crate::shared_struct! {
    pub struct QpRecord {
        pub settings: Settings,
        pub arrivals: Arrivals,
        pub placement: Placement,
        pub own: Own,
    }

    /// Written by the owner, and seldom.
    #[repr(align(64))]
    pub struct Settings {
        /// An `ibv_qp_state`. The peer may change it too, to the error state.
        state: AtomicU32,
        /// A bit for each `ibv_event_type` that the owner is to raise.
        pub events: AtomicU32,
        /// An `ibv_qp_type`, [`SRQ`], or 0 while the record is free.
        kind: AtomicU32,
        /// Changes with each reset or destruction, which outdates all that a peer remembers.
        pub generation: AtomicU32,
        depth: AtomicU32,
        max_sge: AtomicU32,
        /// The number of the record whose pool has its receives, or 0 if its inbox has.
        pub source: AtomicU32,
        pub pd: AtomicU32,
        pub recv_cq: AtomicU32,
        /// The number of the one QP that it takes requests from.
        pub peer: AtomicU32,
        /// The `ibv_access_flags` that it allows that QP.
        pub access: AtomicU32,
        pub rnr_timer: AtomicU32,
        /// Whether the CQ's poll looks at the inbox without being told to.
        pub watched: AtomicU32,
        /// Whether it is in the set that deregistration looks through.
        pub noted: AtomicU32,
        pub pkey_index: AtomicU32,
        pub qkey: AtomicU32,
    }

    /// Written by the peer, during a visit.
    #[repr(align(64))]
    pub struct Arrivals {
        /// Held while the peer reads this QP's settings, keys and receives and acts on them. Who
        /// takes any of those away changes it first, and then waits this out.
        pub visit: Claim,
        /// The packet sequence number that the next request must have.
        pub psn: AtomicU32,
        /// How many messages have been put in the inbox.
        pub messages: AtomicU32,
        /// How many bytes of the inbox's buffer they have used.
        pub buffered: AtomicU32,
        /// Whether a request has come while it was only ready to receive.
        pub established: AtomicU32,
        pub mailbox: Mailbox,
        /// As `visit`, for the many senders of an XRC SRQ, each of which takes any one.
        pub lanes: [Claim; 4],
    }

    /// Written by whoever copies messages from the inbox to their receives: mostly the owner.
    #[repr(align(64))]
    pub struct Placement {
        pub claim: Claim,
        /// How many messages are in place.
        pub messages: AtomicU32,
        /// How many bytes of the inbox's buffer that has freed.
        pub buffered: AtomicU32,
        /// How many messages have their completions, and so have left the inbox.
        pub completed: AtomicU32,
        pub received: Tally,
    }

    /// Written by the owner alone.
    #[repr(align(64))]
    pub struct Own {
        /// How many sends have left the send queue, by their own or a later completion's poll. It is
        /// here so that a completion finds it by the QP's number alone.
        pub retired: AtomicU32,
        pub sent: Tally,
        /// The identity of its XRC domain, or 0.
        pub xrcd: AtomicU64,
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

#[inline(always)]
fn increase(count: &AtomicU64, by: u64) {
    count.store(count.load(Relaxed).wrapping_add(by), Relaxed);
}

impl Tally {
    #[inline(always)]
    pub fn count(&self, status: ibv_wc_status, bytes: u32) {
        match status {
            IBV_WC_SUCCESS => self.add(1, bytes.into()),
            IBV_WC_WR_FLUSH_ERR => {}
            _ => increase(&self.errors, 1),
        }
    }

    /// Counts requests that have succeeded.
    #[inline(always)]
    pub fn add(&self, requests: u64, bytes: u64) {
        increase(&self.done, requests);
        increase(&self.bytes, bytes);
    }

    /// Moves the counts to `total`.
    pub fn hand_over(&self, total: &Self) {
        for (from, to) in
            [(&self.done, &total.done), (&self.bytes, &total.bytes), (&self.errors, &total.errors)]
        {
            to.fetch_add(from.swap(0, Relaxed), Relaxed);
        }
    }
}

impl Arrivals {
    /// The claims of all who may be at work on the owner's memory through this record.
    pub fn visits(&self) -> impl Iterator<Item = &Claim> {
        std::iter::once(&self.visit).chain(&self.lanes)
    }
}

impl Settings {
    #[inline(always)]
    pub fn kind(&self) -> ibv_qp_type {
        ibv_qp_type(self.kind.load(Relaxed))
    }

    pub fn shape(&self) -> Shape {
        Shape { depth: self.depth.load(Relaxed), max_sge: self.max_sge.load(Relaxed) }
    }

    /// Peers read these only after a change of state has published them.
    pub fn describe(&self, kind: ibv_qp_type, shape: Shape) {
        self.kind.store(kind.0, Relaxed);
        self.depth.store(shape.depth, Relaxed);
        self.max_sge.store(shape.max_sge, Relaxed);
    }

    #[inline(always)]
    pub fn state(&self) -> ibv_qp_state {
        ibv_qp_state(self.state.load(SeqCst))
    }

    pub fn set_state(&self, state: ibv_qp_state) {
        self.state.store(state.0, SeqCst);
    }

    /// Changes the state if it is still `from`.
    pub fn change_state(&self, from: ibv_qp_state, to: ibv_qp_state) -> bool {
        self.state.compare_exchange(from.0, to.0, SeqCst, SeqCst).is_ok()
    }

    /// Whether it takes requests.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        matches!(self.state(), IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE)
    }

    /// Moves it to the error state, unless it was reset or destroyed meanwhile.
    pub fn fail(&self) {
        let fail = |state| (state != IBV_QPS_RESET.0).then_some(IBV_QPS_ERR.0);
        let _ = self.state.fetch_update(SeqCst, SeqCst, fail);
    }
}

impl QpRecord {
    /// Starts a new generation, and returns the last one's letters. Nobody is visiting or placing.
    pub fn rewind(&self) -> u32 {
        let Self { arrivals, placement, own, settings } = self;
        let theirs =
            [&arrivals.messages, &arrivals.buffered, &arrivals.established, &settings.events];
        let ours = [&placement.messages, &placement.buffered, &placement.completed, &own.retired];
        theirs.into_iter().chain(ours).for_each(|word| word.store(0, Relaxed));
        arrivals.mailbox.renew(settings.generation.fetch_add(1, SeqCst).wrapping_add(1))
    }
}
