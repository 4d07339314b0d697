//! What is kept of a request from its post to its completion.

use std::{collections::VecDeque, fmt};

use ibvrs_abi::verbs::*;
use ibvrs_core::SpinLock;
use smallvec::SmallVec;

use super::{budget::Sampler, connection::Link};
use crate::{finding::Site, trace::Span};

/// Where a request goes.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "they are the fields of `ibv_send_wr`")]
pub enum Target {
    #[default]
    None,
    Memory {
        remote_addr: u64,
        rkey: u32,
    },
    Datagram {
        ah: u64,
        remote_qpn: u32,
        remote_qkey: u32,
    },
}

/// A request, or a receive.
#[derive(Default)]
#[allow(missing_docs, reason = "they are the fields of `ibv_send_wr`")]
pub struct Work {
    pub wr_id: u64,
    /// `None` for a receive.
    pub opcode: Option<ibv_wr_opcode>,
    pub flags: ibv_send_flags,
    /// As the program gave it. `sges` has no more than the queue takes.
    pub num_sge: i32,
    pub sges: SmallVec<[ibv_sge; 1]>,
    pub length: u64,
    pub target: Target,
}

impl Work {
    /// Gives it these buffers. It has none yet.
    #[inline(always)]
    pub fn set_sges(&mut self, num_sge: i32, sges: &[ibv_sge]) {
        self.num_sge = num_sge;
        (self.sges, self.length) = match *sges {
            [only] => (SmallVec::from_buf([only]), only.length.into()),
            _ => (SmallVec::from_slice(sges), sges.iter().map(|it| u64::from(it.length)).sum()),
        };
    }

    #[inline(always)]
    pub(super) fn is_atomic(&self) -> bool {
        matches!(self.opcode, Some(IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD))
    }

    /// Whether it needs the resources that `max_rd_atomic` counts.
    #[inline(always)]
    pub(super) fn fetches(&self) -> bool {
        self.is_atomic() || self.opcode == Some(IBV_WR_RDMA_READ)
    }

    /// Whether the device writes to its buffers.
    #[inline(always)]
    pub(super) fn is_written(&self) -> bool {
        self.opcode.is_none() || self.fetches()
    }

    /// Whether its data goes into a receive.
    #[inline(always)]
    pub(super) fn is_send(&self) -> bool {
        matches!(self.opcode, Some(IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV))
    }

    #[inline(always)]
    pub(super) fn takes_a_receive(&self) -> bool {
        self.is_send() || self.opcode == Some(IBV_WR_RDMA_WRITE_WITH_IMM)
    }

    /// The SGEs that name memory by a key, with their places in the list.
    #[inline(always)]
    pub(super) fn buffers(&self) -> impl Iterator<Item = (usize, &ibv_sge)> {
        let is_inline = self.flags.contains(IBV_SEND_INLINE) && !self.fetches();
        self.sges.iter().enumerate().filter(move |(_, sge)| !is_inline && sge.length != 0)
    }

    /// The flag that the peer's QP and region need.
    #[inline(always)]
    pub(super) fn remote_access(&self) -> ibv_access_flags {
        match self.opcode {
            Some(IBV_WR_RDMA_READ) => IBV_ACCESS_REMOTE_READ,
            Some(IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_ATOMIC_WRITE) => {
                IBV_ACCESS_REMOTE_WRITE
            }
            _ if self.is_atomic() => IBV_ACCESS_REMOTE_ATOMIC,
            _ => ibv_access_flags::empty(),
        }
    }

    pub(super) fn name(&self) -> String {
        self.opcode.map_or("receive".to_owned(), |opcode| format!("{opcode:?}"))
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} with wr_id {:#x} ({} bytes", self.name(), self.wr_id, self.length)?;
        if let Some((_, sge)) = self.buffers().next() {
            write!(f, " at {:#x} with lkey {:#x}", sge.addr, sge.lkey)?;
        }
        match self.target {
            Target::None => {}
            Target::Memory { remote_addr, rkey } => {
                write!(f, ", remote_addr {remote_addr:#x}, rkey {rkey:#x}")?
            }
            Target::Datagram { remote_qpn, remote_qkey, .. } => {
                write!(f, ", remote_qpn {remote_qpn}, remote_qkey {remote_qkey:#x}")?
            }
        }
        f.write_str(")")
    }
}

/// Work that has been posted.
pub struct Posted {
    pub work: Work,
    /// Its place among all of its queue's work.
    pub serial: u64,
    /// Its place among the messages that take a receive, from 1 after each reset, or 0.
    pub message: u64,
    pub tick: u32,
    /// The count of unmappings when it was posted.
    pub losses: u32,
    pub is_signalled: bool,
    /// Whether a mistake in it has been reported.
    pub is_reported: bool,
    pub span: Span,
    pub inspection: Option<Box<Inspection>>,
}

/// What the costly checks have noted of it.
#[derive(Clone)]
pub struct Inspection {
    pub site: Site,
    /// Of the bytes that the device is to read.
    pub digest: Option<u64>,
    /// The count of what had come from the peer.
    pub answers: u64,
}

impl Posted {
    /// As a constant it is copied in one piece, and not built first.
    pub const BLANK: Self = Self {
        work: Work {
            wr_id: 0,
            opcode: None,
            flags: ibv_send_flags(0),
            num_sge: 0,
            sges: SmallVec::new_const(),
            length: 0,
            target: Target::None,
        },
        serial: 0,
        message: 0,
        tick: 0,
        losses: 0,
        is_signalled: false,
        is_reported: false,
        span: Span::NONE,
        inspection: None,
    };

    pub fn site(&self) -> Option<&Site> {
        self.inspection.as_ref().map(|it| &it.site)
    }
}

/// A send queue or a receive queue.
#[derive(Default)]
pub struct Pending {
    /// Oldest first.
    pub work: VecDeque<Posted>,
    pub serial: u64,
    /// The tick at which some work last ended.
    pub moved_at: u32,
    /// Whether its present stall has been reported.
    pub is_stalled: bool,
    /// How many of the latest requests are not signalled.
    pub unsignalled: u32,
    pub sampler: Sampler,
    /// The peer's QP, if it is on this machine.
    pub link: Option<Link>,
    /// How often that has been wanted since the QP came to RTR, other than for a request.
    pub searches: u32,
    /// For the watchdog: the count of completed receives when a message was first seen waiting, and the tick.
    pub waiting: Option<(u64, u32)>,
    /// Of an SRQ: whether its QPs have different CQs.
    pub has_many_cqs: bool,
}

/// The work of a QP or an SRQ. No lock is held during a call of the provider's, or while a finding is reported.
#[derive(Default)]
#[repr(align(64))]
pub struct InFlight {
    pub sends: SpinLock<Pending>,
    pub receives: SpinLock<Pending>,
    /// The requests between `ibv_wr_start` and `ibv_wr_complete`.
    pub series: SpinLock<Vec<Work>>,
}
