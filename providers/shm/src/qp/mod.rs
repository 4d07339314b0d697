//! Reliable connected QPs.
//!
//! - `control`: creating, changing and ending one.
//! - `recv`: posting receives, and completing them.
//! - `send` and `pending`: the send queue, with its completions and retries.
//! - `link` and `visit`: reaching the peer's QP, and carrying out requests on it.

mod control;
mod link;
mod pending;
mod recv;
mod send;
mod visit;

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Pd, SpinLock};

use self::{recv::RecvQueue, send::SendQueue};
pub use self::{recv::Recvs, send::Sends};
use crate::{
    cq::Cq,
    lock,
    node::Node,
    shared::{Claim, QpRecord, Urgency, Waiter},
    slots::Lease,
};

/// How soon the progress thread comes back to what it found locked.
const SOON: Duration = Duration::from_millis(1);

pub struct Qp {
    pub(crate) number: u32,
    pub(crate) pd: Pd,
    cap: ibv_qp_cap,
    signal_all: bool,
    cookie: Cookie,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    /// Held throughout a change or the destruction, which may wait for long. Nothing else takes it.
    changing: Mutex<()>,
    /// The attributes, or `None` once it is destroyed. Held only briefly.
    attributes: Mutex<Option<ibv_qp_attr>>,
    send: SpinLock<SendQueue>,
    /// Held while its own requests use local keys. Deregistration waits for this, and not for the
    /// send queue's lock, which an application may hold between two calls.
    sending: Claim,
    recv: RecvQueue,
    /// Keeps its record from another QP for as long as any thread has this one, destroyed or not.
    lease: Lease,
}

impl Qp {
    pub(crate) fn index(&self) -> u32 {
        self.lease.index()
    }

    #[inline(always)]
    pub(crate) fn record<'a>(&self, node: &'a Node) -> &'a QpRecord {
        node.segment.qp(self.number)
    }

    /// Enters the error state, in which the receives are flushed.
    fn fail(&self, node: &Node) {
        self.record(node).settings.fail();
        node.segment.announce(self.number, Urgency::Solicited);
    }

    /// Raises an asynchronous event, unless the QP is destroyed.
    fn raise(&self, node: &Node, kind: ibv_event_type) {
        if let Some(_alive) = &*lock(&self.attributes) {
            node.events.raise(self.cookie, kind);
        }
    }

    /// Does the progress thread's work for this QP. Returns when to do so again.
    pub(crate) fn attend(&self, node: &Node) -> Option<Duration> {
        let fault = self.record(node).settings.fault.swap(0, SeqCst).checked_sub(1);
        // Before the event, after which the application may take the QP's buffers to be at rest.
        let receives = (!self.recv_cq.harvest_from(node, self)).then_some(10 * SOON);
        if let Some(kind) = fault.map(ibv_event_type) {
            let known = kind == IBV_EVENT_QP_ACCESS_ERR || kind == IBV_EVENT_QP_REQ_ERR;
            self.raise(node, if known { kind } else { IBV_EVENT_QP_FATAL });
        }
        // Another thread may hold the send queue for long, and other QPs must not wait for it.
        let sends = self.send.try_lock().map_or(Some(SOON), |mut queue| queue.on_timer(node, self));
        receives.into_iter().chain(sends).min()
    }

    /// Whether something of this QP's may still use a key that has just been revoked.
    pub(crate) fn is_busy(&self, node: &Node) -> bool {
        let record = self.record(node);
        self.sending.is_held() || record.arrivals.visit.is_held() || self.has_unplaced(record)
    }

    /// Waits until what was begun before now, by this QP or by its peer, has done with memory.
    pub(crate) fn settle(&self, node: &Node, waiter: &mut Waiter<'_>) {
        self.sending.wait_out(waiter);
        self.record(node).arrivals.visit.wait_out(waiter);
        self.place_all(node, waiter);
    }
}
