//! What the shared objects, `cm-client` and `ipoib-tools` need beyond the public API. Not a stable interface.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::rules::merge_attributes;
use ibvrs_devices::Native;

#[cfg(feature = "tokio")]
pub use crate::watch::Watch;
use crate::{
    Context, Destination, Device, Error, PKey, ProtectionDomain, QueuePair, Refused, Request,
    Result, binding::Binding, qp::shared::SharedQp, service::Service,
};

/// The fabric of a `shm0`.
pub fn fabric(device: &Device) -> Option<&ibvrs_shm::Fabric> {
    match &device.binding {
        Binding::Native(Native::Shm(fabric)) => Some(fabric),
        _ => None,
    }
}

/// The kernel's index of a device.
pub fn device_index(device: &Device) -> Option<u32> {
    device.binding.node()?.index
}

/// [`Port::pkeys`](crate::Port::pkeys), or why they cannot be read.
pub fn pkeys(port: &crate::Port) -> Result<&[crate::PKey]> {
    port.pkey_table().all().map_err(Error::of("query port"))
}

/// What a device said of itself when it was opened.
pub fn device_attr(context: &Context) -> &ibv_device_attr {
    context.attr()
}

/// A destination whose route the connection manager has found.
pub fn destination(
    pd: &ProtectionDomain,
    address: &ibv_ah_attr,
    number: u32,
    qkey: u32,
) -> Result<Destination> {
    Destination::new(pd, address, number, qkey)
}

/// An error without the name of its call.
pub fn cause(error: Error) -> ibvrs_core::Error {
    error.into_cause()
}

/// Refuses a call, and gives `value` back.
pub fn refuse<T>(call: &'static str, cause: ibvrs_core::Error, value: T) -> Refused<T> {
    Refused::new(Error::new(call, cause), value)
}

/// The id that a request was given.
pub fn request_id<T, D>(request: &Request<T, D>) -> u64 {
    request.work.id
}

/// Undoes [`Request::unsignalled`].
pub fn signalled<T, D>(mut request: Request<T, D>) -> Request<T, D> {
    request.work.flags |= IBV_SEND_SIGNALED;
    request
}

/// A QP, for the connection manager to move through its states. It keeps the QP alive.
#[derive(Clone)]
pub struct QpControl(Arc<SharedQp>);

/// The same, without keeping the QP alive.
#[derive(Debug)]
pub struct WeakQpControl(Weak<SharedQp>);

impl WeakQpControl {
    /// The control, unless the QP has been destroyed.
    pub fn upgrade(&self) -> Option<QpControl> {
        self.0.upgrade().map(QpControl)
    }
}

impl QpControl {
    /// The control of `qp`.
    pub fn of<T: Service>(qp: &QueuePair<T>) -> Self {
        Self(qp.shared().clone())
    }

    /// A control that lets the QP be dropped.
    pub fn downgrade(&self) -> WeakQpControl {
        WeakQpControl(Arc::downgrade(&self.0))
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Whether it takes its receives from an SRQ.
    pub fn has_srq(&self) -> bool {
        self.0.srq.is_some()
    }

    /// The port and the Q_Key that it was made with.
    pub fn port_and_qkey(&self) -> (u8, u32) {
        (self.0.path.attr.port_num, self.0.path.attr.qkey)
    }

    /// The P_Key that it was made with.
    pub fn pkey(&self) -> ibvrs_core::Result<PKey> {
        let ibv_qp_attr { port_num, pkey_index, .. } = self.0.path.attr;
        self.0.context.provider().query_pkey(port_num, pkey_index.into()).map(PKey::from)
    }

    /// The traffic class, if its path options set one.
    pub fn traffic_class(&self) -> Option<u8> {
        self.0.path.options.chosen_traffic_class()
    }

    /// `ibv_modify_qp`, to any state but RESET, which would lose the QP's requests. What its path
    /// options set goes before `attr`.
    pub fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> ibvrs_core::Result<()> {
        if mask.contains(IBV_QP_STATE) && attr.qp_state == IBV_QPS_RESET {
            return Err(ibvrs_core::Error::invalid("a QP of the Rust API cannot be reset"));
        }
        let options = &self.0.path.options;
        options.admit(&self.0.context, attr, mask)?;
        self.0
            .object
            .modify(&merge_attributes(Default::default(), &options.over(*attr), mask), mask)
    }

    /// `ibv_attach_mcast`, or `ibv_detach_mcast` if not `member`.
    pub fn set_multicast(&self, gid: &ibv_gid, lid: u16, member: bool) -> ibvrs_core::Result<()> {
        self.0.set_multicast(gid, lid, member)
    }
}

impl fmt::Debug for QpControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QpControl").field(&self.0.number).finish()
    }
}
