//! Extended polling, which takes one completion at a time out of a CQ.
//!
//! It does not hold the queue's lock in between, because a post takes that to add its completion, and
//! programs post while they poll.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::verbs::ibv_wc;
use ibvrs_core::WorkError;

use super::Cq;
use crate::context::Context;

/// The completion that a CQ has given up last, and its time.
#[derive(Clone, Copy)]
pub struct Cqe(NonNull<(ibv_wc, u64)>);

impl ibvrs_core::Cqe for Cqe {
    #[inline(always)]
    unsafe fn read(self) -> ibv_wc {
        // SAFETY: it is in the CQ, under the lock that the poll has.
        unsafe { self.0.as_ref() }.0
    }

    #[inline(always)]
    unsafe fn timestamp(self) -> u64 {
        // SAFETY: likewise.
        unsafe { self.0.as_ref() }.1
    }
}

impl Cq {
    /// Keeps the lock of the current completion, if it finds one.
    #[inline(always)]
    pub(crate) fn start_poll(&self, context: &Context) -> Result<Option<Cqe>, WorkError> {
        let current = self.current.lock();
        // SAFETY: this thread has the lock, and does not use its guard.
        Ok(unsafe { self.next_poll(context) }?.inspect(|_| std::mem::forget(current)))
    }

    /// # Safety
    ///
    /// This thread has the lock of the current completion.
    #[inline(always)]
    pub(crate) unsafe fn next_poll(&self, context: &Context) -> Result<Option<Cqe>, WorkError> {
        let current = self.current.data_ptr();
        // SAFETY: this thread has the lock. A poll writes only whole completions, so the first field
        // stays initialised.
        let (out, time) = unsafe {
            (&mut *(&raw mut (*current).0).cast::<[MaybeUninit<ibv_wc>; 1]>(), &mut (*current).1)
        };
        let count = self.poll(context, out, |stamp| *time = stamp)?;
        Ok(NonNull::new(current).filter(|_| count == 1).map(Cqe))
    }

    /// # Safety
    ///
    /// This thread has the lock that [`start_poll`](Self::start_poll) kept.
    #[inline(always)]
    pub(crate) unsafe fn end_poll(&self) {
        // SAFETY: this thread has the lock, and its guard is gone.
        unsafe { self.current.force_unlock() }
    }
}
