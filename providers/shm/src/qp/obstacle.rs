//! What can stand in a request's way, and what comes of it.

use ibvrs_abi::verbs::*;

use crate::{node::Node, shared::Unfit};

/// Why the first request has not been carried out. Where the transport is unreliable, it is dropped
/// for any but the first two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It is wrong at our own end.
    Local(ibv_wc_status, &'static str),
    /// The peer has to run for a moment, which an adapter would not need.
    Busy(&'static str),
    /// An adapter would get no answer.
    Silence(&'static str),
    /// The peer has no receive posted, and asks for waits of this `min_rnr_timer`.
    NoReceive(u32),
    /// The peer's receive cannot take it, and completes with an error.
    Unfit(Unfit),
    /// The peer's QP refuses it, and fails with an event.
    Refusal(ibv_wc_status, &'static str),
    PeerGone,
}

impl Obstacle {
    /// How the request ends if this lasts, and why.
    pub fn verdict(self) -> (ibv_wc_status, &'static str) {
        match self {
            Self::Local(status, why) | Self::Refusal(status, why) => (status, why),
            Self::Busy(why) | Self::Silence(why) => (IBV_WC_RETRY_EXC_ERR, why),
            Self::NoReceive(_) => (IBV_WC_RNR_RETRY_EXC_ERR, "the peer has no receive posted"),
            Self::Unfit(Unfit::TooShort) => {
                (IBV_WC_REM_INV_REQ_ERR, "the peer's receive is too short")
            }
            Self::Unfit(Unfit::Protection(why)) => (IBV_WC_REM_OP_ERR, why),
            Self::PeerGone => (IBV_WC_RETRY_EXC_ERR, "the peer has closed the device or died"),
        }
    }
}

/// Checks that the port would pass a packet to `gid`, between QPs with these P_Key indices.
#[cold]
pub fn check_port(node: &Node, gid: Option<ibv_gid>, pkeys: [u32; 2]) -> Result<(), Obstacle> {
    let (port, own) = (node.member.port(), node.member.fabric().gid());
    Err(Obstacle::Silence(if !port.is_up() {
        "the port is down"
    } else if gid.is_some_and(|gid| !port.has_gid(gid, own)) {
        "no port has the destination GID"
    } else if !port.share_a_partition(pkeys[0], pkeys[1]) {
        "the P_Keys of the two QPs do not match"
    } else {
        return Ok(());
    }))
}
