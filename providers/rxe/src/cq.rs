//! Completion queues.

use std::mem::MaybeUninit;

use ibvrs_abi::{kernel::rxe::rxe_create_cq_resp, verbs::*};
use ibvrs_core::{Result, SpinLock, WorkError};
use ibvrs_uverbs::{Context, Udata, Uverbs, refused};

use crate::{
    lost,
    ring::{Consumer, Ring},
};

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
        // Waiting for the lock is a call, for which every poll would otherwise save registers.
        #[cold]
        #[inline(never)]
        fn contended(ring: &SpinLock<Ring<ibv_wc>>, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
            ring.lock().consume(out, correct)
        }

        match self.ring.try_lock() {
            Some(mut ring) => ring.consume(out, correct),
            None => contended(&self.ring, out),
        }
    }

    #[inline(always)]
    pub(crate) fn start_poll(&self) -> Option<Poller<'_>> {
        Consumer::new(self.ring.lock()).map(Poller)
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

/// An extended poll.
pub struct Poller<'a>(Consumer<'a>);

impl ibvrs_core::Poller for Poller<'_> {
    #[inline(always)]
    fn current(&self) -> ibv_wc {
        let mut wc = self.0.read();
        correct(&mut wc);
        wc
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<bool, WorkError> {
        Ok(self.0.advance())
    }
}
