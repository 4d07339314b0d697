//! A request as its responder sees it: what the headers of its packets would say on a wire.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use super::{Access, Cq, Details, Entry, NotAdded, Receives, SRQ, Settings, Status, Urgency};
use crate::os;

/// The room for a GRH at the start of a datagram's receive.
pub const GRH: u32 = size_of::<ibv_grh>() as u32;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Packet {
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    /// The type of the responder, or [`SRQ`].
    pub kind: ibv_qp_type,
    pub from: u32,
    /// The number of the responder, which on XRC is first the QP and then the SRQ.
    pub to: u32,
    /// The number of the QP in either case.
    pub qp: u32,
    /// Its first packet sequence number, and that of the request after it.
    pub psn: u32,
    pub next_psn: u32,
    /// The requester's path MTU, in bytes.
    pub mtu: u32,
    /// That of a datagram includes the GRH.
    pub length: u32,
    /// Where its data starts: after the GRH in a datagram that has none, and otherwise at 0.
    pub start: u32,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
    pub rkey: u32,
    /// A datagram's Q_Key, or what a connected QP's address comes to.
    pub key: u32,
    pub pkey: u16,
    pub sl: u16,
    pub slid: u16,
    /// To an XRC QP: that the SRQ has refused the request, in the responder's own code. Or 0.
    pub refusal: u16,
    pub address: u64,
    /// What an atomic adds or compares, and what it swaps in.
    pub operands: [u64; 2],
}

/// How far a request has come. The requester keeps this, and goes on from here after any interruption.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Progress {
    /// Whether the responder's PSN has moved past it, and in which of that one's generations.
    pub is_accepted: u32,
    pub generation: u32,
    /// The bytes before this one are in place.
    pub done: u32,
    pub has_invalidated: u32,
    /// What an XRC QP passes on to the SRQ.
    pub access: ibv_access_flags,
    pub min_rnr_timer: u32,
    pub xrcd: u64,
}

impl Packet {
    #[inline(always)]
    pub fn is_atomic(&self) -> bool {
        matches!(self.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
    }

    /// Whether it changes one word in one step, as an atomic write does too.
    #[inline(always)]
    pub fn is_indivisible(&self) -> bool {
        self.is_atomic() || self.opcode == IBV_WR_ATOMIC_WRITE
    }

    /// Whether data comes back.
    #[inline(always)]
    pub fn reads(&self) -> bool {
        self.opcode == IBV_WR_RDMA_READ || self.is_atomic()
    }

    /// Whether it counts towards `max_rd_atomic` and `max_dest_rd_atomic`.
    pub fn needs_resources(&self) -> bool {
        self.reads() || self.opcode == IBV_WR_ATOMIC_WRITE
    }

    /// Whether its data goes into a receive.
    #[inline(always)]
    pub fn is_send(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV)
    }

    #[inline(always)]
    pub fn consumes_a_receive(&self) -> bool {
        self.is_send() || self.opcode == IBV_WR_RDMA_WRITE_WITH_IMM
    }

    /// What the responder's QP and the remote key must allow.
    #[inline(always)]
    pub fn rights(&self) -> ibv_access_flags {
        match self.opcode {
            IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
            _ if self.is_atomic() => IBV_ACCESS_REMOTE_ATOMIC,
            _ if self.is_send() => ibv_access_flags::empty(),
            _ => IBV_ACCESS_REMOTE_WRITE,
        }
    }

    /// What an atomic or an atomic write leaves in a word that holds `old`.
    #[inline(always)]
    pub fn applied_to(&self, old: u64) -> u64 {
        let [first, second] = self.operands;
        match self.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(first),
            IBV_WR_ATOMIC_CMP_AND_SWP if old != first => old,
            _ => second,
        }
    }

    /// Checks that a QP with these settings takes it, or says why an adapter would not answer.
    #[inline(always)]
    pub fn is_heard(&self, settings: &Settings, status: Status) -> Result<(), &'static str> {
        if !status.is_ready() || settings.kind() != self.kind {
            Err("the peer's QP is not in RTR or RTS, is of another type, or does not exist")
        } else if self.kind != IBV_QPT_UD && settings.peer.load(Relaxed) != self.from {
            Err("the peer's QP is connected to another QP")
        } else if settings.key.load(Relaxed) == self.key {
            Ok(())
        } else if self.kind == IBV_QPT_UD {
            Err("the receiver has another Q_Key")
        } else {
            Err("the peer's QP expects another dlid, or on RoCE other GIDs or another type of GID")
        }
    }

    /// Completes the receive that it has consumed.
    #[inline(always)]
    pub fn complete(
        &self,
        access: &Access<'_>,
        (receives, tag): (&Receives<'_>, u16),
        cq: &Cq<'_>,
        status: ibv_wc_status,
    ) -> Result<(), NotAdded> {
        let (is_good, stamps) = (status == IBV_WC_SUCCESS, cq.record.stamps.load(Relaxed) != 0);
        let is_connected = matches!(self.kind, IBV_QPT_RC | IBV_QPT_UC);
        let is_plain = self.opcode == IBV_WR_SEND && is_connected && is_good && !stamps;
        let length = (is_plain && self.length <= Entry::LONGEST).then_some(self.length);
        if length.is_none() {
            let time = if stamps { os::clock() } else { 0 };
            let details = Details { time, ..self.details(status) };
            receives.set_details(access, tag, &details).map_err(|_| NotAdded::Evicted)?;
        }
        let urgency = Urgency::of(!is_good || self.flags.contains(IBV_SEND_SOLICITED));
        cq.push(access, Entry::new(self.to, tag, urgency, length))
    }

    #[inline(always)]
    fn details(&self, status: ibv_wc_status) -> Details {
        let (from, to, sl) =
            (self.from, if self.kind == SRQ { self.qp } else { self.slid.into() }, self.sl as u8);
        let is_write = self.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        let failed = Details { status, is_write, sl, from, to, ..Details::default() };
        let (mut flags, immediate) = match self.opcode {
            _ if status != IBV_WC_SUCCESS => return failed,
            IBV_WR_SEND => (ibv_wc_flags::empty(), 0),
            IBV_WR_SEND_WITH_INV => (IBV_WC_WITH_INV, self.immediate),
            _ => (IBV_WC_WITH_IMM, self.immediate),
        };
        flags.set(IBV_WC_GRH, self.kind == IBV_QPT_UD && self.start == 0);
        Details { length: self.length, flags, immediate, ..failed }
    }
}
