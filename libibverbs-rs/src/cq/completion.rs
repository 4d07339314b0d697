//! What comes back when a request has finished.

use std::fmt;

use ibvrs_abi::verbs::*;

use crate::{
    Buffer, Error, Failure, Result,
    in_flight::{Entry, UNKNOWN},
};

/// What a request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_opcode")]
pub enum Operation {
    /// A send.
    #[doc(alias = "IBV_WC_SEND")]
    Send,
    /// An RDMA write.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write,
    /// An RDMA read.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read,
    /// A compare-and-swap.
    #[doc(alias = "IBV_WC_COMP_SWAP")]
    CompareSwap,
    /// A fetch-and-add.
    #[doc(alias = "IBV_WC_FETCH_ADD")]
    FetchAdd,
    /// The binding of a window.
    #[doc(alias = "IBV_WC_BIND_MW")]
    Bind,
    /// The unbinding of one.
    #[doc(alias = "IBV_WC_LOCAL_INV")]
    Unbind,
    /// A receive.
    #[doc(alias = "IBV_WC_RECV")]
    Receive,
    /// A receive that a peer's write with immediate data has used up. Its buffer is empty.
    #[doc(alias = "IBV_WC_RECV_RDMA_WITH_IMM")]
    WriteReceived,
    /// A raw request that failed, of which the device does not tell.
    Unknown,
}

impl Operation {
    #[inline]
    fn of(opcode: ibv_wc_opcode) -> Self {
        match opcode {
            IBV_WC_SEND => Self::Send,
            IBV_WC_RDMA_WRITE => Self::Write,
            IBV_WC_RDMA_READ => Self::Read,
            IBV_WC_COMP_SWAP => Self::CompareSwap,
            IBV_WC_FETCH_ADD => Self::FetchAdd,
            IBV_WC_BIND_MW => Self::Bind,
            IBV_WC_LOCAL_INV => Self::Unbind,
            IBV_WC_RECV => Self::Receive,
            IBV_WC_RECV_RDMA_WITH_IMM => Self::WriteReceived,
            _ => Self::Unknown,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::CompareSwap => "compare-and-swap",
            Self::FetchAdd => "fetch-and-add",
            Self::Bind => "bind window",
            Self::Unbind => "unbind window",
            Self::Receive | Self::WriteReceived => "receive",
            Self::Unknown => "raw request",
        }
    }
}

#[cold]
fn failed(opcode: ibv_wc_opcode, status: ibv_wc_status) -> Error {
    Error::new(Operation::of(opcode).name(), Failure::of(status))
}

/// The end of a request, with its buffer if it had one. It may have failed: see
/// [`check`](Self::check).
#[must_use = "the request may have failed"]
// An error that shares a `Result` with this overlays only the first two fields. So where a poll is inlined, the fields stay
// in registers, and those that the caller does not read are never loaded.
#[repr(C)]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    /// As the device wrote it, which for an unsignalled request was of a later one.
    pub(crate) wc: ibv_wc,
    /// 0 if the CQ notes none.
    pub(super) stamp: u64,
    id: u64,
    buffer: Option<Buffer>,
    status: ibv_wc_status,
    /// These two are as it was posted.
    opcode: ibv_wc_opcode,
    length: u32,
    /// The mark of the scope or the future that waits for it, or 0.
    pub(crate) waiter: u32,
}

impl Completion {
    /// Of a request that has succeeded, and whose buffer is as it is to be: the one that `wc` reports, or an
    /// unsignalled one before it.
    #[inline(always)]
    pub(super) fn plain(wc: &ibv_wc, entry: Entry) -> Self {
        let Entry { id, buffer, opcode, length, waiter } = entry;
        Self { wc: *wc, stamp: 0, id, buffer, status: IBV_WC_SUCCESS, opcode, length, waiter }
    }

