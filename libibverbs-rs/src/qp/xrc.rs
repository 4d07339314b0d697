//! The receiving side of XRC.

use std::{
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_abi::verbs::IBV_QPT_XRC_RECV;

use super::{Endpoint, PathOptions, QpState, SharedReceiveQueue, shared::SharedQp};
use crate::{
    CompletionQueue, Context, Error, ProtectionDomain, QueueId, Result, Xrc, backend, error::note,
};

/// SRQs, of any processes of one machine, that a remote [`QueuePair<Xrc>`](crate::QueuePair) reaches
/// through a single [target](XrcTarget). Clones share it.
///
/// ```
/// use libibverbs_rs::{PathOptions, Request, Xrc};
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
///
/// let domain = context.create_xrc_domain()?;
/// let mut srq = domain.create_srq(&pd, &cq, 16)?;
/// srq.receive(1, pd.buffer(64)?)?;
/// let target = domain.create_target(&PathOptions::new())?;
///
/// let mut qp = pd.create_qp::<Xrc>(&cq)?;
/// target.connect(&qp.endpoint())?;
/// qp.connect(&target.endpoint())?;
/// qp.post(Request::send(b"hello").via(srq.number()).unsignalled())?;
/// assert_eq!(&cq.wait()?.into_buffer()?[..], b"hello");
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_xrcd", "ibv_close_xrcd"))]
pub struct XrcDomain(Arc<Shared>);

struct Shared {
    object: Box<dyn backend::Xrcd>,
    context: Context,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = note("close XRC domain", self.object.destroy());
    }
}

impl Context {
    /// Makes an XRC domain for this context alone.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        self.xrc_domain(None)
    }

    /// Opens the XRC domain of a file, which all who open that file share. The first makes it.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn open_xrc_domain(&self, file: impl AsFd) -> Result<XrcDomain> {
        self.xrc_domain(Some(file.as_fd()))
    }

    fn xrc_domain(&self, file: Option<BorrowedFd<'_>>) -> Result<XrcDomain> {
        let opened = self.backend().open_xrcd(file, libc::O_CREAT);
        let object = opened.map_err(Error::of("open XRC domain"))?;
        Ok(XrcDomain(Arc::new(Shared { object, context: self.clone() })))
    }
}

impl XrcDomain {
    /// Makes a queue for `depth` receives, which complete on `cq`.
    #[doc(alias = "ibv_create_srq_ex")]
    pub fn create_srq(
        &self,
        pd: &ProtectionDomain,
        cq: &CompletionQueue,
        depth: u32,
    ) -> Result<SharedReceiveQueue<Xrc>> {
        if *pd.context() != self.0.context {
            return Err(Error::invalid("create SRQ", "the PD belongs to another context"));
        }
        SharedReceiveQueue::new(pd, depth, Some((cq, self)))
    }

    /// Makes the end that one remote QP connects to.
    #[doc(alias = "ibv_create_qp_ex")]
    pub fn create_target(&self, path: &PathOptions) -> Result<XrcTarget> {
        const CALL: &str = "create XRC target";
        let (context, id) = (&self.0.context, QueueId::new());
        let path = path.resolve(CALL, context)?;
        let made = context.backend().create_xrc_target(self.object(), id.0);
        let (object, number) = made.map_err(Error::of(CALL))?;
        let shared = SharedQp {
            object,
            id,
            number,
            kind: IBV_QPT_XRC_RECV,
            path,
            sends: None,
            receives: None,
            groups: Default::default(),
            is_shut_down: false.into(),
            srq: None,
            _domain: self.0.clone(),
            context: context.clone(),
        };
        shared.start().map(|()| XrcTarget(shared)).map_err(Error::of(CALL))
    }

    pub(super) fn object(&self) -> &dyn backend::Xrcd {
        &*self.0.object
    }
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.0.context).finish()
    }
}

/// The receiving end of an XRC connection. It has no queues: it passes each request to the SRQ of its
/// [domain](XrcDomain) that the request names.
#[doc(alias = "IBV_QPT_XRC_RECV")]
pub struct XrcTarget(SharedQp);

impl XrcTarget {
    /// Its name in events.
    pub fn id(&self) -> QueueId {
        self.0.id
    }

    /// What the sending QP needs to reach it.
    pub fn endpoint(&self) -> Endpoint {
        self.0.endpoint()
    }

    /// Connects it to the sending QP with this endpoint, which must do likewise.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        self.0.connect(peer)
    }

    /// Asks the device for its state.
    #[doc(alias = "ibv_query_qp")]
    pub fn state(&self) -> Result<QpState> {
        self.0.state().map(QpState::of)
    }
}

impl fmt::Debug for XrcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("XrcTarget").field("number", &self.0.number).finish_non_exhaustive()
    }
}
