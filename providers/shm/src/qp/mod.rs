//! Queue pairs.
//!
//! - `create`, `control`: making one, and changing and ending it.
//! - `post`, `pending`, `send`: the send queue, with its completions and retries. `flight`: on a link with faults.
//! - `route`: what the attributes say about requests.
//! - `requester`, `datagram`: finding a request's responder. `transfer`: taking it there.

mod control;
mod create;
mod datagram;
mod fast;
mod flight;
mod pending;
mod post;
mod requester;
mod route;
mod send;
mod transfer;

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, SpinLock, Subject};

use self::send::{SendQueue, TIMER};
pub use self::{
    datagram::Ah,
    post::{Sends, operations},
};
use crate::{
    context::{Context, Pd},
    cq::Cq,
    fabric::Group,
    lock,
    receive::Receiver,
    shared::QpRecord,
    srq::Srq,
    xrcd::Xrcd,
};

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
    /// Held throughout a change or the destruction. Nothing else takes it.
    changing: Mutex<()>,
    /// Held only briefly.
    control: Mutex<Control>,
    send: SpinLock<SendQueue>,
    pub(crate) receiver: Arc<Receiver>,
}

/// What only the control verbs and events need.
#[derive(Default)]
struct Control {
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
    fn record(&self) -> &QpRecord {
        &self.receiver.record.shared
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> ibv_qp_state {
        self.record().settings.state()
    }

    /// The PD of its requests' keys. No key is of the one that stands for none.
    #[inline(always)]
    fn domain(&self) -> Pd {
        self.pd.unwrap_or(Pd(u32::MAX))
    }

    /// Raises an asynchronous event for each handle.
    fn raise(&self, context: &Context, kind: ibv_event_type) {
        lock(&self.control).cookies.iter().for_each(|&cookie| context.events.raise(cookie, kind));
    }

    /// Returns once the requesters that have found it as it was before now touch no more memory.
    fn wait_out_requesters(&self, context: &Context) {
        context.segment().lanes.wait_out(|holding| holding.is_for(self.number));
    }

    /// In the error state, flushes its receives. The program may then take their buffers to be at rest.
    /// Returns whether it is in that state.
    #[cold]
    fn flush_quietly(&self, context: &Context) -> bool {
        let generation = || self.record().settings.generation.load(SeqCst);
        let (before, has_failed) = (generation(), self.state() == IBV_QPS_ERR);
        context.segment().refusal.tell(self.number);
        if has_failed {
            self.wait_out_requesters(context);
            self.recv_cq.flush(context, &self.receiver, || generation() == before);
        }
        has_failed
    }

    /// In the error state, flushes its receives, and has the progress thread do the rest.
    #[cold]
    pub(crate) fn flush(&self, context: &Context) {
        if self.flush_quietly(context) && self.srq.is_some() {
            context.segment().call_attention(self.number);
        }
    }

    /// Enters the error state.
    pub(crate) fn fail(&self, context: &Context) {
        self.record().settings.fail();
        context.segment().call_attention(self.number);
    }

    /// Does the progress thread's work for this QP. Returns when to do so again.
    pub(crate) fn attend(&self, context: &Context) -> Option<Duration> {
        let (events, has_overrun) = self.receiver.record.take_events(Subject::Qp);
        self.recv_cq.attend(context, has_overrun);
        let has_failed = self.flush_quietly(context);
        events.for_each(|kind| self.raise(context, kind));
        if has_failed
            && self.srq.is_some()
            && !std::mem::replace(&mut lock(&self.control).said_last_wqe, true)
        {
            self.raise(context, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        // Another thread may hold the send queue for long, and other QPs must not wait for it.
        self.send.try_lock().map_or(Some(TIMER[0]), |mut queue| queue.on_timer(context, self))
    }
}
