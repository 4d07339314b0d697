//! Turning what the device reports into [`Completion`]s.
//!
//! A poll is inlined into its caller only as far as it serves a plain request that has succeeded. All else
//! is one call away, and leaves its completion in the reader: returning it would force the inlined part to
//! build its own in memory too, whole.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ibvrs_abi::verbs::ibv_wc;
use ibvrs_core::WorkError;

use super::{Completion, Shared};
use crate::{
    Buffer, Error, Result,
    backend::{self, BATCH, Batch, Handle},
    in_flight::{self, KeepAlive, Retired},
};

const CALL: &str = "poll CQ";

/// The one that polls a CQ. Dropping it drops the completions that are there, so that an SRQ gets its
/// slots back.
///
/// Every id in the CQ names a slot of a live in-flight table: each queue that completes here has a
/// [`CqReservation`](super::CqReservation).
pub struct Reader {
    pub shared: Arc<Shared>,
    object: Handle<dyn backend::Cq>,
    /// It came from a box. Those of its completions from `at` to `limit` are initialised, and have not been
    /// returned.
    batch: NonNull<Batch>,
    at: *const ibv_wc,
    /// Null while the inlined part is to do nothing, and `end` stands in. Otherwise that is out of date.
    limit: *const ibv_wc,
    end: *const ibv_wc,
    staged: Option<Completion>,
    /// What a scope has polled, and is not its own.
    backlog: VecDeque<Completion>,
    /// Why it is not to be polled again: a poll could write memory that is no longer the device's.
    fault: Option<Error>,
    /// What was retained for destroyed queues whose last completions are in the batch.
    last_needed: Vec<KeepAlive>,
}

// SAFETY: the pointers are into its own box.
unsafe impl Send for Reader {}
// SAFETY: a shared reference follows none of them.
unsafe impl Sync for Reader {}

impl Reader {
    pub fn new(shared: Arc<Shared>) -> Self {
        let batch =
            Batch { completions: [MaybeUninit::uninit(); BATCH], stamps: [0; BATCH], error: None };
        let batch = NonNull::from(Box::leak(Box::new(batch)));
        let (at, object) = (batch.as_ptr().cast_const().cast(), shared.object.clone().into());
        let (staged, backlog, fault, last_needed) = Default::default();
        let limit = ptr::null();
        Self { shared, object, batch, at, end: at, limit, staged, backlog, fault, last_needed }
    }

