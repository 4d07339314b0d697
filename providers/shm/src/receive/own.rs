//! The receive queue of a QP that has no SRQ. It completes in order, so tags follow ordinals.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::{Result, SpinGuard, SpinLock, WorkError, checked_length};

use super::ReceiveBlock;
use crate::{
    context::Context,
    shared::{Details, QpRecord, Receive, Receives, Shape},
};

/// A program that keeps its queue full would post to the very cache line that the requester reads next.
/// So at these depths the ring is twice as long as the queue.
const PADDED: RangeInclusive<u32> = 32..=1024;

pub struct OwnQueue {
    block: ReceiveBlock,
    pub shape: Shape,
    depth: u32,
    /// By tag: the `wr_id`, and how many SGEs there are.
    requests: Box<[(AtomicU64, AtomicU32)]>,
    /// Posters take turns by this, and those who complete by the CQ's lock.
    posting: SpinLock<()>,
    /// The ordinals after the last that is posted, and the last that is completed.
    posted: AtomicU32,
    completed: AtomicU32,
}

/// Receives that requesters cannot see yet.
pub struct Staged<'a> {
    queue: &'a OwnQueue,
    next: u32,
    _posting: SpinGuard<'a, ()>,
}

impl OwnQueue {
    pub fn new(context: &Context, depth: u32, max_sge: u32) -> Result<Self> {
        let room = if PADDED.contains(&depth) { depth + 1 } else { depth };
        let (block, shape) = ReceiveBlock::allocate(context, room, max_sge)?;
        let mut requests = crate::reserved(shape.depth() as usize)?;
        requests.resize_with(shape.depth() as usize, Default::default);
        let (posting, posted, completed) = Default::default();
        Ok(Self { block, shape, depth, requests: requests.into(), posting, posted, completed })
    }

    #[inline(always)]
    fn receives(&self) -> &Receives<'_> {
        self.block.borrow_dependent()
    }

    #[inline(always)]
    fn tag(&self, ordinal: u32) -> usize {
        ordinal as usize & (self.requests.len() - 1)
    }

    #[inline(always)]
    pub fn stage(&self) -> Staged<'_> {
        let _posting = self.posting.lock();
        Staged { queue: self, next: self.posted.load(Relaxed), _posting }
    }

    /// Completes the oldest receive if it has this tag, and returns its `wr_id`.
    #[inline(always)]
    pub fn finish(
        &self,
        record: &QpRecord,
        tag: u16,
        has_details: bool,
    ) -> Option<(u64, Option<Details>)> {
        let ordinal = self.completed.load(Relaxed);
        if self.tag(ordinal) != usize::from(tag) || ordinal == self.posted.load(Acquire) {
            return None;
        }
        let id = self.requests[self.tag(ordinal)].0.load(Relaxed);
        let details = has_details.then(|| self.receives().details(tag));
        self.receives().take_back(ordinal);
        record.receiving.completed.store(ordinal.wrapping_add(1), Release);
        self.completed.store(ordinal.wrapping_add(1), Release);
        Some((id, details))
    }

    /// Completes them all.
    pub fn drain(&self, mut take: impl FnMut(u64)) {
        let _posting = self.posting.lock();
        let (mut ordinal, end) = (self.completed.load(Relaxed), self.posted.load(Relaxed));
        while ordinal != end {
            take(self.requests[self.tag(ordinal)].0.load(Relaxed));
            ordinal = ordinal.wrapping_add(1);
        }
        self.completed.store(end, Release);
    }

    pub fn clear(&self) {
        let _posting = self.posting.lock();
        self.receives().clear();
        [&self.posted, &self.completed].iter().for_each(|count| count.store(0, Relaxed));
    }
}

impl Staged<'_> {
    #[inline(always)]
    pub fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let (queue, depth) = (self.queue, self.queue.depth);
        checked_length(sges, queue.shape.max_sge.into())?;
        if self.next.wrapping_sub(queue.completed.load(Acquire)) >= depth {
            return Err(WorkError::QueueFull(depth));
        }
        let tag = queue.tag(self.next);
        let request = &queue.requests[tag];
        request.0.store(id, Relaxed);
        request.1.store(sges.len() as u32, Relaxed);
        queue.receives().write(tag as u16, sges);
        self.next = self.next.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    pub fn commit(self) {
        let (queue, mut ordinal) = (self.queue, self.queue.posted.load(Relaxed));
        queue.posted.store(self.next, Release);
        while ordinal != self.next {
            let tag = queue.tag(ordinal);
            let sges = queue.requests[tag].1.load(Relaxed) as u8;
            queue.receives().post(ordinal, Receive { tag: tag as u16, sges });
            ordinal = ordinal.wrapping_add(1);
        }
    }
}
