//! What comes back when a request has finished.

use std::fmt;

use ibvrs_abi::verbs::*;

use crate::{Buffer, Error, Failure, Result, in_flight::Entry};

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
// An error that shares a `Result` with this overlays only `wc`, so the rest can stay in registers.
#[repr(C)]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    /// As the device wrote it, which for an unsignalled request was of a later one.
    pub(crate) wc: ibv_wc,
    id: u64,
    buffer: Option<Buffer>,
    status: ibv_wc_status,
    opcode: ibv_wc_opcode,
    length: u32,
    /// The mark of the scope that waits for it, or 0.
    pub(super) scope_id: u32,
}

impl Completion {
    /// Of an unsignalled request before the one that `wc` reports.
    #[inline(always)]
    pub(super) fn implied(wc: &ibv_wc, entry: Entry) -> Self {
        let Entry { id, buffer, opcode, length, scope_id } = entry;
        Self { wc: *wc, id, buffer, status: IBV_WC_SUCCESS, opcode, length, scope_id }
    }

    /// Of the request that `wc` reports.
    #[inline(always)]
    pub(super) fn reported(wc: &ibv_wc, entry: Entry) -> Self {
        let mut new = Self { status: wc.status, ..Self::implied(wc, entry) };
        if new.opcode != IBV_WC_RECV {
            return new;
        }
        let header = new.length;
        if wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV && header == 0 {
            new.length = wc.byte_len;
            new.place(0, wc.byte_len);
        } else if wc.status == IBV_WC_SUCCESS {
            std::hint::cold_path();
            (new.opcode, new.length) = (wc.opcode, wc.byte_len.saturating_sub(header));
            new.place(header, if wc.opcode == IBV_WC_RECV { new.length } else { 0 });
        } else {
            // The device leaves the opcode and the length undefined.
            std::hint::cold_path();
            new.length = 0;
            new.place(header, 0);
            new.buffer.iter_mut().for_each(Buffer::mark_all_dirty);
        }
        new
    }

    #[inline(always)]
    fn place(&mut self, offset: u32, length: u32) {
        if let Some(buffer) = &mut self.buffer {
            buffer.place(offset, length);
            buffer.mark_dirty();
        }
    }

    /// Of a raw request.
    #[inline(always)]
    pub(super) fn raw(wc: &ibv_wc, id: u64) -> Self {
        let ibv_wc { status, mut opcode, byte_len: length, .. } = *wc;
        if status != IBV_WC_SUCCESS {
            std::hint::cold_path();
            opcode = ibv_wc_opcode(u32::MAX);
        }
        Self { wc: *wc, id, buffer: None, status, opcode, length, scope_id: 0 }
    }

    /// Whether it is a receive that has succeeded, with this flag.
    #[inline]
    fn arrived_with(&self, flag: ibv_wc_flags) -> bool {
        let is_receive = matches!(self.opcode, IBV_WC_RECV | IBV_WC_RECV_RDMA_WITH_IMM);
        is_receive && self.status == IBV_WC_SUCCESS && self.wc.wc_flags.contains(flag)
    }

    /// The id that the request was given.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn id(&self) -> u64 {
        self.id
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
        Operation::of(self.opcode)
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
        self.length as usize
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
        let opcode = self.opcode;
        self.buffer.ok_or_else(|| {
            std::hint::cold_path();
            Error::invalid(Operation::of(opcode).name(), "the completion has no buffer")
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
