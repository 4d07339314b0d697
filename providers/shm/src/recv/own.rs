//! The receive queue of a connected QP that has no SRQ.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_core::SpinLock;

use crate::shared::Inbox;

pub struct OwnQueue {
    pub(super) inbox: Inbox,
    /// The `wr_id` of each receive, which peers have no need of.
    ids: Box<[AtomicU64]>,
    /// Posters take turns by this.
    pub(super) posting: SpinLock<()>,
    pub(super) posted: AtomicU32,
}

impl OwnQueue {
    pub fn new(inbox: Inbox) -> Self {
        let ids = (0..inbox.shape().depth).map(|_| AtomicU64::new(0)).collect();
        Self { inbox, ids, posting: SpinLock::new(()), posted: 0.into() }
    }

    #[inline(always)]
    pub(super) fn posted(&self) -> u32 {
        self.posted.load(Acquire)
    }

    /// Empties the queue. The caller has the CQ's lock.
    pub(super) fn clear(&self) {
        let _posting = self.posting.lock();
        self.inbox.clear();
        self.posted.store(0, Relaxed);
    }

    #[inline(always)]
    pub(super) fn id(&self, ordinal: u32) -> &AtomicU64 {
        &self.ids[ordinal as usize & (self.ids.len() - 1)]
    }
}
