//! The ways in which a request can fail.

use std::io::ErrorKind;

use ibvrs_abi::verbs::*;

/// Why a request failed. After any of these, a connected QP is in the error state, and its other
/// requests are [flushed](Self::Flushed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[doc(alias("ibv_wc_status", "ibv_wc_status_str"))]
pub enum Failure {
    /// `IBV_WC_WR_FLUSH_ERR`.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    #[error("it was flushed, because its QP has failed or been shut down")]
    Flushed,
    /// `IBV_WC_RETRY_EXC_ERR`.
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    #[error("the peer did not answer within the QP's timeout and retries")]
    RetryExceeded,
    /// `IBV_WC_RNR_RETRY_EXC_ERR`.
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    #[error("the peer had no receive posted within the QP's RNR retries")]
    RnrRetryExceeded,
    /// `IBV_WC_REM_ACCESS_ERR`.
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    #[error("the peer refused the key, the range or the kind of access")]
    RemoteAccess,
    /// `IBV_WC_REM_INV_REQ_ERR`.
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    #[error("the peer found it invalid, such as longer than its receive")]
    RemoteInvalidRequest,
    /// `IBV_WC_REM_OP_ERR`.
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    #[error("the peer could not carry it out")]
    RemoteOperation,
    /// `IBV_WC_LOC_LEN_ERR`.
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    #[error("the message is longer than the receive, or than the port allows")]
    LocalLength,
    /// `IBV_WC_LOC_PROT_ERR`.
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    #[error("a local key or range is not valid for it")]
    LocalProtection,
    /// `IBV_WC_LOC_ACCESS_ERR`.
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    #[error("the peer's write with immediate data was refused here")]
    LocalAccess,
    /// `IBV_WC_LOC_QP_OP_ERR`.
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    #[error("the device found the QP or the request inconsistent")]
    LocalQpOperation,
    /// `IBV_WC_MW_BIND_ERR`.
    #[doc(alias = "IBV_WC_MW_BIND_ERR")]
    #[error("the window could not be bound or unbound")]
    WindowBind,
    /// `IBV_WC_BAD_RESP_ERR`.
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    #[error("the peer's answer made no sense")]
    BadResponse,
    /// `IBV_WC_FATAL_ERR`.
    #[doc(alias = "IBV_WC_FATAL_ERR")]
    #[error("the device has failed")]
    Fatal,
    /// `IBV_WC_GENERAL_ERR`.
    #[doc(alias = "IBV_WC_GENERAL_ERR")]
    #[error("the device reports a general error")]
    General,
    /// A status that this version does not know.
    #[error("the device reports status {code}")]
    #[non_exhaustive]
    Unknown {
        /// Its value of `enum ibv_wc_status`.
        code: u32,
    },
}

impl Failure {
    const STATUSES: [(Self, ibv_wc_status); 14] = [
        (Self::Flushed, IBV_WC_WR_FLUSH_ERR),
        (Self::RetryExceeded, IBV_WC_RETRY_EXC_ERR),
        (Self::RnrRetryExceeded, IBV_WC_RNR_RETRY_EXC_ERR),
        (Self::RemoteAccess, IBV_WC_REM_ACCESS_ERR),
        (Self::RemoteInvalidRequest, IBV_WC_REM_INV_REQ_ERR),
        (Self::RemoteOperation, IBV_WC_REM_OP_ERR),
        (Self::LocalLength, IBV_WC_LOC_LEN_ERR),
        (Self::LocalProtection, IBV_WC_LOC_PROT_ERR),
        (Self::LocalAccess, IBV_WC_LOC_ACCESS_ERR),
        (Self::LocalQpOperation, IBV_WC_LOC_QP_OP_ERR),
        (Self::WindowBind, IBV_WC_MW_BIND_ERR),
        (Self::BadResponse, IBV_WC_BAD_RESP_ERR),
        (Self::Fatal, IBV_WC_FATAL_ERR),
        (Self::General, IBV_WC_GENERAL_ERR),
    ];

    #[cold]
    pub(crate) fn of(status: ibv_wc_status) -> Self {
        let known = Self::STATUSES.iter().find(|(_, known)| *known == status);
        known.map_or(Self::Unknown { code: status.0 }, |(failure, _)| *failure)
    }

    pub(crate) fn status(self) -> ibv_wc_status {
        if let Self::Unknown { code } = self {
            return ibv_wc_status(code);
        }
        let known = Self::STATUSES.iter().find(|(known, _)| *known == self);
        known.map_or(IBV_WC_GENERAL_ERR, |(_, status)| *status)
    }

    pub(crate) fn kind(self) -> ErrorKind {
        match self {
            Self::Flushed => ErrorKind::ConnectionAborted,
            Self::RetryExceeded | Self::RnrRetryExceeded => ErrorKind::TimedOut,
            Self::RemoteAccess | Self::LocalProtection | Self::LocalAccess => {
                ErrorKind::PermissionDenied
            }
            Self::RemoteInvalidRequest | Self::LocalLength | Self::WindowBind => {
                ErrorKind::InvalidInput
            }
            _ => ErrorKind::Other,
        }
    }
}
