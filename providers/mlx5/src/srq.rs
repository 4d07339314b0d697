//! Shared receive queues.
//!
//! The adapter follows a link from each entry to the next, so the last of the chain is never posted.
//! Entries complete in any order and on any CQ. The thread that polls only marks one as free, and the one
//! that posts links it in again, so neither waits for the other.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::*},
};

use ibvrs_abi::{kernel::mlx5::*, verbs::*};
use ibvrs_core::{Cookie, Created, ParentDomain, QueueLock, Result, queue_lock, rules::at_most};
use ibvrs_uverbs::{Domain, Queue, SrqKind, refused};

use crate::{
    Mlx5,
    cq::{Completions, Cq},
    memory::{Buffer, Kind},
    qp::UserIndex,
    recv::{RecvQueue, RecvRing},
    wqe::SEGMENT,
};

/// Who has an entry: the chain, the adapter, or nobody.
const LINKED: u8 = 0;
pub const POSTED: u8 = 1;
pub const FREE: u8 = 2;

pub type Srq = Queue<SharedQueue>;

pub struct SharedQueue {
    pub queue: QueueLock<RecvQueue>,
    pub ring: Arc<RecvRing>,
    /// With XRC it completes on a CQ of its own, under a number of its own.
    xrc: Option<(Arc<Completions>, UserIndex)>,
    _domain: Option<Arc<ParentDomain>>,
}

/// The chain of entries that have not been posted.
pub struct Links {
    pub head: u32,
    tail: u32,
}

fn owners(ring: &RecvRing) -> &[AtomicU8] {
    ring.owners.as_deref().unwrap_or_default()
}

/// An entry's link is in the second pair of bytes of the segment before its buffers.
fn link(ring: &RecvRing, entry: u32) -> *mut u16 {
    ring.entry(entry).1.as_ptr().wrapping_byte_sub(SEGMENT - 2).cast()
}

impl Links {
    /// Chains all the entries of a new ring.
    pub fn new(ring: &RecvRing) -> Self {
        let mut links = Self { head: 0, tail: 0 };
        (1..owners(ring).len() as u32).for_each(|entry| links.append(entry, ring));
        links
    }

    #[inline(always)]
    fn append(&mut self, entry: u32, ring: &RecvRing) {
        owners(ring)[entry as usize].store(LINKED, Relaxed);
        // SAFETY: the adapter does not look at the last entry.
        unsafe { link(ring, self.tail).write((entry as u16).to_be()) };
        self.tail = entry;
    }

    /// The entry after this one of the chain. There is none if all the others are outstanding.
    #[inline(always)]
    pub fn after(&mut self, entry: u32, ring: &RecvRing) -> Option<u32> {
        if entry == self.tail {
            let owners = owners(ring);
            let next = (entry as usize + 1) & (owners.len() - 1);
            match owners[next].load(Acquire) {
                FREE => self.append(next as u32, ring),
                _ => self.append_a_run(ring)?,
            }
        }
        // SAFETY: only this thread writes links.
        Some(u16::from_be(unsafe { link(ring, entry).read() }).into())
    }

    /// The adapter reads ahead in entries that are next to each other.
    #[cold]
    fn append_a_run(&mut self, ring: &RecvRing) -> Option<()> {
        let (owners, tail) = (owners(ring), self.tail as usize);
        let is_free = |entry: &usize| owners[*entry].load(Acquire) == FREE;
        let first = (tail + 1..owners.len()).chain(0..tail).find(is_free)?;
        (first..owners.len()).take_while(is_free).for_each(|entry| self.append(entry as u32, ring));
        Some(())
    }

    /// Gives the adapter the entries before `head`.
    #[inline(always)]
    pub fn post_up_to(&mut self, head: u32, ring: &RecvRing) {
        while self.head != head {
            owners(ring)[self.head as usize].store(POSTED, Release);
            // SAFETY: only this thread writes links.
            self.head = u16::from_be(unsafe { link(ring, self.head).read() }).into();
        }
    }
}

impl Mlx5 {
    /// `xrc` has the handle of a domain.
    pub(crate) fn new_srq(
        &self,
        (pd, attr, cookie): (&Domain, &ibv_srq_attr, Cookie),
        xrc: Option<(u32, &Cq)>,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        // A link has 16 bits, and takes the room of one buffer.
        at_most("max_wr", attr.max_wr, self.limits.max_srq_recv_wr.min(1 << 16).saturating_sub(1))?;
        at_most(
            "max_sge",
            attr.max_sge,
            (u32::from(self.limits.max_rq_desc_sz) / SEGMENT as u32).saturating_sub(1),
        )?;
        let entries = (attr.max_wr.max(1) + 1).next_power_of_two();
        let size = (SEGMENT * (1 + attr.max_sge.max(1) as usize)).next_power_of_two();
        let (buffer, record) = (
            Arc::new(Buffer::for_ring(entries as usize * size, Kind::Srq, pd.parent())?),
            Arc::new(self.records.take()?),
        );
        let index = xrc.map(|_| self.user_indices.take()).transpose()?;
        let request = mlx5_ib_create_srq {
            buf_addr: buffer.address(),
            db_addr: record.address(),
            uidx: index.as_ref().map_or(0, UserIndex::get),
            ..Default::default()
        };
        // SAFETY: the buffer has just been given that size.
        let ring = Arc::new(unsafe { RecvRing::new(buffer, entries, size, true) });
        let queue = RecvQueue::new(ring.clone(), record, entries - 1, Some(Links::new(&ring)));
        let attr = ibv_srq_attr { max_wr: entries - 1, max_sge: ring.max_sge, ..*attr };
        let kind = xrc.map_or(SrqKind::Basic, |(xrcd, cq)| SrqKind::Xrc { xrcd, cq: cq.handle });
        let made = self.context.create_srq(
            (kind, pd.pd(), &attr, cookie),
            &request,
            |_: mlx5_ib_create_srq_resp, _| {
                let xrc = xrc.map(|(_, cq)| cq.inner.clone()).zip(index);
                xrc.iter().for_each(|(cq, index)| cq.add_receives(index.get(), ring.clone()));
                // SAFETY: the program has promised that one thread at a time uses a thread domain.
                let queue = unsafe { queue_lock(queue, pd.thread().is_none()) };
                Ok(SharedQueue { queue, ring, xrc, _domain: pd.parent().cloned() })
            },
        )?;
        Ok(Created { granted: attr, ..made })
    }

    pub(crate) fn end_srq(&self, srq: &Srq) -> Result<ibvrs_core::EventCounts> {
        let events = self.context.uverbs.destroy_srq(srq.handle).map_err(refused)?;
        srq.inner.xrc.iter().for_each(|(cq, index)| cq.clean(index.get(), true));
        Ok(events)
    }
}
