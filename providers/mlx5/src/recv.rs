//! Receive queues: a QP's own, whose entries are used in order, and a shared one, whose entries are linked.

use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, QueueGuard, QueueLock, RecvBatch, Rejected, WorkError};
use ibvrs_uverbs::{Slots, mmio};

use crate::{
    memory::{Buffer, Record},
    srq::{self, Links},
    wqe::{Data, SEGMENT, write_buffers},
};

/// What the thread that posts shares with those that poll.
pub struct RecvRing {
    /// The first entry's list of buffers.
    start: NonNull<u8>,
    shift: u32,
    pub max_sge: u32,
    ids: Slots<AtomicU64>,
    /// For each entry of an SRQ, who has it. A QP's own queue has the counts below instead.
    pub owners: Option<Box<[AtomicU8]>>,
    posted: AtomicU32,
    retired: AtomicU32,
    _buffer: Arc<Buffer>,
}

// SAFETY: the pointer is into the buffer. An entry is written only while it is not outstanding, and read
// only while it is.
unsafe impl Send for RecvRing {}
// SAFETY: likewise.
unsafe impl Sync for RecvRing {}

impl RecvRing {
    /// # Safety
    ///
    /// The buffer starts with that many entries of that size. Both are powers of two, and there may be
    /// no entry only if nothing can be posted.
    pub unsafe fn new(buffer: Arc<Buffer>, entries: u32, size: usize, is_shared: bool) -> Self {
        let (link, entries) = (if is_shared { SEGMENT } else { 0 }, entries.max(1));
        Self {
            // SAFETY: the link is a part of the first entry.
            start: unsafe { buffer.start().add(link) },
            shift: size.ilog2(),
            max_sge: ((size - link) / SEGMENT) as u32,
            ids: Slots::new(entries, |_| 0.into()),
            owners: is_shared.then(|| (0..entries).map(|_| 0.into()).collect()),
            posted: 0.into(),
            retired: 0.into(),
            _buffer: buffer,
        }
    }

    /// The id and the buffers of the entry with this index, which wraps.
    #[inline(always)]
    pub fn entry(&self, index: u32) -> (&AtomicU64, NonNull<Data>) {
        let offset = (self.ids.wrap(index) as usize) << self.shift;
        // SAFETY: there is an entry for each id.
        (self.ids.at(index), unsafe { self.start.add(offset) }.cast())
    }

    /// Runs `read` if the entry that a CQE names is outstanding, and frees that entry if it gives a value.
    #[inline(always)]
    pub fn retire<T>(&self, index: u32, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let retired = self.retired.load(Relaxed);
        let owner = match &self.owners {
            Some(owners) => {
                Some(owners.get(index as usize).filter(|it| it.load(Acquire) == srq::POSTED)?)
            }
            None if self.ids.wrap(index ^ retired) != 0 => return None,
            None if retired == self.posted.load(Acquire) => return None,
            None => None,
        };
        let result = read()?;
        match owner {
            Some(owner) => owner.store(srq::FREE, Release),
            None => self.retired.store(retired.wrapping_add(1), Release),
        }
        Some(result)
    }
}

/// What only the thread that posts has.
pub struct RecvQueue {
    pub shared: Arc<RecvRing>,
    record: Arc<Record>,
    entries: u32,
    /// How many receives may be outstanding, which is none in RESET.
    room: u32,
    links: Option<Links>,
}

impl RecvQueue {
    pub fn new(
        shared: Arc<RecvRing>,
        record: Arc<Record>,
        entries: u32,
        links: Option<Links>,
    ) -> Self {
        Self { shared, record, entries, room: 0, links }
    }

    /// After RESET, no completion of this queue's is left.
    pub fn enter(&mut self, state: ibv_qp_state) {
        self.room = if state == IBV_QPS_RESET { 0 } else { self.entries };
        if state == IBV_QPS_RESET {
            self.shared.posted.store(0, Relaxed);
            self.shared.retired.store(0, Relaxed);
            self.record.set_first(0);
        }
    }

    #[cold]
    fn why_no_room(&self) -> WorkError {
        if self.room < self.entries {
            WorkError::State(IBV_QPS_RESET)
        } else {
            WorkError::QueueFull(self.room)
        }
    }
}

/// Receives that are in the ring, beyond what its doorbell record counts.
pub struct Recvs<'a> {
    queue: QueueGuard<'a, RecvQueue>,
    posted: u32,
    /// In an SRQ, the entry that is next.
    head: Option<u32>,
}

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub fn begin(queue: &'a QueueLock<RecvQueue>, is_shared: bool) -> Self {
        let queue = queue.lock();
        let head = is_shared.then(|| queue.links.as_ref().map_or(0, |links| links.head));
        Self { posted: queue.shared.posted.load(Relaxed), head, queue }
    }
}

impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let queue = &mut *self.queue;
        let ring = &*queue.shared;
        if sges.len() > ring.max_sge as usize {
            return Err(WorkError::TooManySges(ring.max_sge));
        }
        let index = match (&mut self.head, &mut queue.links) {
            (Some(head), Some(links)) => {
                let next = links.after(*head, ring).ok_or(WorkError::QueueFull(queue.entries))?;
                std::mem::replace(head, next)
            }
            _ if self.posted.wrapping_sub(ring.retired.load(Acquire)) >= queue.room => {
                return Err(queue.why_no_room());
            }
            _ => self.posted,
        };
        let (slot, buffers) = ring.entry(index);
        slot.store(id, Relaxed);
        // SAFETY: the entry is not outstanding, and has room for that many.
        unsafe { write_buffers(buffers, ring.max_sge, sges) };
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    /// The adapter reads the record when a message arrives, so there is no doorbell.
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        let queue = &mut *self.queue;
        if let (Some(head), Some(links)) = (self.head, &mut queue.links) {
            links.post_up_to(head, &queue.shared);
        }
        queue.shared.posted.store(self.posted, Release);
        mmio::before_publishing();
        queue.record.set_first(self.posted & 0xffff);
        Ok(())
    }
}
