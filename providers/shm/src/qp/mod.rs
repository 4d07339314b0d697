//! Queue pairs.
//!
//! - `create`, `control`: making one, and changing and ending it.
//! - `send` and `pending`: the send queue, with its completions and retries.
//! - `obstacle`: what can stand in a request's way.
//! - `link`, `target`, `visit` and `access`: reaching a connected QP, and carrying out requests there.
//! - `express`: the same, in few instructions, for a plain request that has nothing in its way.
//! - `mailboxes`, `datagram`: reaching the queues that have many senders.

mod access;
mod control;
mod create;
mod datagram;
mod express;
mod link;
mod mailboxes;
mod obstacle;
mod pending;
mod send;
mod target;
mod visit;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Pd, SpinLock, Subject, Xrcd};

use self::send::SendQueue;
pub use self::{
    datagram::Ah,
    obstacle::Obstacle,
    send::{Sends, operations},
};
use crate::{
    cq::Cq,
    fabric::Group,
    lock,
    node::Node,
    recv::Receiver,
    shared::{Claim, QpRecord, Waiter},
    srq::Srq,
};

/// How soon the progress thread comes back to what it found locked.
const SOON: Duration = Duration::from_millis(1);

/// What the application has of a QP. One that receives for XRC can have several.
pub struct QpHandle {
    pub(crate) qp: Arc<Qp>,
    cookie: Cookie,
    xrcd: Option<Xrcd>,
}

pub struct Qp {
    pub(crate) number: u32,
    kind: ibv_qp_type,
    /// `None` for one that receives for XRC.
    pd: Option<Pd>,
    pub(crate) cap: ibv_qp_cap,
    signal_all: bool,
    operations: ibv_qp_create_send_ops_flags,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
    /// Held throughout a change or the destruction, which may wait for long. Nothing else takes it.
    changing: Mutex<()>,
    /// Held only briefly.
    books: Mutex<Books>,
    send: SpinLock<SendQueue>,
    /// Held while its own requests use local keys. Deregistration waits for this, and not for the
    /// send queue's lock, which an application may hold between two calls.
    sending: Claim,
    pub(crate) receiver: Arc<Receiver>,
}

#[derive(Default)]
struct Books {
    attributes: ibv_qp_attr,
    /// Those of its handles. It is destroyed with the last.
    cookies: Vec<Cookie>,
    /// Each with its entry in the fabric's table.
    groups: Vec<(Group, usize)>,
    /// Whether it has said that it takes no more from its SRQ.
    said_last_wqe: bool,
}

impl Qp {
    #[inline(always)]
    fn record<'a>(&self, node: &'a Node) -> &'a QpRecord {
        node.segment.qp(self.number)
    }

    /// The PD of its requests' keys. No key is of the one that stands for none.
    #[inline(always)]
    fn domain(&self) -> Pd {
        self.pd.unwrap_or(Pd(u32::MAX))
    }

    /// Whether it may use keys of `pd`.
    pub(crate) fn uses(&self, pd: Pd) -> bool {
        self.pd == Some(pd) || self.srq.as_ref().is_some_and(|srq| srq.pd == pd)
    }

    /// Raises an asynchronous event for each handle.
    fn raise(&self, node: &Node, kind: ibv_event_type) {
        lock(&self.books).cookies.iter().for_each(|&cookie| node.events.raise(cookie, kind));
    }

    /// Completes what has arrived. Returns `false` if some of it has to wait.
    pub(crate) fn harvest(&self, node: &Node) -> bool {
        self.recv_cq.harvest_from(node, &self.receiver)
    }

    /// Does the progress thread's work for this QP. Returns when to do so again.
    pub(crate) fn attend(&self, node: &Node) -> Option<Duration> {
        let events = node.take_events(self.number, Subject::Qp);
        let failed = self.record(node).settings.state() == IBV_QPS_ERR;
        self.receiver.own_pool().inspect(|pool| pool.reclaim(node));
        // Before the events, after which the application may take the QP's buffers to be at rest.
        let at_rest = self.harvest(node);
        events.for_each(|kind| self.raise(node, kind));
        if failed
            && at_rest
            && self.srq.is_some()
            && !std::mem::replace(&mut lock(&self.books).said_last_wqe, true)
        {
            self.raise(node, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        // Another thread may hold the send queue for long, and other QPs must not wait for it.
        let sends = self.send.try_lock().map_or(Some(SOON), |mut queue| queue.on_timer(node, self));
        (!at_rest).then_some(10 * SOON).into_iter().chain(sends).min()
    }

    /// Whether something of this QP's may still use a key that has just been revoked.
    pub(crate) fn is_busy(&self, node: &Node) -> bool {
        self.sending.is_held() || self.receiver.is_busy(node)
    }

    /// Waits until what was begun before now, by this QP or by its peer, has done with memory.
    pub(crate) fn settle(&self, node: &Node, waiter: &mut Waiter<'_>) {
        self.sending.wait_out(waiter);
        self.receiver.settle(node, waiter);
    }
}