    /// Of any request that `wc` reports.
    #[inline(always)]
    pub(super) fn reported(wc: &ibv_wc, entry: Entry) -> Self {
        let mut new = Self { status: wc.status, ..Self::plain(wc, entry) };
        if new.opcode == IBV_WC_RECV {
            let (header, has_failed) = (new.length, wc.status != IBV_WC_SUCCESS);
            // The device leaves the length of a failure undefined.
            new.wc.byte_len = if has_failed { 0 } else { wc.byte_len.saturating_sub(header) };
            new.buffer.iter_mut().for_each(|buffer| buffer.fill_from(&new.wc, header));
            new.buffer.iter_mut().filter(|_| has_failed).for_each(Buffer::mark_all_dirty);
        }
        new
    }

    /// Whether only the device knows what it was, and how long.
    #[inline(always)]
    fn is_as_reported(&self) -> bool {
        matches!(self.opcode, IBV_WC_RECV | UNKNOWN)
    }

    /// Whether it is a receive that has succeeded, with this flag.
    #[inline]
    fn arrived_with(&self, flag: ibv_wc_flags) -> bool {
        let is_receive = matches!(self.operation(), Operation::Receive | Operation::WriteReceived);
        is_receive && self.status == IBV_WC_SUCCESS && self.wc.wc_flags.contains(flag)
    }

    /// The id that the request was given.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Replaces its id, for code that posts requests under ids of its own and then hands them back.
    #[inline]
    pub fn with_id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// The number of its QP.
    #[inline]
    #[doc(alias = "ibv_wc_read_qp_num")]
    pub fn qp_number(&self) -> u32 {
        self.wc.qp_num
    }

    /// What it was.
    #[inline]
    #[doc(alias = "ibv_wc_read_opcode")]
    pub fn operation(&self) -> Operation {
        let is_reported = self.is_as_reported() && self.status == IBV_WC_SUCCESS;
        Operation::of(if is_reported { self.wc.opcode } else { self.opcode })
    }

    /// Why it failed, if it did.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        (self.status != IBV_WC_SUCCESS).then(|| Failure::of(self.status))
    }

    /// The device's own code for a failure, which its vendor can explain.
    #[doc(alias = "ibv_wc_read_vendor_err")]
    pub fn vendor_code(&self) -> u32 {
        self.failure().map_or(0, |_| self.wc.vendor_err)
    }

    /// Its failure as an error.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        match self.status {
            IBV_WC_SUCCESS => Ok(()),
            status => Err(failed(self.opcode, status)),
        }
    }

    /// The length of its data: what was posted, or for a receive what arrived. Of a raw request the
    /// device tells it only for receives, with a datagram's header, and for reads and atomics.
    #[inline]
    #[doc(alias = "ibv_wc_read_byte_len")]
    pub fn length(&self) -> usize {
        (if self.is_as_reported() { self.wc.byte_len } else { self.length }) as usize
    }

    /// The immediate data that a receive came with.
    #[inline]
    #[doc(alias = "ibv_wc_read_imm_data")]
    pub fn immediate(&self) -> Option<u32> {
        self.arrived_with(IBV_WC_WITH_IMM).then(|| u32::from_be(self.wc.imm_data))
    }

    /// The key of the window that a received message has unbound.
    #[inline]
    #[doc(alias = "ibv_wc_read_invalidated_rkey")]
    pub fn unbound_key(&self) -> Option<u32> {
        self.arrived_with(IBV_WC_WITH_INV).then_some(self.wc.imm_data)
    }

    /// When the device finished it, by [its clock](crate::Context::clock), if the CQ
    /// [notes that](crate::CqOptions::timestamps). An unsignalled request has no time of its own.
    #[inline]
    #[doc(alias = "ibv_wc_read_completion_ts")]
    pub fn timestamp(&self) -> Option<u64> {
        (self.stamp != 0).then_some(self.stamp)
    }

    /// Its buffer, if it was posted with one.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    /// Takes its buffer, whether or not it succeeded.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffer.take()
    }

    /// The buffer of a request that had one, and succeeded.
    #[inline(always)]
    pub fn into_buffer(self) -> Result<Buffer> {
        self.check()?;
        self.buffer.ok_or_else(|| {
            std::hint::cold_path();
            Error::invalid("take buffer", "the completion has no buffer")
        })
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id())
            .field("operation", &self.operation())
            .field("failure", &self.failure())
            .field("length", &self.length())
            .field("qp_number", &self.qp_number())
            .finish_non_exhaustive()
    }
}
