//! Events, and the counts that make destroying their objects safe.

use ibvrs_abi::verbs::*;

/// The value that an object's events carry, chosen by whoever created it.
pub type Cookie = u64;

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AsyncEvent {
    /// What happened.
    pub kind: ibv_event_type,
    /// A [`Cookie`] or a port number, as [`Subject::of`] the kind says.
    pub element: u64,
}

/// What an asynchronous event is about.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Subject {
    Cq,
    Qp,
    Srq,
    Wq,
    /// A port, or the whole device.
    Port,
}

impl Subject {
    /// The subject of events of this kind.
    pub fn of(kind: ibv_event_type) -> Self {
        match kind {
            IBV_EVENT_CQ_ERR => Self::Cq,
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_COMM_EST
            | IBV_EVENT_SQ_DRAINED
            | IBV_EVENT_PATH_MIG
            | IBV_EVENT_PATH_MIG_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => Self::Qp,
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => Self::Srq,
            IBV_EVENT_WQ_FATAL => Self::Wq,
            _ => Self::Port,
        }
    }
}

/// How many events of a destroyed object were ever read. Those not yet read are gone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EventCounts {
    /// From a completion channel.
    pub completion: u32,
    /// From the device's asynchronous events.
    pub asynchronous: u32,
}