    /// The next completion. With `spare`, those of unsignalled requests give way to their buffers there.
    #[inline(always)]
    pub fn next(&mut self, spare: Option<&mut Vec<Buffer>>) -> Result<Option<Completion>> {
        'inlined: {
            if self.at >= self.limit {
                if self.at != self.limit || self.shared.has_retained.load(Relaxed) {
                    break 'inlined;
                }
                // SAFETY: the batch is ours, and all of it has been returned.
                let batch = unsafe { self.batch.as_mut() };
                let count = self.object.poll(batch);
                if count == 0 {
                    return batch
                        .error
                        .take_if(|_| true)
                        .map_or(Ok(None), |it| Err(Error::new(CALL, it)));
                }
                self.limit = self.start_batch(count);
            }
            // SAFETY: `at` is below `limit`. That completion has been polled here, and this type's invariant
            // keeps its table.
            unsafe {
                let wc = &*self.at;
                if let Some(entry) = in_flight::retire_plain(wc) {
                    self.at = self.at.add(1);
                    return Ok(Some(Completion::plain(wc, entry)));
                }
            }
        }
        std::hint::cold_path();
        self.stage(spare)?;
        Ok(self.staged.take())
    }

    #[inline(never)]
    fn stage(&mut self, spare: Option<&mut Vec<Buffer>>) -> Result<()> {
        if !self.backlog.is_empty() {
            self.staged = self.backlog.pop_front();
            return Ok(());
        }
        self.check_fault()?;
        self.suspend();
        self.staged = self.take(spare).map_err(Error::of(CALL))?;
        if !self.shared.has_timestamps {
            self.limit = self.end;
        }
        Ok(())
    }

    /// The next completion that is not in the backlog.
    pub fn next_of_device(&mut self) -> Result<Option<Completion>> {
        self.suspend();
        self.take(None).map_err(Error::of(CALL))
    }

    /// Keeps a completion that [`next_of_device`](Self::next_of_device) has just returned, for
    /// [`next`](Self::next).
    pub fn put_off(&mut self, completion: Completion) {
        self.backlog.push_back(completion);
    }

    /// Makes each poll fail from now on, once the backlog is empty.
    pub fn fail(&mut self, fault: Error) {
        self.suspend();
        self.fault = Some(fault);
    }

    pub fn check_fault(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// Takes over from the inlined part.
    #[inline(always)]
    fn suspend(&mut self) {
        if !self.limit.is_null() {
            (self.end, self.limit) = (self.limit, ptr::null());
        }
    }

    /// Returns its end.
    #[inline(always)]
    fn start_batch(&mut self, count: usize) -> *const ibv_wc {
        self.at = self.batch.as_ptr().cast();
        self.at.wrapping_add(count)
    }

    #[inline(always)]
    fn take(
        &mut self,
        mut spare: Option<&mut Vec<Buffer>>,
    ) -> Result<Option<Completion>, WorkError> {
        while self.at != self.end || self.refill()? {
            // SAFETY: `at` is within the batch, and below `end`. That completion has been polled here, and
            // this type's invariant keeps its table.
            let (wc, stamp, retired) = unsafe {
                let (wc, batch) = (&*self.at, self.batch.as_ptr());
                spare.iter_mut().for_each(|spare| in_flight::reclaim(wc, spare));
                let stamp = (*batch).stamps[self.at.offset_from_unsigned(batch.cast()) % BATCH];
                (wc, stamp, in_flight::retire(wc))
            };
            let completion = match retired {
                Retired::Earlier(entry) => return Ok(Some(Completion::plain(wc, entry))),
                Retired::Own(entry) => Some(Completion::reported(wc, entry)),
                Retired::Void => None,
            };
            self.at = self.at.wrapping_add(1);
            if let Some(mut completion) = completion {
                completion.stamp = stamp;
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Returns whether the device had any completion. A queue that was destroyed before a poll that emptied
    /// the CQ has nothing left in it.
    #[inline(never)]
    fn refill(&mut self) -> Result<bool, WorkError> {
        let retained = self.shared.has_retained.load(Relaxed).then(|| {
            self.last_needed.clear();
            self.shared.take_retained()
        });
        // SAFETY: the batch is ours, and all of it has been returned.
        let batch = unsafe { self.batch.as_mut() };
        let count = match self.shared.has_timestamps {
            true => self.object.poll_stamped(batch),
            false => self.object.poll(batch),
        };
        let polled = batch.error.take().map_or(Ok(count), Err);
        self.end = self.start_batch(count);
        if let Some(mut retained) = retained {
            match polled {
                Ok(0) => retained.clear(),
                // A poll for times also stops short at an error.
                Ok(1..BATCH) if !self.shared.has_timestamps => {
                    self.last_needed.append(&mut retained)
                }
                _ => {}
            }
            self.shared.return_retained(retained, !self.last_needed.is_empty());
        }
        polled.map(|count| count != 0)
    }

    /// Returns whether the CQ could be left to its queues.
    fn drain(&mut self) -> bool {
        // What a forked child took from the CQ, its parent would miss.
        while self.fault.is_none() && self.shared.generation == ibvrs_core::generation() {
            match self.next_of_device() {
                Ok(None) if self.shared.abandon() => return true,
                Ok(_) => {}
                Err(_) => break,
            }
        }
        false
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if !self.drain() {
            self.shared.close();
        }
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.batch.as_ptr()) });
    }
}
