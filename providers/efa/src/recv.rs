//! Receive queues, in which a receive takes one descriptor for each of its buffers.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, QueueGuard, QueueLock, RecvBatch, Rejected, WorkError};
use ibvrs_uverbs::mmio;

use crate::{
    doorbell::{Doorbell, Mapped},
    ids::Ids,
};

const FIRST: u32 = 1 << 30;
const LAST: u32 = 1 << 31;

/// Every field is little-endian.
#[repr(C)]
pub struct Descriptor {
    address: u64,
    id: u16,
    length: u16,
    key_and_place: u32,
}

pub struct RecvQueue {
    pub ring: Mapped,
    pub doorbell: Doorbell,
    pub ids: Ids,
    pub descriptors: u32,
    max_sge: u32,
    state: ibv_qp_state,
    /// How many receives there have been, and how many descriptors.
    requests: u32,
    posted: u32,
}

impl RecvQueue {
    /// `ring` has room for `descriptors`, which is a power of two.
    pub fn new(
        (ring, doorbell): (Mapped, Doorbell),
        ids: Ids,
        descriptors: u32,
        max_sge: u32,
    ) -> Self {
        Self {
            ring,
            doorbell,
            ids,
            descriptors,
            max_sge,

            state: IBV_QPS_RESET,
            requests: 0,
            posted: 0,
        }
    }

    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        if state == IBV_QPS_RESET {
            (self.requests, self.posted) = (0, 0);
        }
        let is_open = ![IBV_QPS_RESET, IBV_QPS_ERR].contains(&state);
        self.ids.allow(u32::from(is_open) * self.descriptors / self.max_sge, self.requests);
    }

    #[cold]
    fn why_no_room(&self) -> WorkError {
        match self.ids.room() {
            0 => WorkError::State(self.state),
            room => WorkError::QueueFull(room),
        }
    }
}

/// Receives that are in the ring, beyond what its doorbell has been told.
pub struct Recvs<'a> {
    queue: QueueGuard<'a, RecvQueue>,
    requests: u32,
    posted: u32,
}

impl<'a> Recvs<'a> {
    #[inline(always)]
    pub fn begin(queue: &'a QueueLock<RecvQueue>) -> Self {
        let queue = queue.lock();
        Self { requests: queue.requests, posted: queue.posted, queue }
    }
}

impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let queue = &mut *self.queue;
        if sges.len() > queue.max_sge as usize {
            return Err(WorkError::TooManySges(queue.max_sge));
        }
        if !queue.ids.has_free(self.requests) {
            return Err(queue.why_no_room());
        }
        let id = queue.ids.take(self.requests, wr_id);
        let mut add = |sge: &ibv_sge, place: u32| {
            // No message is as long as the 16 bits allow.
            let length = sge.length.min(u16::MAX.into()) as u16;
            let descriptor = Descriptor {
                address: sge.addr,
                id: if place & FIRST != 0 { id } else { 0 },
                length,
                key_and_place: sge.lkey & 0xff_ffff | place,
            };
            // SAFETY: the ring has `max_sge` descriptors for each id, and the adapter takes them in order.
            unsafe {
                queue
                    .ring
                    .start()
                    .cast()
                    .add((self.posted & (queue.descriptors - 1)) as usize)
                    .write(descriptor)
            };
            self.posted = self.posted.wrapping_add(1);
        };
        match sges {
            [only] => add(only, FIRST | LAST),
            // The adapter cannot know of a receive that has no descriptor.
            [] => add(&ibv_sge::default(), FIRST | LAST),
            [first, middle @ .., last] => {
                add(first, FIRST);
                middle.iter().for_each(|sge| add(sge, 0));
                add(last, LAST);
            }
        }
        self.requests = self.requests.wrapping_add(1);
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        let queue = &mut *self.queue;
        if queue.posted != self.posted {
            (queue.requests, queue.posted) = (self.requests, self.posted);
            mmio::before_publishing();
            queue.doorbell.ring(self.posted & 0xffff);
        }
        Ok(())
    }
}
