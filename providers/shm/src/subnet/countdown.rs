//! Failing a request on demand.

use std::sync::atomic::{AtomicU32, Ordering::*};

use ibvrs_abi::verbs::ibv_wc_status;

use super::Port;

/// Only the requests of the ports that are marked count.
const AIMED: u32 = 1 << 7;

crate::shared_struct! {
    pub struct Countdown {
        /// How many more requests there are up to one that fails.
        left: AtomicU32,
        /// The QP whose requests count, or 0 for all, above [`AIMED`] and the status of the failure.
        victim: AtomicU32,
    }
}

impl Countdown {
    /// Makes the `nth` request from now, of this QP or of any, end with `status`.
    pub fn start(&self, nth: u32, qp: Option<u32>, is_aimed: bool, status: ibv_wc_status) {
        self.victim
            .store(qp.unwrap_or(0) << 8 | if is_aimed { AIMED } else { 0 } | status.0, SeqCst);
        self.left.store(nth, SeqCst);
    }

    /// Whether the requests of this QP count now.
    #[inline(always)]
    pub fn watches(&self, port: &Port, qp: u32) -> bool {
        self.left.load(SeqCst) != 0 && {
            let victim = self.victim.load(SeqCst);
            [0, qp].contains(&(victim >> 8)) && (victim & AIMED == 0 || port.is_counted())
        }
    }

    /// Counts one of those, and returns its status if it is the one to fail.
    pub fn count(&self) -> Option<ibv_wc_status> {
        let is_last = self.left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) == Ok(1);
        is_last.then(|| ibv_wc_status(self.victim.load(SeqCst) % AIMED))
    }
}
