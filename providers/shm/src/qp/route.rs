//! What a QP's attributes say about its requests: where they go, and how long they are tried.

use std::time::Duration;

use ibvrs_abi::verbs::*;
use ibvrs_core::rules::rnr_wait;

use crate::{context::Context, responder::Reason, shared::Packet};

/// No request gives up on a silent peer sooner, since a running process can be kept from the
/// processor for far longer than an adapter takes to answer. Adapters have such a floor too.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
pub struct Route {
    pub from: u32,
    pub to: u32,
    /// The type that the peer's QP must have.
    pub peer_kind: ibv_qp_type,
    pub path: ibv_ah_attr,
    /// The path key of its packets, and the one that it expects in the peer's.
    pub keys: [u32; 2],
    slid: u16,
    pub pkey_index: u16,
    /// The path MTU is 2 to this power.
    mtu_bits: u32,
    pub first_psn: u32,
    pub max_rd_atomic: u8,
    timeout: u8,
    retry_cnt: u8,
    pub rnr_retry: u8,
}

/// The `rnr_retry` that never runs out.
pub const FOR_EVER: u8 = 7;

impl Route {
    pub fn new(context: &Context, from: u32, kind: ibv_qp_type, attr: &ibv_qp_attr) -> Self {
        ibvrs_core::convert!(attr => Route {
            pkey_index, max_rd_atomic, timeout, retry_cnt, rnr_retry;
            from: from,
            to: attr.dest_qp_num & 0xff_ffff,
            peer_kind: if kind == IBV_QPT_XRC_SEND { IBV_QPT_XRC_RECV } else { kind },
            path: attr.ah_attr,
            keys: if kind == IBV_QPT_UD { [attr.qkey; 2] } else { context.port.path_keys(&attr.ah_attr) },
            slid: context.port.lid(),
            mtu_bits: attr.path_mtu.0 + 7,
            first_psn: attr.sq_psn & 0xff_ffff,
        })
    }

    /// The path MTU in bytes.
    #[inline(always)]
    pub fn mtu(&self) -> u32 {
        1 << self.mtu_bits
    }

    /// Completes the header of a request that has the packet sequence number `psn`.
    #[inline(always)]
    pub fn address(&self, request: Packet, psn: u32) -> Packet {
        let packets = (request.length.saturating_sub(1) >> self.mtu_bits) + 1;
        Packet {
            kind: self.peer_kind,
            from: self.from,
            to: self.to,
            qp: self.to,
            psn,
            next_psn: (psn + packets) & 0xff_ffff,
            mtu: self.mtu(),
            key: self.keys[0],
            sl: self.path.sl.into(),
            slid: self.slid,
            ..request
        }
    }

    /// The same with the P_Key that the port has now, which only the responder's full checks look at.
    #[inline(always)]
    pub fn address_in_full(&self, context: &Context, request: Packet, psn: u32) -> Packet {
        let pkey = context.port.pkey(self.pkey_index.into()).unwrap_or(0);
        Packet { pkey, ..self.address(request, psn) }
    }

    pub fn is_reliable(&self) -> bool {
        self.peer_kind != IBV_QPT_UC && self.peer_kind != IBV_QPT_UD
    }

    /// How long a request is tried for this reason, by the QP's timers and retry counts.
    pub fn patience(&self, reason: Reason) -> Duration {
        match reason {
            // A receiver in another PID namespace may be stopped unseen, and must not hold up the QP for ever.
            Reason::HandedOver if self.peer_kind == IBV_QPT_UD => LEAST_PATIENCE,
            Reason::Busy | Reason::HandedOver | Reason::InFlight(_) => Duration::MAX,
            _ if !self.is_reliable() => Duration::ZERO,
            Reason::Rnr(_) if self.rnr_retry == FOR_EVER => Duration::MAX,
            Reason::Rnr(code) => rnr_wait(code) * self.rnr_retry.into(),
            Reason::Timeout(_) if self.timeout == 0 => Duration::MAX,
            Reason::Timeout(_) => LEAST_PATIENCE
                .max(Duration::from_nanos(4096 << self.timeout) * (u32::from(self.retry_cnt) + 1)),
            _ => Duration::ZERO,
        }
    }
}
