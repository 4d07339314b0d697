//! Making QPs.

use std::{marker::PhantomData, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{DriverOptions, Errno, QpSpec};

use super::{
    PathOptions, QueuePair, ReceiveQueue, SharedReceiveQueue,
    sends::Sends,
    shared::{DeferredDestroy, SharedQp},
    srq::SharedSrq,
};
use crate::{
    CompletionQueue, Error, ProtectionDomain, QueueId, Result,
    cq::{self, CqReservation},
    in_flight::{KeepAlive, Producer},
    service::{Receives, Service},
};

const CALL: &str = "create QP";
const DEPTH: u32 = 16;
const INLINE: u32 = 64;

/// How to make a [`QueuePair`].
///
/// ```
/// use libibverbs_rs::{PathOptions, Ud};
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, cq) = (context.create_pd()?, context.create_cq(1024)?);
///
/// let qp = pd.qp_builder::<Ud>(&cq).receive_depth(512).path(PathOptions::new().qkey(7)).build()?;
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
#[doc(alias("ibv_qp_init_attr", "ibv_qp_cap"))]
pub struct QpBuilder<T> {
    pd: ProtectionDomain,
    send_cq: Arc<cq::Shared>,
    receive_cq: Arc<cq::Shared>,
    srq: Option<Arc<SharedSrq>>,
    send_depth: u32,
    receive_depth: u32,
    pieces: u32,
    inline: Option<u32>,
    path: PathOptions,
    service: PhantomData<T>,
}

impl ProtectionDomain {
    /// Makes a QP whose requests complete on `cq`, with the defaults of [`QpBuilder`].
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp<T: Service>(&self, cq: &CompletionQueue) -> Result<QueuePair<T>> {
        self.qp_builder(cq).build()
    }

    /// Starts to describe a QP whose requests complete on `cq`.
    #[doc(alias = "ibv_create_qp_ex")]
    pub fn qp_builder<T: Service>(&self, cq: &CompletionQueue) -> QpBuilder<T> {
        QpBuilder::new(self, cq.shared())
    }
}

impl<T: Service> QpBuilder<T> {
    pub(crate) fn new(pd: &ProtectionDomain, cq: &Arc<cq::Shared>) -> Self {
        Self {
            pd: pd.clone(),
            send_cq: cq.clone(),
            receive_cq: cq.clone(),
            srq: None,
            send_depth: DEPTH,
            receive_depth: DEPTH,
            pieces: 1,
            inline: None,
            path: PathOptions::new(),
            service: PhantomData,
        }
    }

    /// How many requests can be outstanding, until their completions are polled. The default is 16,
    /// and 0 counts as 1.
    #[doc(alias = "max_send_wr")]
    pub fn send_depth(self, depth: u32) -> Self {
        Self { send_depth: depth.max(1), ..self }
    }

    /// How many pieces the data of a request or a receive can have. The default is 1.
    #[doc(alias("max_send_sge", "max_recv_sge"))]
    pub fn pieces(self, pieces: u32) -> Self {
        Self { pieces: pieces.max(1), ..self }
    }

    /// How many bytes can be posted as a `&[u8]`. The default is 64, or none on a device that refuses
    /// those.
    #[doc(alias = "max_inline_data")]
    pub fn max_inline(self, bytes: u32) -> Self {
        Self { inline: Some(bytes), ..self }
    }

    /// Its port, its GID and its timers.
    pub fn path(self, path: PathOptions) -> Self {
        Self { path, ..self }
    }

    /// Makes a QP. A UD or SRD one can send at once; any other takes receives, and sends once it is
    /// [connected](QueuePair::connect).
    #[doc(alias = "ibv_create_qp")]
    pub fn build(&self) -> Result<QueuePair<T>> {
        let (context, domain, id) = (self.pd.context(), self.pd.id(), QueueId::new());
        if T::KIND == IBV_QPT_DRIVER && !context.is_efa() {
            return Err(Error::new(
                CALL,
                ibvrs_core::Error::unsupported("SRD, which only EFA has"),
            ));
        }
        let path = self.path.resolve(CALL, context)?;
        let own_receives = self.srq.is_none() && T::KIND != IBV_QPT_XRC_SEND;
        let create = |max_inline_data| {
            let (max_recv_wr, max_recv_sge) =
                if own_receives { (self.receive_depth, self.pieces) } else { (0, 0) };
            let (max_send_wr, max_send_sge) = (self.send_depth, self.pieces);
            context.backend().create_qp(&QpSpec {
                kind: T::KIND,
                driver: DriverOptions { service_level: path.attr.ah_attr.sl, ..Default::default() },
                operations: None,
                pd: self.pd.object(),
                send_cq: &self.send_cq.object,
                recv_cq: &self.receive_cq.object,
                srq: self.srq.as_ref().map(|srq| &srq.object),
                cap: ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge,
                    max_recv_sge,
                    max_inline_data,
                },
                signal_all: false,
                cookie: id.0,
            })
        };
        // No verb tells a device's inline limit.
        let made = match create(self.inline.unwrap_or(INLINE)) {
            Err(error) if self.inline.is_none() && error.errno() == Errno::EINVAL => create(0),
            made => made,
        };
        let (object, granted) = made.map_err(Error::of(CALL))?;

        let mut producer = Producer::new(self.send_depth);
        if context.is_efa() {
            producer.signal_all();
        }
        let receiver = own_receives.then(|| Producer::new(self.receive_depth));
        let receive_table =
            receiver.as_ref().map(Producer::table).or(self.srq.as_ref().map(|it| &it.table));
        let mut shared = SharedQp {
            object: object.clone(),
            id,
            number: granted.number,
            kind: T::KIND,
            path,
            sends: None,
            receives: None,
            groups: Default::default(),
            is_shut_down: false.into(),
            srq: self.srq.clone().map(|srq| srq as KeepAlive),
            _domain: Arc::new(self.pd.clone()),
            context: context.clone(),
        };
        let reserve = |cq, table| CqReservation::new(cq, table).map_err(Error::of(CALL));
        shared.sends = Some(reserve(&self.send_cq, producer.table())?);
        shared.receives =
            receive_table.map(|table| reserve(&self.receive_cq, table)).transpose()?;
        let shared = Arc::new(shared);
        shared.start().map_err(Error::of(CALL))?;
        Ok(QueuePair {
            receives: receiver
                .map(|it| ReceiveQueue::new(object.clone(), it, &self.pd, shared.clone())),
            sends: Sends { object: object.into(), producer, domain },
            max_inline: granted.cap.max_inline_data,
            _deferred_destroy: self.srq.as_ref().map(|_| DeferredDestroy(shared.clone())),
            shared,
            pd: self.pd.clone(),
        })
    }
}

impl<T: Receives> QpBuilder<T> {
    /// How many receives can be outstanding. The default is 16, and 0 counts as 1.
    #[doc(alias = "max_recv_wr")]
    pub fn receive_depth(self, depth: u32) -> Self {
        Self { receive_depth: depth.max(1), ..self }
    }

    /// Has its receives complete on another CQ than its other requests.
    #[doc(alias = "recv_cq")]
    pub fn receive_cq(self, cq: &CompletionQueue) -> Self {
        Self { receive_cq: cq.shared().clone(), ..self }
    }

    /// Has it take its receives from an SRQ.
    pub fn srq(self, srq: &SharedReceiveQueue<T>) -> Self {
        Self { srq: Some(srq.shared.clone()), ..self }
    }
}

impl<T> std::fmt::Debug for QpBuilder<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("QpBuilder")
            .field("send_depth", &self.send_depth)
            .field("receive_depth", &self.receive_depth)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
