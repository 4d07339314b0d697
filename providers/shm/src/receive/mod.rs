//! The owner's side of receiving: posting receives, and making work completions of a CQ's entries.
//!
//! Which receives are posted, and their `wr_id`s, are private. So no stray store can make one complete
//! twice.

mod own;
mod post;
mod shared;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Result, Subject};
use self_cell::self_cell;

pub use self::{own::OwnQueue, post::Recvs, shared::SharedQueue};
use crate::{
    context::Context,
    fabric::Block,
    os::Part,
    shared::{Details, Entry, QpRecord, Receives, Shape, Status},
    slots::Lease,
};

self_cell!(
    /// The shared half of a receive queue.
    struct ReceiveBlock {
        owner: Block<AtomicU64>,
        #[covariant]
        dependent: Receives,
    }
);

impl ReceiveBlock {
    /// Returns its shape too.
    fn allocate(context: &Context, depth: u32, max_sge: u32) -> Result<(Self, Shape)> {
        let words = context.heap.block(Shape::new(depth, max_sge).words())?;
        let shape = Shape { place: words.place(), ..Shape::new(depth, max_sge) };
        Ok((Self::new(words, |words| Receives::new(words, shape)), shape))
    }
}

/// The record of a QP or an SRQ.
pub struct Record {
    pub number: u32,
    pub shared: Part<QpRecord>,
    pub place: u32,
    /// Keeps it from another queue for as long as any thread has this one, destroyed or not.
    lease: Lease,
}

/// What a CQ needs of a QP or an SRQ whose receives complete on it.
pub struct Receiver {
    pub record: Record,
    pub queue: Queue,
}

pub enum Queue {
    /// Either end of an XRC connection has none.
    None,
    Own(OwnQueue),
    Shared(Arc<SharedQueue>),
}

impl Record {
    pub fn new(context: &Context) -> Result<Self> {
        let (lease, number) = context.lease_record()?;
        let (shared, place) = context.heap.qp_record(lease.index())?;
        Ok(Self { number, shared, place, lease })
    }

    pub fn index(&self) -> u32 {
        self.lease.index()
    }

    /// Fills in what never changes. Requesters read it only after a change of state.
    pub fn describe(&self, context: &Context, kind: ibv_qp_type, pd: u32, xrcd: u64, cq: u32) {
        let QpRecord { settings, requests, .. } = &*self.shared;
        settings.kind.store(kind.0, Relaxed);
        settings.pd.store(pd, Relaxed);
        settings.cq.store(cq, Relaxed);
        requests.xrcd.store(xrcd, Relaxed);
        context.segment().existing.insert(self.number);
    }

    /// Takes the events that requesters have asked for. Any about another kind of object would give the
    /// program a wrong pointer.
    pub fn take_events(&self, about: Subject) -> (impl Iterator<Item = ibv_event_type>, bool) {
        let status = self.shared.settings.change(Status::without_events);
        let has_overrun = status.events().any(|kind| kind == IBV_EVENT_CQ_ERR);
        (status.events().filter(move |&kind| Subject::of(kind) == about), has_overrun)
    }

    /// Clears it for its next user, once it is reset for the last time.
    pub fn depart(&self, context: &Context) {
        let (record, [sent, received]) = (&*self.shared, &context.segment().departed);
        context.segment().existing.remove(self.number);
        context.segment().departed_traffic.add(record.traffic(|count| count.swap(0, SeqCst)));
        record.sending.tally.move_to(sent);
        record.receiving.tally.move_to(received);
        record.requests.limit.store(0, Relaxed);
    }
}

impl Receiver {
    /// The work completion of an entry, with its time if it has one. The caller has the CQ's lock.
    #[inline(always)]
    pub fn complete(&self, context: &Context, entry: Entry) -> Option<(ibv_wc, u64)> {
        let record = &*self.record.shared;
        let has_details = entry.length().is_none();
        let found = match &self.queue {
            Queue::Own(queue) => queue.finish(record, entry.tag(), has_details),
            Queue::Shared(queue) => queue.finish(entry.tag(), has_details),
            Queue::None => None,
        };
        let Some((wr_id, details)) = found else {
            // Only a stray store leads here, and a receive may have been lost.
            context.segment().raise(record, self.record.number, IBV_EVENT_QP_FATAL, true);
            return None;
        };
        let details = details.unwrap_or_else(|| Details {
            length: entry.length().unwrap_or(0),
            from: record.settings.peer.load(Relaxed),
            to: record.settings.key.load(Relaxed),
            ..Details::default()
        });
        record.receiving.tally.count(details.status, details.length);
        let is_xrc = matches!(&self.queue, Queue::Shared(it) if it.number == self.record.number);
        let wc = ibv_wc {
            wr_id,
            status: details.status,
            opcode: if details.is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
            byte_len: details.length,
            imm_data: details.immediate,
            wc_flags: details.flags,
            qp_num: if is_xrc { details.to } else { self.record.number },
            src_qp: details.from,
            slid: if is_xrc { 0 } else { details.to as u16 },
            sl: details.sl,
            ..Default::default()
        };
        Some((wc, details.time))
    }

    /// Takes all its own receives, as flushed. The caller has the CQ's lock, and has taken the entries
    /// of the last requesters.
    pub fn flush(&self, mut complete: impl FnMut(ibv_wc)) {
        let Queue::Own(queue) = &self.queue else { return };
        let (status, qp_num) = (IBV_WC_WR_FLUSH_ERR, self.record.number);
        let flushed = ibv_wc { status, opcode: IBV_WC_RECV, qp_num, ..Default::default() };
        queue.drain(|wr_id| complete(ibv_wc { wr_id, ..flushed }));
    }

    /// Discards its own receives, and starts a new generation. The caller is as for a flush.
    pub fn rewind(&self) {
        if let Queue::Own(queue) = &self.queue {
            queue.clear();
        }
        self.record.shared.rewind();
    }
}
