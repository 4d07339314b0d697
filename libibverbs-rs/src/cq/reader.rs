//! Turning what the device reports into [`Completion`]s.

use std::{
    mem::MaybeUninit,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_abi::verbs::ibv_wc;
use ibvrs_core::{Errno, WorkError, lock};

use super::{Completion, CompletionChannel};
use crate::{
    QueueId, backend,
    error::note,
    ledger::{self, Ledger, Redeemed, TICKET},
};

/// How many completions are taken from the device at once.
const BATCH: usize = 16;

/// A CQ, as its reader and its queues share it.
pub struct Shared {
    pub object: Box<dyn backend::Cq>,
    pub id: QueueId,
    pub channel: CompletionChannel,
    /// The ledgers of destroyed queues, of which completions may still be in the CQ.
    estates: Mutex<Vec<Arc<Ledger>>>,
    /// Whether there are any, here or with the reader.
    has_estates: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = note("destroy CQ", self.object.destroy());
    }
}

/// Disposes of the ledger of a queue that completes on `cq`, once destroying the queue was tried.
pub fn bequeath(ledger: &Arc<Ledger>, cq: Option<&Shared>, destroyed: &ibvrs_core::Result<()>) {
    match destroyed {
        Ok(()) => {}
        Err(error) if error.errno() == Errno::EIO => ledger.abandon(),
        // The queue may go on working for ever.
        Err(_) => std::mem::forget(ledger.clone()),
    }
    if let Some(cq) = cq {
        let mut estates = lock(&cq.estates);
        estates.push(ledger.clone());
        cq.has_estates.store(true, Relaxed);
    }
}

/// The one that polls a CQ.
///
/// Every id in the CQ with the bit [`TICKET`] is the ticket of a live ledger: each queue that
/// completes here keeps its ledger until it has been destroyed and [bequeathed](bequeath) it.
pub struct Reader {
    pub shared: Arc<Shared>,
    /// Those in `at..count` are initialised, and have not been returned.
    batch: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    at: usize,
    count: usize,
    /// Estates of which any completions that are left are in the batch.
    settled: Vec<Arc<Ledger>>,
}

impl Reader {
    pub fn new(object: Box<dyn backend::Cq>, id: QueueId, channel: CompletionChannel) -> Self {
        let (estates, has_estates) = Default::default();
        let shared = Arc::new(Shared { object, id, channel, estates, has_estates });
        let batch = Box::new([MaybeUninit::uninit(); BATCH]);
        Self { shared, batch, at: 0, count: 0, settled: Vec::new() }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Completion>, WorkError> {
        loop {
            if self.at == self.count {
                let count = match self.shared.has_estates.load(Relaxed) {
                    false => self.shared.object.poll(&mut *self.batch)?,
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
        let mut estates = std::mem::take(&mut *lock(&self.shared.estates));
        let polled = self.shared.object.poll(&mut *self.batch);
        match polled {
            Ok(0) => estates.clear(),
            Ok(1..BATCH) => self.settled.append(&mut estates),
            _ => {}
        }
        let mut waiting = lock(&self.shared.estates);
        waiting.append(&mut estates);
        self.shared.has_estates.store(!waiting.is_empty() || !self.settled.is_empty(), Relaxed);
        polled
    }
}
