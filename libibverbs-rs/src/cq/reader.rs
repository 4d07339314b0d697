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
    ledger::{self, Keep, Redeemed, TICKET},
};

/// The one that polls a CQ.
///
/// Every id in the CQ with the bit [`TICKET`] is the ticket of a live ledger: each queue that
/// completes here has a [`Tenancy`](super::Tenancy).
pub struct Reader {
    pub shared: Arc<Shared>,
    /// Those in `at..count` are initialised, and have not been returned.
    batch: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    at: usize,
    count: usize,
    /// Estates of which any completions that are left are in the batch.
    settled: Vec<Keep>,
}

impl Reader {
    pub fn new(shared: Shared) -> Self {
        let batch = Box::new([MaybeUninit::uninit(); BATCH]);
        Self { shared: Arc::new(shared), batch, at: 0, count: 0, settled: Vec::new() }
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
            if wc.wr_id & TICKET == 0 {
                self.at += 1;
                return Ok(Some(Completion::raw(wc)));
            }
            // SAFETY: it has been polled here, and this type's invariant keeps its ledger.
            match unsafe { ledger::redeem(wc.wr_id) } {
                Redeemed::Own(entry) => {
                    self.at += 1;
                    return Ok(Some(Completion::reported(wc, entry)));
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
        self.shared.close();
    }
}
