//! Queue pairs, and the other queues that requests are posted to.

mod builder;
mod control;
pub(crate) mod datagram;
mod endpoint;
mod path;
#[allow(unsafe_code)]
mod receives;
#[allow(unsafe_code)]
mod sends;
pub(crate) mod shared;
mod srq;
mod state;
mod window;
mod xrc;

use std::{fmt, sync::Arc};

pub use self::{
    builder::QpBuilder,
    control::{QpControl, WeakQpControl},
    datagram::Destination,
    endpoint::Endpoint,
    path::PathOptions,
    receives::ReceiveQueue,
    srq::SharedReceiveQueue,
    state::QpState,
    window::Window,
    xrc::{XrcDomain, XrcTarget},
};
use self::{
    sends::Sends,
    shared::{DeferredDestroy, SharedQp},
};
use crate::{
    ProtectionDomain, QueueId, Result,
    service::{Connected, Service},
};

/// A send queue and a receive queue, of the [service](crate::service) `T`.
///
/// It keeps its CQs, its SRQ and its protection domain alive. Dropping it destroys it, once its
/// [windows](Window) and any [receive queue](Self::split_receives) that was split off are gone too.
/// Completions that have arrived may still be polled then. The buffers of its other requests are
/// dropped when its CQ is next polled empty, or dropped; to get them back instead,
/// [shut it down](Self::shutdown) first. One that has an SRQ is shut down when it is dropped, and
/// destroyed only then, so that the SRQ's buffers come back.
#[doc(alias("ibv_qp", "ibv_destroy_qp"))]
pub struct QueuePair<T> {
    sends: Sends,
    receives: Option<ReceiveQueue<T>>,
    max_inline: u32,
    pub(crate) shared: Arc<SharedQp>,
    _deferred_destroy: Option<DeferredDestroy>,
    pd: ProtectionDomain,
}

impl<T: Service> QueuePair<T> {
    /// Its name in events.
    pub fn id(&self) -> QueueId {
        self.shared.id
    }

    /// Its number, which its completions carry.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.shared.number
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// How many requests can be outstanding.
    pub fn send_depth(&self) -> u32 {
        self.sends.producer.depth()
    }

    /// How many bytes can be posted as a `&[u8]`.
    pub fn max_inline(&self) -> u32 {
        self.max_inline
    }

    /// What a peer needs to reach it.
    pub fn endpoint(&self) -> Endpoint {
        self.shared.endpoint()
    }

    /// Asks the device for its state.
    #[doc(alias = "ibv_query_qp")]
    pub fn state(&self) -> Result<QpState> {
        self.shared.state().map(QpState::of)
    }

    /// Puts it into the error state, for good. The requests and receives that the device has not
    /// finished complete as [flushed](crate::Failure::Flushed).
    ///
    /// So should any that are posted afterwards, but rxe and siw keep some until the QP is dropped.
    #[doc(alias = "ibv_modify_qp")]
    pub fn shutdown(&self) -> Result<()> {
        self.shared.shutdown()
    }

    pub(crate) fn shared(&self) -> &Arc<SharedQp> {
        &self.shared
    }

    pub(crate) fn sends(&mut self) -> &mut Sends {
        &mut self.sends
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects it to the QP with this [endpoint](Self::endpoint), which must do likewise. The MTU and
    /// the number of reads in flight are the most that both ends have.
    ///
    /// No packet is sent. iWARP cannot connect this way, and needs `cm-client`.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        self.shared.connect(peer)
    }
}

impl<T> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SharedQp { id, kind, number, .. } = &*self.shared;
        let mut fields = f.debug_struct("QueuePair");
        fields.field("id", id).field("kind", kind).field("number", number).finish_non_exhaustive()
    }
}
