//! Deciding that a fabric has ended, while others may be joining it.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const DOOMED: u64 = u64::MAX;

crate::shared_struct! {
    pub struct Joins {
        /// How many endpoints have joined, or [`DOOMED`].
        count: AtomicU64,
    }
}

impl Joins {
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// For an endpoint that has locked its slot. Returns `false` if the fabric is doomed.
    pub fn add(&self) -> bool {
        self.count.fetch_update(SeqCst, SeqCst, |count| count.checked_add(1)).is_ok()
    }

    /// Dooms a fabric that has had endpoints, unless a slot is locked. Returns whether it is doomed.
    ///
    /// One who locks a slot after that look either changes the count first, or finds the fabric doomed.
    pub fn doom_unless<E>(&self, is_locked: impl FnOnce() -> Result<bool, E>) -> Result<bool, E> {
        let count = self.count();
        let doom = || self.count.compare_exchange(count, DOOMED, SeqCst, SeqCst).is_ok();
        Ok(count == DOOMED || count != 0 && !is_locked()? && doom())
    }
}
