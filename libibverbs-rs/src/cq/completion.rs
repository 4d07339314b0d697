//! What comes back when a request has finished.

use std::fmt;

use ibvrs_abi::verbs::*;

use crate::{Buffer, Error, Failure, Result, ledger::Entry};

/// What a request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// The binding of a window.
    Bind,
    /// The unbinding of one.
    Unbind,
    /// A receive.
    Receive,
    /// A receive that a peer's write with immediate data has used up. Its buffer is empty.
    WriteReceived,
    /// A raw request that failed, of which the device does not tell.
    Unknown,
}

impl Operation {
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

/// The end of a request, with its buffer if it had one. It may have failed: see
/// [`check`](Self::check).
#[must_use = "the request may have failed"]
pub struct Completion {
    pub(crate) wc: ibv_wc,
    buffer: Option<Buffer>,
    pub(super) is_lent: bool,
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(mut wc: ibv_wc, entry: Entry) -> Self {
        let Entry { id, mut buffer, opcode, length, is_lent, .. } = entry;
        wc.wr_id = id;
        if wc.status != IBV_WC_SUCCESS {
            std::hint::cold_path();
            // The device leaves the rest undefined.
            let ibv_wc { wr_id, status, vendor_err, qp_num, .. } = wc;
            wc = ibv_wc { wr_id, status, vendor_err, qp_num, opcode, ..Default::default() };
        }
        if opcode == IBV_WC_RECV {
            wc.byte_len = wc.byte_len.saturating_sub(length);
            if let Some(buffer) = &mut buffer {
                buffer.place(length, if wc.opcode == IBV_WC_RECV { wc.byte_len } else { 0 });
            }
        } else {
            (wc.opcode, wc.byte_len, wc.wc_flags) = (opcode, length, ibv_wc_flags::empty());
        }
        Self { wc, buffer, is_lent }
    }

    #[inline(always)]
    pub(super) fn raw(mut wc: ibv_wc) -> Self {
        if wc.status != IBV_WC_SUCCESS {
            std::hint::cold_path();
            (wc.opcode, wc.wc_flags) = (ibv_wc_opcode(u32::MAX), ibv_wc_flags::empty());
        }
        Self { wc, buffer: None, is_lent: false }
    }

    /// The id that the request was given.
    #[inline]
    pub fn id(&self) -> u64 {
        self.wc.wr_id
    }

    /// The number of its QP.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.wc.qp_num
    }

    /// What it was.
    #[inline]
    pub fn operation(&self) -> Operation {
        match self.wc.opcode {
            IBV_WC_SEND => Operation::Send,
            IBV_WC_RDMA_WRITE => Operation::Write,
            IBV_WC_RDMA_READ => Operation::Read,
            IBV_WC_COMP_SWAP => Operation::CompareSwap,
            IBV_WC_FETCH_ADD => Operation::FetchAdd,
            IBV_WC_BIND_MW => Operation::Bind,
            IBV_WC_LOCAL_INV => Operation::Unbind,
            IBV_WC_RECV => Operation::Receive,
            IBV_WC_RECV_RDMA_WITH_IMM => Operation::WriteReceived,
            _ => Operation::Unknown,
        }
    }

    /// Why it failed, if it did.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        (self.wc.status != IBV_WC_SUCCESS).then(|| Failure::of(self.wc.status))
    }

    /// The device's own code for a failure, which its vendor can explain.
    pub fn vendor_code(&self) -> u32 {
        self.wc.vendor_err
    }

    /// Its failure as an error.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |failure| Err(Error::new(self.operation().name(), failure)))
    }

    /// The length of its data: what was posted, or for a receive what arrived. Of a raw request the
    /// device tells it only for receives, with a datagram's header, and for reads and atomics.
    #[inline]
    pub fn length(&self) -> usize {
        self.wc.byte_len as usize
    }

    /// The immediate data that a receive came with.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.wc.wc_flags.contains(IBV_WC_WITH_IMM).then(|| u32::from_be(self.wc.imm_data))
    }

    /// The key of the window that a received message has unbound.
    #[inline]
    pub fn unbound_key(&self) -> Option<u32> {
        self.wc.wc_flags.contains(IBV_WC_WITH_INV).then_some(self.wc.imm_data)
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
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer> {
        self.check()?;
        let operation = self.operation();
        self.buffer.ok_or_else(|| Error::invalid(operation.name(), "the completion has no buffer"))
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
