//! What a device reports by itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Cookie};

/// The name of a CQ, a QP or an SRQ in events. No other queue of the process ever has it, so an
/// event that is read while its queue is being dropped names nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(pub(crate) Cookie);

impl QueueId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Something that happened to a device, to the port with a number, or to the queue with an id.
///
/// Dropping a queue drops its events that have not been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_async_event", "ibv_event_type"))]
pub enum Event {
    /// The device has failed or been removed. Calls fail from now on.
    #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
    DeviceFatal,
    /// The port has become active.
    #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
    PortActive(u8),
    /// The port is no longer active.
    #[doc(alias = "IBV_EVENT_PORT_ERR")]
    PortError(u8),
    /// The port has a new LID.
    #[doc(alias = "IBV_EVENT_LID_CHANGE")]
    LidChange(u8),
    /// The port's GID table has changed.
    #[doc(alias = "IBV_EVENT_GID_CHANGE")]
    GidChange(u8),
    /// The port's P_Key table has changed.
    #[doc(alias = "IBV_EVENT_PKEY_CHANGE")]
    PKeyChange(u8),
    /// The port has a new subnet manager.
    #[doc(alias = "IBV_EVENT_SM_CHANGE")]
    SubnetManagerChange(u8),
    /// The subnet manager asks the port's clients to register again.
    #[doc(alias = "IBV_EVENT_CLIENT_REREGISTER")]
    ClientReregister(u8),
    /// The speed of a link has changed.
    #[doc(alias = "IBV_EVENT_DEVICE_SPEED_CHANGE")]
    SpeedChange,
    /// The CQ has overrun or failed, and cannot be used any more.
    #[doc(alias = "IBV_EVENT_CQ_ERR")]
    CqError(QueueId),
    /// The QP has gone into the error state, with no completion that could say why.
    #[doc(alias = "IBV_EVENT_QP_FATAL")]
    QpFatal(QueueId),
    /// The QP has failed, because its peer sent an invalid request.
    #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
    QpRequestError(QueueId),
    /// The QP has failed, because its peer tried an access that no key allows.
    #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
    QpAccessError(QueueId),
    /// The QP has had its first packet before it was ready to send.
    #[doc(alias = "IBV_EVENT_COMM_EST")]
    Established(QueueId),
    /// The QP's paused send queue has drained.
    #[doc(alias = "IBV_EVENT_SQ_DRAINED")]
    SendQueueDrained(QueueId),
    /// The QP has moved to its alternative path.
    #[doc(alias = "IBV_EVENT_PATH_MIG")]
    PathMigrated(QueueId),
    /// The QP could not move to its alternative path.
    #[doc(alias = "IBV_EVENT_PATH_MIG_ERR")]
    PathMigrationError(QueueId),
    /// The QP has failed, and takes no more receives from its SRQ.
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    LastReceiveReached(QueueId),
    /// The SRQ has failed.
    #[doc(alias = "IBV_EVENT_SRQ_ERR")]
    SrqError(QueueId),
    /// The SRQ has fewer receives than [its limit](crate::SharedReceiveQueue::set_limit).
    #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
    SrqLimitReached(QueueId),
    /// An event that this version does not know.
    #[non_exhaustive]
    Unknown {
        /// Its value of `enum ibv_event_type`.
        code: u32,
    },
}

impl Event {
    pub(crate) fn from_raw(event: AsyncEvent) -> Self {
        let (port, id) = (event.element as u8, QueueId(event.element));
        match event.kind {
            IBV_EVENT_DEVICE_FATAL => Self::DeviceFatal,
            IBV_EVENT_PORT_ACTIVE => Self::PortActive(port),
            IBV_EVENT_PORT_ERR => Self::PortError(port),
            IBV_EVENT_LID_CHANGE => Self::LidChange(port),
            IBV_EVENT_GID_CHANGE => Self::GidChange(port),
            IBV_EVENT_PKEY_CHANGE => Self::PKeyChange(port),
            IBV_EVENT_SM_CHANGE => Self::SubnetManagerChange(port),
            IBV_EVENT_CLIENT_REREGISTER => Self::ClientReregister(port),
            IBV_EVENT_DEVICE_SPEED_CHANGE => Self::SpeedChange,
            IBV_EVENT_CQ_ERR => Self::CqError(id),
            IBV_EVENT_QP_FATAL => Self::QpFatal(id),
            IBV_EVENT_QP_REQ_ERR => Self::QpRequestError(id),
            IBV_EVENT_QP_ACCESS_ERR => Self::QpAccessError(id),
            IBV_EVENT_COMM_EST => Self::Established(id),
            IBV_EVENT_SQ_DRAINED => Self::SendQueueDrained(id),
            IBV_EVENT_PATH_MIG => Self::PathMigrated(id),
            IBV_EVENT_PATH_MIG_ERR => Self::PathMigrationError(id),
            IBV_EVENT_QP_LAST_WQE_REACHED => Self::LastReceiveReached(id),
            IBV_EVENT_SRQ_ERR => Self::SrqError(id),
            IBV_EVENT_SRQ_LIMIT_REACHED => Self::SrqLimitReached(id),
            ibv_event_type(code) => Self::Unknown { code },
        }
    }

    /// The port that the event is about, if it is about one.
    pub fn port(self) -> Option<u8> {
        match self {
            Self::PortActive(port)
            | Self::PortError(port)
            | Self::LidChange(port)
            | Self::GidChange(port)
            | Self::PKeyChange(port)
            | Self::SubnetManagerChange(port)
            | Self::ClientReregister(port) => Some(port),
            _ => None,
        }
    }

    /// The queue that the event is about, if it is about one.
    pub fn queue(self) -> Option<QueueId> {
        match self {
            Self::CqError(id)
            | Self::QpFatal(id)
            | Self::QpRequestError(id)
            | Self::QpAccessError(id)
            | Self::Established(id)
            | Self::SendQueueDrained(id)
            | Self::PathMigrated(id)
            | Self::PathMigrationError(id)
            | Self::LastReceiveReached(id)
            | Self::SrqError(id)
            | Self::SrqLimitReached(id) => Some(id),
            _ => None,
        }
    }
}
