//! The receiving side of a QP or an SRQ.
//!
//! - `own`, `pooled`: the two kinds of receive queue. `post`: adding to either.
//! - `inbox`, `letters`: completing the messages of one sender, and those of many.

mod inbox;
mod letters;
mod own;
mod pooled;
mod post;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering::*},
};

use ibvrs_abi::verbs::*;

pub use self::{own::OwnQueue, pooled::Pooled, post::Recvs};
use crate::{
    cq::{Completions, Cq},
    node::Node,
    shared::{Inbox, QpRecord, Urgency, Waiter},
    slots::Lease,
};

pub struct Receiver {
    pub number: u32,
    /// That of its receives' keys.
    pd: u32,
    pub queue: Queue,
    /// How many of its inbox's messages have their completions. Harvesters take turns by the CQ's lock.
    completed: AtomicU32,
    /// Whether a harvest of its mailbox has found it in the error state.
    closed: AtomicBool,
    /// Keeps its record from another queue for as long as any thread has this one, destroyed or not.
    lease: Lease,
}

/// Where the receives are, and the messages.
pub enum Queue {
    /// Either end of an XRC connection has neither.
    None,
    /// A connected QP's own.
    Own(OwnQueue),
    /// Those of a connected QP with an SRQ.
    Shared(Inbox, Arc<Pooled>),
    /// Those of a UD QP, or of an SRQ itself.
    Mailbox(Arc<Pooled>),
}

impl Receiver {
    pub fn new((lease, number): (Lease, u32), pd: u32, queue: Queue) -> Arc<Self> {
        Arc::new(Self { number, pd, queue, completed: 0.into(), closed: false.into(), lease })
    }

    pub fn index(&self) -> u32 {
        self.lease.index()
    }

    #[inline(always)]
    pub fn record<'a>(&self, node: &'a Node) -> &'a QpRecord {
        node.segment.qp(self.number)
    }

    /// Its pool, unless that is an SRQ's that it only draws on.
    pub fn own_pool(&self) -> Option<&Arc<Pooled>> {
        match &self.queue {
            Queue::Mailbox(pool) if pool.number == self.number => Some(pool),
            _ => None,
        }
    }

    #[inline(always)]
    fn inbox(&self) -> Option<&Inbox> {
        match &self.queue {
            Queue::Own(OwnQueue { inbox, .. }) | Queue::Shared(inbox, _) => Some(inbox),
            _ => None,
        }
    }

    /// Enters the error state, in which its own receives are flushed.
    #[cold]
    pub fn fail(&self, node: &Node) {
        self.record(node).settings.fail();
        node.segment.announce(self.number, Urgency::Solicited);
        node.segment.call_attention(self.number);
    }

    /// Whether a harvest has anything to do.
    #[inline(always)]
    pub fn has_news(&self, node: &Node) -> bool {
        let (next, record) = (self.completed.load(Relaxed), self.record(node));
        let failed = || record.settings.state() == IBV_QPS_ERR;
        match &self.queue {
            Queue::Own(own) => (own.inbox.has_message(next) || failed()) && own.posted() != next,
            Queue::Shared(inbox, _) => inbox.has_message(next),
            Queue::Mailbox(_) => {
                !record.arrivals.mailbox.is_empty()
                    || failed() && self.own_pool().is_some_and(|it| !it.is_empty())
            }
            Queue::None => false,
        }
    }

    /// Completes the receives that have their messages, and in the error state its own others too.
    /// Returns `false` if some have to wait for the peer to finish with them.
    #[inline(always)]
    pub fn harvest(&self, node: &Node, completions: &mut Completions) -> bool {
        if let Queue::Mailbox(pool) = &self.queue {
            self.harvest_letters(node, pool, completions);
        }
        self.inbox().is_none_or(|inbox| self.harvest_inbox(node, inbox, completions))
    }

    /// Whether something may still use a key that has just been revoked.
    pub fn is_busy(&self, node: &Node) -> bool {
        let record = self.record(node);
        record.arrivals.visits().any(|visit| visit.is_held())
            || self.inbox().is_some_and(|inbox| inbox::has_unplaced(inbox, record))
    }

    /// Waits until what peers began before now has done with memory.
    pub fn settle(&self, node: &Node, waiter: &mut Waiter<'_>) {
        self.record(node).arrivals.visits().for_each(|visit| visit.wait_out(waiter));
        self.inbox().inspect(|inbox| self.place_all(node, inbox, waiter));
    }

    /// Discards its receives and its completions, with the messages that are not in place yet: the
    /// application may have reused their buffers. Its state is RESET already, and its visitors gone.
    pub fn reset(&self, node: &Node, cq: &Cq, waiter: &mut Waiter<'_>) {
        let record = self.record(node);
        let _placing = record.placement.claim.wait_for(waiter);
        cq.purge(self.number, || {
            let letters = record.rewind();
            match &self.queue {
                Queue::None => {}
                Queue::Own(own) => own.clear(),
                Queue::Shared(inbox, pool) => {
                    let first = self.completed.load(Relaxed);
                    let unread = (0..inbox.shape().depth)
                        .map_while(|n| inbox.arrival(first.wrapping_add(n)));
                    unread.for_each(|arrival| _ = pool.finish(arrival.message.receive));
                    inbox.clear();
                }
                Queue::Mailbox(pool) => {
                    pool.pool.letters(letters).for_each(|index| _ = pool.finish(index))
                }
            }
            self.completed.store(0, Relaxed);
            self.closed.store(false, Relaxed);
        });
        self.own_pool().inspect(|pool| pool.empty(node, waiter));
    }

    /// Frees its record, once it is reset for the last time.
    pub fn depart(&self, node: &Node) {
        let (record, [sent, received]) = (self.record(node), &node.segment.departed);
        node.segment.existing.remove(self.number);
        record.own.sent.hand_over(sent);
        record.placement.received.hand_over(received);
    }
}
