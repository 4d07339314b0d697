//! What a fabric's members are doing.

use std::fmt;

use ibvrs_abi::verbs::*;
use ibvrs_shm::{MemberReport, QpReport};

use crate::QpState;

/// One open context of `shm0`.
#[derive(Clone, Debug)]
pub struct Member {
    slot: u32,
    host: String,
    device: &'static str,
    pid: Option<u32>,
    answers: bool,
    counters: Counters,
    qps: Vec<Qp>,
}

impl Member {
    pub(super) fn new(report: MemberReport) -> Self {
        Self {
            slot: report.slot,
            host: report.host,
            device: report.device,
            pid: report.pid.and_then(|pid| pid.try_into().ok()),
            answers: report.answers,
            counters: Counters::new(&report.counters),
            qps: report.qps.iter().map(Qp::new).collect(),
        }
    }

    /// A number that no other member has now. A later one may get it again.
    pub fn slot(&self) -> u32 {
        self.slot
    }

    /// The name that its host was given, or else `net:` and the number of its network namespace.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Which of that host's devices it has open, such as `shm0`.
    pub fn device(&self) -> &str {
        self.device
    }

    /// Its process, if that is known and visible from this PID namespace.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// Whether it is running. One that is known to be stopped shows its QPs and counts all the same.
    pub fn answers(&self) -> bool {
        self.answers
    }

    /// The totals of its QPs, with those that it has destroyed.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Its queue pairs.
    pub fn qps(&self) -> &[Qp] {
        &self.qps
    }
}

/// A member's queue pair.
#[derive(Clone, Debug)]
pub struct Qp {
    number: u32,
    kind: QpKind,
    state: QpState,
    peer: Option<u32>,
    counters: Counters,
}

impl Qp {
    fn new(report: &QpReport) -> Self {
        let kind = match report.kind {
            IBV_QPT_RC => QpKind::Rc,
            IBV_QPT_UC => QpKind::Uc,
            IBV_QPT_UD => QpKind::Ud,
            IBV_QPT_XRC_SEND => QpKind::XrcSend,
            IBV_QPT_XRC_RECV => QpKind::XrcReceive,
            _ => QpKind::Unknown,
        };
        let state = QpState::of(report.state);
        let counters = Counters::new(&report.counters);
        Self { number: report.number, kind, state, peer: report.peer, counters }
    }

    /// Its number, which is unique in the fabric.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its transport.
    pub fn kind(&self) -> QpKind {
        self.kind
    }

    /// Its state.
    pub fn state(&self) -> QpState {
        self.state
    }

    /// The number of the QP that it is connected to.
    pub fn peer(&self) -> Option<u32> {
        self.peer
    }

    /// What it has done since it was created.
    pub fn counters(&self) -> Counters {
        self.counters
    }
}

/// The transport of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpKind {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// The initiator of an extended reliable connection.
    XrcSend,
    /// The target of one.
    XrcReceive,
    /// A value that this version does not know.
    Unknown,
}

impl fmt::Display for QpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC_SEND",
            Self::XrcReceive => "XRC_RECV",
            Self::Unknown => "unknown",
        })
    }
}

/// Counts of work requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counters {
    requests: u64,
    request_bytes: u64,
    receives: u64,
    receive_bytes: u64,
    errors: u64,
}

impl Counters {
    fn new(counters: &ibvrs_shm::Counters) -> Self {
        let &ibvrs_shm::Counters { requests, request_bytes, receives, receive_bytes, errors } =
            counters;
        Self { requests, request_bytes, receives, receive_bytes, errors }
    }

    /// Requests of the send queue that succeeded: sends, writes, reads and atomics.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// The bytes that those moved, in either direction.
    pub fn request_bytes(&self) -> u64 {
        self.request_bytes
    }

    /// Receives that succeeded.
    pub fn receives(&self) -> u64 {
        self.receives
    }

    /// The lengths of their messages.
    pub fn receive_bytes(&self) -> u64 {
        self.receive_bytes
    }

    /// Requests and receives that failed, apart from those that were only flushed.
    pub fn errors(&self) -> u64 {
        self.errors
    }
}
