//! A QP in the hands of a connection manager.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::rules::merge_attributes;

use super::{QueuePair, shared::SharedQp};
use crate::{Error, Gid, PKey, Result, service::Service};

/// Moves a QP through its states, for a connection manager. `cm-client` is built on this, and a
/// program with a manager of its own uses it in place of [`QueuePair::connect`].
///
/// It cannot post, so it can be shared while another thread has the [`QueuePair`]. It keeps the QP
/// alive; a manager that should not holds a [weak one](Self::downgrade).
///
/// ```
/// use libibverbs_rs::{QpState, Rc, sys::*};
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, cq) = (context.create_pd()?, context.create_cq(64)?);
///
/// let qp = pd.create_qp::<Rc>(&cq)?;
/// let control = qp.control();
///
/// // A manager learns these from the peer. Here the QP is its own.
/// let (port_num, dest_qp_num) = (control.port(), control.number());
/// let ah_attr = ibv_ah_attr { dlid: context.port(port_num)?.lid(), port_num, ..Default::default() };
/// let (qp_state, path_mtu) = (IBV_QPS_RTR, IBV_MTU_1024);
/// let attr = ibv_qp_attr { qp_state, path_mtu, ah_attr, dest_qp_num, ..Default::default() };
/// let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
/// let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
/// control.modify(&attr, IBV_QP_STATE | path | responder)?;
/// assert_eq!(qp.state()?, QpState::ReadyToReceive);
///
/// // The queue's buffers would never come back.
/// assert!(control.modify(&ibv_qp_attr { qp_state: IBV_QPS_RESET, ..attr }, IBV_QP_STATE).is_err());
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[derive(Clone)]
pub struct QpControl(Arc<SharedQp>);

/// A [`QpControl`] that does not keep its QP alive.
#[derive(Clone, Debug)]
pub struct WeakQpControl(Weak<SharedQp>);

impl<T: Service> QueuePair<T> {
    /// The handle with which a connection manager moves it through its states.
    pub fn control(&self) -> QpControl {
        QpControl(self.shared.clone())
    }
}

impl WeakQpControl {
    /// The control, unless the QP has been destroyed.
    pub fn upgrade(&self) -> Option<QpControl> {
        self.0.upgrade().map(QpControl)
    }
}

impl QpControl {
    /// A control that lets the QP be dropped.
    pub fn downgrade(&self) -> WeakQpControl {
        WeakQpControl(Arc::downgrade(&self.0))
    }

    /// The QP's number.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Whether it takes its receives from an SRQ.
    pub fn has_srq(&self) -> bool {
        self.0.srq.is_some()
    }

    /// The port that it was made on.
    pub fn port(&self) -> u8 {
        self.0.path.attr.port_num
    }

    /// The Q_Key that it was made with.
    pub fn qkey(&self) -> u32 {
        self.0.path.attr.qkey
    }

    /// The P_Key at the index that it was made with.
    pub fn pkey(&self) -> Result<PKey> {
        let ibv_qp_attr { port_num, pkey_index, .. } = self.0.path.attr;
        let key = self.0.context.provider().query_pkey(port_num, pkey_index.into());
        key.map(PKey::from).map_err(Error::of("query P_Key"))
    }

    /// The traffic class, if its [`PathOptions`](crate::PathOptions) set one. On iWARP the manager
    /// applies it, since it is an option of the manager's socket.
    pub fn traffic_class(&self) -> Option<u8> {
        self.0.path.options.get_traffic_class()
    }

    /// Sets the attributes that `mask` names, as ibv_modify_qp(3) describes. A new QP is in the INIT
    /// state, or in RTS if it is a UD one.
    ///
    /// The timers and classes that its [`PathOptions`](crate::PathOptions) set replace those in
    /// `attr`, and a port, partition or GID other than theirs is refused. So are a change to the RESET
    /// state, which would lose its requests, and a change to the size of its queues.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        const CALL: &str = "modify QP";
        if mask.contains(IBV_QP_STATE) && attr.qp_state == IBV_QPS_RESET {
            return Err(Error::invalid(CALL, "a QP of the Rust API cannot be reset"));
        } else if mask.contains(IBV_QP_CAP) {
            return Err(Error::invalid(CALL, "a QP of the Rust API cannot be resized"));
        }
        let options = &self.0.path.options;
        options.admit(&self.0.context, attr, mask).map_err(Error::of(CALL))?;
        let attr = merge_attributes(Default::default(), &options.over(*attr), mask);
        self.0.modify(&attr, mask).map_err(Error::of(CALL))
    }

    /// As [`QueuePair::attach`].
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach(&self, gid: Gid, lid: u16) -> Result<()> {
        self.0.set_multicast(gid, lid, true)
    }

    /// As [`QueuePair::detach`].
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach(&self, gid: Gid, lid: u16) -> Result<()> {
        self.0.set_multicast(gid, lid, false)
    }
}

impl fmt::Debug for QpControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QpControl").field(&self.0.number).finish()
    }
}
