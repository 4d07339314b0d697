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
    in_flight::{self, KeepAlive, Retired},
};

/// The one that polls a CQ. Dropping it drops the completions that are there, so that an SRQ gets its
/// slots back.
///
/// Every id in the CQ names a slot of a live in-flight table: each queue that completes here has a
/// [`CqReservation`](super::CqReservation).
pub struct Reader {
    pub shared: Arc<Shared>,
    /// Cleared once a poll could write memory that is no longer the device's.
    pub may_poll: bool,
    /// Those in `at..count` are initialised, and have not been returned.
    batch: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    at: usize,
    count: usize,
    /// What was retained for destroyed queues whose last completions are in the batch.
    last_needed: Vec<KeepAlive>,
}

impl Reader {
    pub fn new(shared: Arc<Shared>) -> Self {
        let batch = Box::new([MaybeUninit::uninit(); BATCH]);
        Self { shared, may_poll: true, batch, at: 0, count: 0, last_needed: Vec::new() }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Completion>, WorkError> {
        loop {
            if self.at == self.count {
                let count = match self.shared.has_retained.load(Relaxed) {
                    false => self.shared.object.poll(&mut self.batch)?,
                    true => self.refill_and_release()?,
                };
                if count == 0 {
                    return Ok(None);
                }
                (self.at, self.count) = (0, count);
            }
            // SAFETY: `at` is below `count`, and the poll has filled that many.
            let wc = unsafe { self.batch.get_unchecked(self.at).assume_init_ref() };
            // SAFETY: it has been polled here, and this type's invariant keeps its table.
            match unsafe { in_flight::retire(wc) } {
                Retired::Own(entry) => {
                    self.at += 1;
                    return Ok(Some(Completion::reported(wc, entry)));
                }
                Retired::Raw(id) => {
                    self.at += 1;
                    return Ok(Some(Completion::raw(wc, id)));
                }
                Retired::Earlier(entry) => return Ok(Some(Completion::implied(wc, entry))),
                Retired::Void => self.at += 1,
            }
        }
    }

    /// A queue that was destroyed before a poll that emptied the CQ has nothing left in it.
    #[cold]
    fn refill_and_release(&mut self) -> Result<usize, WorkError> {
        self.last_needed.clear();
        let mut retained = self.shared.take_retained();
        let polled = self.shared.object.poll(&mut self.batch);
        match polled {
            Ok(0) => retained.clear(),
            Ok(1..BATCH) => self.last_needed.append(&mut retained),
            _ => {}
        }
        self.shared.return_retained(retained, !self.last_needed.is_empty());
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
