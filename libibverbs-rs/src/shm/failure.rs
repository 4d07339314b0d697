//! The ways in which a request can be made to fail.

use ibvrs_abi::verbs::*;

/// The status of a request that [is made to fail](super::Fabric::fail_request).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failure {
    /// `IBV_WC_RETRY_EXC_ERR`, as if the peer never answered.
    RetryExceeded,
    /// `IBV_WC_RNR_RETRY_EXC_ERR`, as if the peer had no receive for it.
    RnrRetryExceeded,
    /// `IBV_WC_REM_ACCESS_ERR`, as if the peer refused its key or its range.
    RemoteAccess,
    /// `IBV_WC_REM_INV_REQ_ERR`, as if the peer found it invalid.
    RemoteInvalidRequest,
    /// `IBV_WC_REM_OP_ERR`, as if the peer could not carry it out.
    RemoteOperation,
    /// `IBV_WC_LOC_LEN_ERR`, as if it was too long.
    LocalLength,
    /// `IBV_WC_LOC_PROT_ERR`, as if a local key or range was wrong.
    LocalProtection,
    /// `IBV_WC_LOC_QP_OP_ERR`, as if the QP was inconsistent.
    LocalQpOperation,
    /// `IBV_WC_BAD_RESP_ERR`, as if the answer made no sense.
    BadResponse,
    /// `IBV_WC_FATAL_ERR`, as if the device failed.
    Fatal,
    /// `IBV_WC_GENERAL_ERR`, as if anything else went wrong.
    General,
}

impl Failure {
    pub(super) fn status(self) -> ibv_wc_status {
        match self {
            Self::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
            Self::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
            Self::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
            Self::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
            Self::RemoteOperation => IBV_WC_REM_OP_ERR,
            Self::LocalLength => IBV_WC_LOC_LEN_ERR,
            Self::LocalProtection => IBV_WC_LOC_PROT_ERR,
            Self::LocalQpOperation => IBV_WC_LOC_QP_OP_ERR,
            Self::BadResponse => IBV_WC_BAD_RESP_ERR,
            Self::Fatal => IBV_WC_FATAL_ERR,
            Self::General => IBV_WC_GENERAL_ERR,
        }
    }
}
