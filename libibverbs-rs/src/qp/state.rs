//! The states of a QP.

use std::fmt;

use ibvrs_abi::verbs::*;

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_state")]
pub enum QpState {
    /// New, or reset.
    #[doc(alias = "IBV_QPS_RESET")]
    Reset,
    /// Receives can be posted.
    #[doc(alias = "IBV_QPS_INIT")]
    Init,
    /// It takes requests.
    #[doc(alias = "IBV_QPS_RTR")]
    ReadyToReceive,
    /// It sends them too.
    #[doc(alias = "IBV_QPS_RTS")]
    ReadyToSend,
    /// Its send queue is paused.
    #[doc(alias = "IBV_QPS_SQD")]
    SendQueueDrained,
    /// An unreliable QP's send has failed. It still receives.
    #[doc(alias = "IBV_QPS_SQE")]
    SendQueueError,
    /// All its requests are flushed.
    #[doc(alias = "IBV_QPS_ERR")]
    Error,
    /// A value that this version does not know.
    Unknown,
}

impl QpState {
    pub(crate) fn of(state: ibv_qp_state) -> Self {
        match state {
            IBV_QPS_RESET => Self::Reset,
            IBV_QPS_INIT => Self::Init,
            IBV_QPS_RTR => Self::ReadyToReceive,
            IBV_QPS_RTS => Self::ReadyToSend,
            IBV_QPS_SQD => Self::SendQueueDrained,
            IBV_QPS_SQE => Self::SendQueueError,
            IBV_QPS_ERR => Self::Error,
            _ => Self::Unknown,
        }
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "RESET",
            Self::Init => "INIT",
            Self::ReadyToReceive => "RTR",
            Self::ReadyToSend => "RTS",
            Self::SendQueueDrained => "SQD",
            Self::SendQueueError => "SQE",
            Self::Error => "ERR",
            Self::Unknown => "unknown",
        })
    }
}
