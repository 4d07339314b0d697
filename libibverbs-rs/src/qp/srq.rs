//! Shared receive queues.

use std::{fmt, sync::Arc};

use ibvrs_abi::verbs::ibv_srq_attr;

use super::{ReceiveQueue, XrcDomain};
use crate::{
    CompletionQueue, Error, ProtectionDomain, QueueId, Refused, Result, Xrc, backend,
    cq::CqReservation,
    data::{Owned, Sink},
    error::note,
    in_flight::{InFlightTable, Producer},
    service::{Receives, Service},
};

/// Receives for many QPs of the service `T`.
///
/// A receive is the SRQ's again once its completion has been polled, or that CQ has been dropped.
/// A message that an adapter is in the middle of when its QP is dropped can cost the SRQ that receive.
/// To rule that out, [shut the QP down](crate::QueuePair::shutdown) and wait for
/// [`LastReceiveReached`](crate::Event::LastReceiveReached) first.
///
/// ```
/// use libibverbs_rs::Rc;
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, cq) = (context.create_pd()?, context.create_cq(1024)?);
///
/// let (mut srq, pool) = (pd.create_srq::<Rc>(256)?, pd.pool(256, 4096)?);
/// while let Some(buffer) = pool.take() {
///     srq.receive(0, buffer)?;
/// }
/// let builder = pd.qp_builder(&cq).srq(&srq);
/// let qps = [builder.build()?, builder.build()?];
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[doc(alias("ibv_srq", "ibv_destroy_srq"))]
pub struct SharedReceiveQueue<T> {
    pub(super) queue: ReceiveQueue<T>,
    pub(super) shared: Arc<SharedSrq>,
}

/// An SRQ, as its QPs share it. The last destroys it.
pub struct SharedSrq {
    pub object: Arc<dyn backend::Srq>,
    pub table: Arc<InFlightTable>,
    id: QueueId,
    number: u32,
    /// Where an XRC SRQ's receives complete. Those of another complete with its QPs'.
    reservation: Option<CqReservation>,
    _domain: Option<XrcDomain>,
    _pd: ProtectionDomain,
}

impl Drop for SharedSrq {
    fn drop(&mut self) {
        if note("destroy SRQ, whose buffers are leaked", self.object.destroy()).is_err() {
            std::mem::forget(self.table.clone());
        }
    }
}

impl ProtectionDomain {
    /// Makes a queue for `depth` receives, which QPs can [share](crate::QpBuilder::srq).
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq<T: Receives>(&self, depth: u32) -> Result<SharedReceiveQueue<T>> {
        SharedReceiveQueue::new(self, depth, None)
    }
}

impl<T: Service> SharedReceiveQueue<T> {
    pub(super) fn new(
        pd: &ProtectionDomain,
        depth: u32,
        xrc: Option<(&CompletionQueue, &XrcDomain)>,
    ) -> Result<Self> {
        let (id, attr) = (QueueId::new(), ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 });
        let place = xrc.map(|(cq, domain)| (domain.object(), &*cq.shared().object));
        let made = pd.context().backend().create_srq(&**pd.object(), &attr, place, id.0);
        let ((object, number), producer) =
            (made.map_err(Error::of("create SRQ"))?, Producer::new(depth));
        let (table, _domain) = (producer.table().clone(), xrc.map(|(_, domain)| domain.clone()));
        let mut shared = SharedSrq {
            object: object.clone(),
            table,
            id,
            number,
            reservation: None,
            _domain,
            _pd: pd.clone(),
        };
        let reservation =
            xrc.map(|(cq, _)| CqReservation::new(cq.shared(), &shared.table)).transpose();
        shared.reservation = reservation.map_err(Error::of("create SRQ"))?;
        let shared = Arc::new(shared);
        Ok(Self { queue: ReceiveQueue::new(object, producer, pd, shared.clone()), shared })
    }

    pub(crate) fn object(&self) -> &dyn backend::Srq {
        &*self.shared.object
    }

    /// Its name in events.
    pub fn id(&self) -> QueueId {
        self.shared.id
    }

    /// Offers the whole capacity of a buffer for the next message to any of its QPs. It comes back on
    /// that QP's CQ with this id, or here if it is refused.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn receive<D: Owned + Sink>(
        &mut self,
        id: u64,
        mut into: D,
    ) -> Result<(), Refused<D::Returned>> {
        // On shm0, a sender that stops half way leaves the receive to the next.
        into.mark_all_dirty();
        self.queue.receive(id, into)
    }

    /// Asks for one [`SrqLimitReached`](crate::Event::SrqLimitReached), when it has fewer receives than
    /// this.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, receives: u32) -> Result<()> {
        self.shared.object.set_limit(receives).map_err(Error::of("set SRQ limit"))
    }
}

impl SharedReceiveQueue<Xrc> {
    /// The number by which requests [name it](crate::Request::via).
    #[doc(alias = "ibv_get_srq_num")]
    pub fn number(&self) -> u32 {
        self.shared.number
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("id", &self.shared.id).finish_non_exhaustive()
    }
}
