//! Why a request has not completed.

use std::time::Instant;

use ibvrs_abi::verbs::*;

/// Where the transport is unreliable, the request is dropped for any but the first four.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// It is wrong at the requester's own end.
    Local(ibv_wc_status, &'static str),
    /// Other requests are in its way for now. That never makes it fail.
    Busy,
    /// The responder's progress thread has it, and will wake ours.
    HandedOver,
    /// A link delays it, or its answer, until then.
    InFlight(Instant),
    /// An adapter would get no answer.
    Timeout(&'static str),
    /// The responder has no receive posted, and asks for a wait of this `min_rnr_timer`.
    Rnr(u32),
    /// The responder refuses it, and its QP fails with an asynchronous event.
    Nak(ibv_wc_status, &'static str),
    /// The same, but it is a completion that reports the error: that of the receive, or our own.
    Failed(ibv_wc_status, &'static str),
    PeerGone,
    /// The kernel does not let this thread copy it. It is then handed over.
    Unreachable,
}

/// A datagram that needs its receiver to run must not hold up those to others.
pub const STOPPED: Reason =
    Reason::Timeout("the receiver is stopped, and only it can take the datagram");

impl Reason {
    /// Whether another try would be pointless.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Local(..) | Self::Nak(..) | Self::Failed(..) | Self::PeerGone)
    }

    /// How the request ends if this lasts, and why.
    pub fn verdict(self) -> (ibv_wc_status, &'static str) {
        match self {
            Self::Local(status, why) | Self::Nak(status, why) | Self::Failed(status, why) => {
                (status, why)
            }
            Self::Timeout(why) => (IBV_WC_RETRY_EXC_ERR, why),
            Self::Busy | Self::HandedOver | Self::InFlight(_) | Self::Unreachable => {
                (IBV_WC_RETRY_EXC_ERR, "the peer's memory is closed to us, and it does not run")
            }
            Self::Rnr(_) => (IBV_WC_RNR_RETRY_EXC_ERR, "the peer has no receive posted"),
            Self::PeerGone => (IBV_WC_RETRY_EXC_ERR, "the peer has closed the device or died"),
        }
    }

    /// For another process. It is never 0, and lacks the text.
    pub fn encode(self) -> u32 {
        let (kind, detail) = match self {
            Self::Busy | Self::HandedOver | Self::InFlight(_) => (1, 0),
            Self::Timeout(_) | Self::PeerGone => (2, 0),
            Self::Rnr(timer) => (3, timer % 32),
            Self::Nak(status, _) => (4, status.0),
            Self::Failed(status, _) => (5, status.0),
            Self::Local(..) | Self::Unreachable => (5, IBV_WC_REM_OP_ERR.0),
        };
        kind << 8 | detail
    }

    pub fn decode(code: u32) -> Self {
        const WHY: &str = "the peer has refused it, and says why if IBVRS_LOG is set there";

        let status = ibv_wc_status((code & 0xff).clamp(1, IBV_WC_GENERAL_ERR.0));
        match code >> 8 {
            1 => Self::Busy,
            2 => Self::Timeout(WHY),
            3 => Self::Rnr(code % 32),
            4 => Self::Nak(status, WHY),
            _ => Self::Failed(status, WHY),
        }
    }
}
