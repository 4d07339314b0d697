//! What a board says of each object. A field that names another record has one more than its index, or 0.

use ibvrs_abi::verbs::*;

use super::{Entry, Record};
pub use crate::meter::{Receiving, Sending};
use crate::shared::{Text, U32, U64, records};

/// The `kind` of an SRQ's record.
pub const SRQ: ibv_qp_type = ibv_qp_type(0);

records! {
    /// A QP by its number, or an SRQ by its address.
    #[repr(align(64))]
    pub struct QueueRecord {
        entry: Entry,
        pub(crate) address: U64,
        /// For the ops table's own use.
        pub(crate) below: U64,
        pub(crate) context: U32,
        pub(crate) kind: U32,
        pub(crate) state: U32,
        pub(crate) signals_all: U32,
        pub(crate) max_send_sge: U32,
        pub(crate) max_recv_sge: U32,
        pub(crate) srq: U32,
        pub(crate) pd: U32,
        pub(crate) send_cq: U32,
        pub(crate) recv_cq: U32,
        /// What was granted.
        pub max_send_wr: U32,
        /// Likewise.
        pub max_recv_wr: U32,
        pub(crate) max_inline_data: U32,
        /// The length of the longest receive that was ever posted.
        pub(crate) longest_receive: U32,
        /// When it was made or last reset, and when it then came to RTR.
        pub(crate) reset_at: U64,
        pub(crate) ready_at: U64,
        pub(crate) path: Path,
        /// Its device's name.
        pub device: Text<4>,
        /// The counters of its send queue.
        pub sending: Sending,
        /// Those of its receives.
        pub receiving: Receiving,
        pub(crate) messages: Count,
        pub(crate) receives: Count,
        pub(crate) received: Count,
    }

    /// A count since the last reset, of messages that take a receive, receives posted, or receives completed.
    /// Unlike the counters, it is exact.
    #[repr(align(64))]
    pub(crate) struct Count {
        pub value: U64,
    }

    /// The attributes of a QP. An address is a digest of a LID or a GID, and of the network that it is on.
    pub(crate) struct Path {
        pub destination: U64,
        /// Some of its port's addresses. The first is its source.
        pub addresses: [U64; 8],
        pub dgid: [U64; 2],
        pub dlid: U32,
        pub dest_qp_num: U32,
        pub path_mtu: U32,
        pub port_num: U32,
        pub qkey: U32,
        pub sq_psn: U32,
        pub rq_psn: U32,
        pub qp_access_flags: U32,
        pub max_rd_atomic: U32,
        pub max_dest_rd_atomic: U32,
        pub min_rnr_timer: U32,
        pub rnr_retry: U32,
        pub retry_cnt: U32,
        pub timeout: U32,
    }

    /// A region by its lkey, and again by its rkey if that differs.
    pub(crate) struct Key {
        entry: Entry,
        /// The address of the `ibv_mr`.
        pub region: U64,
        pub iova: U64,
        pub length: U64,
        /// Where its bytes are in the process, or 0 if they are not pinned there.
        pub start: U64,
        /// The latest of those that have been unmapped.
        pub lost: [U64; 2],
        pub context: U32,
        pub pd: U32,
        pub access: U32,
        pub is_local: U32,
        pub is_remote: U32,
        /// The queue that used it last.
        pub user: U32,
    }

    /// A CQ by its address. Times are the watchdog's ticks.
    #[repr(align(64))]
    pub(crate) struct CqRecord {
        entry: Entry,
        pub below: U64,
        pub channel: U64,
        pub channel_fd: U32,
        pub context: U32,
        /// 0 if it ignores overruns.
        pub cqe: U32,
        /// How many completions the work in flight will give, and whether those were ever too many.
        pub expected: U32,
        pub was_oversubscribed: U32,
        pub has_overrun: U32,
        /// How often it has been armed without an event, up to 2.
        pub arms: U32,
        pub was_armed: U32,
        pub is_solicited_only: U32,
        /// The queue that had a completion for it when it was armed, until it is polled.
        pub missed: U32,
        pub touched_at: U32,
        pub empty_at: U32,
        /// Whether it has been said that nothing will wake the program for it.
        pub is_reported: U32,
    }

    /// An address handle by its address.
    pub(crate) struct AhRecord {
        entry: Entry,
        pub context: U32,
        pub destination: U64,
    }
}

macro_rules! tables {
    ($($record:ident: $table:literal $bits:literal,)*) => {$(
        impl Record for $record {
            const TABLE: usize = $table;
            const BUCKET_BITS: u32 = $bits;

            #[inline(always)]
            fn entry(&self) -> &Entry {
                &self.entry
            }
        }
    )*};
}

tables! { QueueRecord: 0 13, Key: 1 16, CqRecord: 2 11, AhRecord: 3 13, }

impl QueueRecord {
    /// Its type, or [`SRQ`].
    #[inline(always)]
    pub fn kind(&self) -> ibv_qp_type {
        ibv_qp_type(self.kind.get())
    }

    /// Its state, as far as calls, completions and events have shown it.
    #[inline(always)]
    pub fn state(&self) -> ibv_qp_state {
        ibv_qp_state(self.state.get())
    }

    /// The number of a QP.
    pub fn number(&self) -> u32 {
        self.entry.key() as u32
    }

    /// That of the QP that it is connected to.
    pub fn peer(&self) -> Option<u32> {
        (self.is_connected() && self.ready_at.get() != 0).then(|| self.path.dest_qp_num.get())
    }

    /// The index of its SRQ's record.
    #[inline(always)]
    pub fn srq(&self) -> Option<u32> {
        self.srq.get().checked_sub(1)
    }

    /// What tells it from the other queues that the process ever has.
    pub fn identity(&self) -> (u64, u64) {
        (self.address.get(), self.entry.key())
    }

    #[inline(always)]
    pub(crate) fn is_connected(&self) -> bool {
        matches!(self.kind(), IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV)
    }

    /// Whether it exists, and takes what arrives.
    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        self.entry.is_live() && (IBV_QPS_RTR.0..=IBV_QPS_SQE.0).contains(&self.state.get())
    }

    pub(crate) fn has_address(&self, address: u64) -> bool {
        address != 0 && self.path.addresses.iter().any(|it| it.get() == address)
    }
}

impl std::fmt::Display for QueueRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind() {
            SRQ => write!(f, "the SRQ at {:#x}", self.address.get()),
            _ => write!(f, "QP {} of {}", self.number(), self.device.get()),
        }
    }
}

impl Key {
    pub fn access(&self) -> ibv_access_flags {
        ibv_access_flags(self.access.get())
    }

    /// How far into the region these bytes start, if all are inside it.
    #[inline(always)]
    pub fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.checked_sub(self.iova.get())?;
        (offset.checked_add(length)? <= self.length.get()).then_some(offset)
    }

    /// Whether the program has unmapped any of the bytes at this offset.
    #[inline(always)]
    pub fn has_lost(&self, offset: u64, length: u64) -> bool {
        let start = self.start.get().wrapping_add(offset);
        start < self.lost[1].get() && self.lost[0].get() < start.wrapping_add(length)
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the region of {} bytes at {:#x}", self.length.get(), self.iova.get())
    }
}
