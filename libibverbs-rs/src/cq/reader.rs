//! Turning what the device reports into [`Completion`]s.

use std::{
    mem::MaybeUninit,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ibvrs_abi::verbs::ibv_wc;
use ibvrs_core::WorkError;

use super::{Completion, Shared};
use crate::{
    backend::BATCH,
    ledger::{self, Keep, Redeemed},
};

/// The one that polls a CQ. Dropping it drops the completions that are there, so that an SRQ gets its
/// slots back.
///
/// Every id in the CQ is the ticket of a live ledger: each queue that completes here has a
/// [`Tenancy`](super::Tenancy).
pub struct Reader {
    pub shared: Arc<Shared>,
    /// Cleared once a poll could write memory that is no longer the device's.
    pub may_poll: bool,
    /// Those in `at..count` are initialised, and have not been returned.
    batch: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    at: usize,
    count: usize,
    /// Estates of which any completions that are left are in the batch.
    settled: Vec<Keep>,
}

impl Reader {
    pub fn new(shared: Arc<Shared>) -> Self {
        let batch = Box::new([MaybeUninit::uninit(); BATCH]);
        Self { shared, may_poll: true, batch, at: 0, count: 0, settled: Vec::new() }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Completion>, WorkError> {
        loop {
            if self.at == self.count {
                let count = match self.shared.has_estates.load(Relaxed) {
                    false => self.shared.object.poll(&mut self.batch)?,
                    true => self.refill_and_settle()?,
                };
                if count == 0 {
                    return Ok(None);
                }
                (self.at, self.count) = (0, count);
            }
            // SAFETY: `at` is below `count`, and the poll has filled that many.
            let wc = unsafe { self.batch.get_unchecked(self.at).assume_init_ref() };
            // SAFETY: it has been polled here, and this type's invariant keeps its ledger.
            match unsafe { ledger::redeem(wc) } {
                Redeemed::Own(entry) => {
                    self.at += 1;
                    return Ok(Some(Completion::reported(wc, entry)));
                }
                Redeemed::Raw(id) => {
                    self.at += 1;
                    return Ok(Some(Completion::raw(wc, id)));
                }
                Redeemed::Earlier(entry) => return Ok(Some(Completion::implied(wc, entry))),
                Redeemed::Void => self.at += 1,
            }
        }
    }

    /// A queue that was destroyed before a poll that emptied the CQ has nothing left in it.
    #[cold]
    fn refill_and_settle(&mut self) -> Result<usize, WorkError> {
        self.settled.clear();
        let mut estates = self.shared.take_estates();
        let polled = self.shared.object.poll(&mut self.batch);
        match polled {
            Ok(0) => estates.clear(),
            Ok(1..BATCH) => self.settled.append(&mut estates),
            _ => {}
        }
        self.shared.return_estates(estates, !self.settled.is_empty());
        polled
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // What a forked child took from the CQ, its parent would miss.
        while self.may_poll && self.shared.generation == ibvrs_core::generation() {
            match self.next() {
                Ok(None) if self.shared.abandon() => return,
                Ok(_) => {}
                Err(_) => break,
            }
        }
        self.shared.close();
    }
}
