//! What a QP's peer needs to know of it. Each part has one writer at a time, and a cache line.

use std::sync::atomic::{AtomicU32, Ordering::*};

use ibvrs_abi::verbs::*;

use super::Claim;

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
        /// The `ibv_event_type` that the peer's request has earned the owner, plus one.
        pub fault: AtomicU32,
        /// Changes with each reset or destruction, which outdates all that a peer remembers.
        pub generation: AtomicU32,
        pub depth: AtomicU32,
        pub max_sge: AtomicU32,
        pub pd: AtomicU32,
        pub recv_cq: AtomicU32,
        /// The number of the one QP that it takes requests from.
        pub peer: AtomicU32,
        /// The `ibv_access_flags` that it allows that QP.
        pub access: AtomicU32,
        pub rnr_timer: AtomicU32,
        /// Whether the CQ's poll looks at the inbox without being told to.
        pub watched: AtomicU32,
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
    }

    /// Written by whoever copies messages from the inbox to their receives: mostly the owner.
    #[repr(align(64))]
    pub struct Placement {
        pub claim: Claim,
        /// How many messages are in place.
        pub messages: AtomicU32,
        /// How many bytes of the inbox's buffer that has freed.
        pub buffered: AtomicU32,
    }

    /// Only the owner's. It is here so that a completion finds it by the QP's number alone.
    #[repr(align(64))]
    pub struct Own {
        /// How many sends have left the send queue, by their own or a later completion's poll.
        pub retired: AtomicU32,
    }
}

impl Settings {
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
        matches!(self.state(), IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD)
    }

    /// Moves it to the error state, unless it was reset or destroyed meanwhile.
    pub fn fail(&self) {
        let fail = |state| (state != IBV_QPS_RESET.0).then_some(IBV_QPS_ERR.0);
        let _ = self.state.fetch_update(SeqCst, SeqCst, fail);
    }
}

impl QpRecord {
    /// Starts the counts again. Nobody is visiting or placing.
    pub fn rewind(&self) {
        let Self { arrivals, placement, own, settings } = self;
        let counts =
            [&arrivals.messages, &arrivals.buffered, &placement.messages, &placement.buffered];
        for word in counts.into_iter().chain([&own.retired, &settings.fault]) {
            word.store(0, Relaxed);
        }
        settings.generation.fetch_add(1, Relaxed);
    }
}
