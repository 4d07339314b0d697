//! Completion queues.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::{kernel::rxe::rxe_create_cq_resp, verbs::*};
use ibvrs_core::{Result, SpinLock};
use ibvrs_uverbs::{Context, Udata, Uverbs, refused};

use crate::{lost, ring::Ring};

/// A ring of completions, which have the layout of `ibv_wc`.
#[derive(Debug)]
pub struct Completions {
    ring: SpinLock<Ring<ibv_wc>>,
}

impl Completions {
    pub(crate) fn map(uverbs: &Uverbs, reply: &rxe_create_cq_resp) -> Result<Self> {
        Ok(Self { ring: Ring::map(uverbs, &reply.mi, 0)?.into() })
    }

    /// The kernel moves the entries to a new ring, so nobody may use the old one meanwhile.
    pub(crate) fn resize(&self, context: &Context, handle: u32, entries: u32) -> Result<u32> {
        let (mut ring, mut reply) = (self.ring.lock(), rxe_create_cq_resp::default());
        let granted = (context.uverbs.resize_cq(handle, entries, Udata::reply(&mut reply)))
            .map_err(|errno| context.inquiry().cq_not_resized(refused(errno), entries))?;
        *ring = Ring::map(&context.uverbs, &reply.mi, 0).map_err(lost)?;
        Ok(granted)
    }

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        self.ring.lock().consume(out, correct)
    }

    #[inline(always)]
    pub(crate) fn poll_many(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        self.ring.lock().consume_many(out, correct)
    }

    /// Keeps the lock, unless the ring is empty.
    #[inline(always)]
    pub(crate) fn start_poll(&self) -> Option<Cqe> {
        let ring = self.ring.lock();
        ring.peek(0).map(Cqe).inspect(|_| std::mem::forget(ring))
    }

    /// # Safety
    ///
    /// This thread has the lock that [`start_poll`](Self::start_poll) kept.
    #[inline(always)]
    pub(crate) unsafe fn next_poll(&self) -> Option<Cqe> {
        // SAFETY: this thread has the lock.
        let ring = unsafe { &mut *self.ring.data_ptr() };
        ring.peek(1).map(Cqe).inspect(|_| ring.pop())
    }

    /// # Safety
    ///
    /// As for [`next_poll`](Self::next_poll).
    #[inline(always)]
    pub(crate) unsafe fn end_poll(&self) {
        // SAFETY: this thread has the lock, and its guard is gone.
        unsafe {
            (*self.ring.data_ptr()).pop();
            self.ring.force_unlock();
        }
    }
}

/// The kernel reports an invalidation with its internal flag, which is another one here.
#[inline(always)]
fn correct(wc: &mut ibv_wc) {
    if wc.wc_flags.contains(IBV_WC_IP_CSUM_OK) {
        std::hint::cold_path();
        wc.wc_flags = (wc.wc_flags - IBV_WC_IP_CSUM_OK) | IBV_WC_WITH_INV;
    }
}

/// An entry of the ring.
#[derive(Clone, Copy)]
pub struct Cqe(NonNull<ibv_wc>);

impl ibvrs_core::Cqe for Cqe {
    #[inline(always)]
    unsafe fn read(self) -> ibv_wc {
        // SAFETY: the current entry is mapped and is ours, and any bytes are a valid `ibv_wc`.
        let mut wc = unsafe { self.0.read() };
        correct(&mut wc);
        wc
    }
}
