//! Extended polling.

use std::mem::MaybeUninit;

use ibvrs_abi::verbs::ibv_wc;
use ibvrs_core::{SpinGuard, WorkError};

use super::Cq;
use crate::context::Context;

/// Takes one completion at a time out of a CQ. It does not hold the queue's lock in between, because a
/// post takes that to add its completion, and programs post while they poll.
pub struct Poller<'a> {
    context: &'a Context,
    cq: &'a Cq,
    /// The current completion and its time.
    current: SpinGuard<'a, (ibv_wc, u64)>,
}

impl<'a> Poller<'a> {
    #[inline(always)]
    pub(crate) fn start(context: &'a Context, cq: &'a Cq) -> Result<Option<Self>, WorkError> {
        let mut poller = Self { context, cq, current: cq.current.lock() };
        Ok(ibvrs_core::Poller::advance(&mut poller)?.then_some(poller))
    }
}

impl ibvrs_core::Poller for Poller<'_> {
    #[inline(always)]
    fn current(&self) -> ibv_wc {
        self.current.0
    }

    #[inline(always)]
    fn timestamp(&self) -> u64 {
        self.current.1
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn advance(&mut self) -> Result<bool, WorkError> {
        let (wc, time) = &mut *self.current;
        // SAFETY: the types have one layout, and a poll writes only whole completions.
        let out = unsafe { &mut *std::ptr::from_mut(wc).cast::<[MaybeUninit<ibv_wc>; 1]>() };
        Ok(self.cq.poll(self.context, out, |stamp| *time = stamp)? == 1)
    }
}
