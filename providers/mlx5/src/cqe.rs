//! Completion queue entries. Every field is big-endian.

use std::{mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::verbs::*;

use crate::wqe;

/// The kinds of entry.
pub const REQUEST: u8 = 0;
pub const WRITE_IMMEDIATE: u8 = 1;
pub const SEND: u8 = 2;
pub const SEND_IMMEDIATE: u8 = 3;
pub const SEND_INVALIDATE: u8 = 4;
pub const RESIZE: u8 = 5;
pub const REQUEST_ERROR: u8 = 13;
pub const RESPONSE_ERROR: u8 = 14;
pub const INVALID: u8 = 15;

/// Below the kind: the message is in the entry's first half, and the lap on which it was written.
const HAS_DATA: u8 = 4;
pub const OWNER: u8 = 1;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Entry {
    reserved: [u8; 17],
    path_bits: u8,
    reserved2: [u8; 4],
    slid: u16,
    /// Whether there is a GRH, the service level and the source QP.
    source: u32,
    reserved3: u32,
    pub user_index: u32,
    /// Immediate data, the key that was invalidated, or else the P_Key's index.
    immediate: u32,
    reserved4: u32,
    pub length: u32,
    /// An error has the vendor's code and the syndrome in the last two bytes.
    timestamp: [u8; 8],
    /// The opcode of a send, and the QP's number.
    pub opcode_and_qp: u32,
    pub index: u16,
    signature: u8,
    pub kind_and_owner: u8,
}

const _: () = assert!(size_of::<Entry>() == 64);

impl Entry {
    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.kind_and_owner >> 4
    }

    /// The number under which its QP or its SRQ is known.
    #[inline(always)]
    pub fn queue(&self) -> u32 {
        u32::from_be(self.user_index)
    }

    /// Where its request is in that queue.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        u16::from_be(self.index).into()
    }

    /// That many bytes of the data that it has, unless it has no room for them.
    #[inline(always)]
    pub fn data(&self, length: u32) -> Option<&[u8]> {
        // SAFETY: its first half is integers with no gaps.
        unsafe { NonNull::from(self).cast::<[u8; 32]>().as_ref() }.get(..length as usize)
    }

    #[inline(always)]
    pub fn message(&self) -> Option<&[u8]> {
        self.data(u32::from_be(self.length))
    }

    /// Whether a request has succeeded, and has left nothing to copy.
    #[inline(always)]
    pub fn is_plain_request(&self) -> bool {
        self.kind_and_owner & (0xf0 | HAS_DATA) == REQUEST << 4
    }

    #[inline(always)]
    pub fn has_data(&self) -> bool {
        self.kind_and_owner & HAS_DATA != 0
    }

    #[inline(always)]
    pub fn opcode(&self) -> u8 {
        self.opcode_and_qp.to_ne_bytes()[0]
    }

    /// Of a request that fetches data.
    #[inline(always)]
    pub fn fetched(&self) -> u32 {
        match self.opcode() {
            wqe::READ => u32::from_be(self.length),
            wqe::COMPARE_SWAP | wqe::FETCH_ADD => 8,
            _ => 0,
        }
    }

    #[cold]
    pub fn error(&self) -> ibv_wc_status {
        match self.timestamp[7] {
            0x01 => IBV_WC_LOC_LEN_ERR,
            0x02 => IBV_WC_LOC_QP_OP_ERR,
            0x04 => IBV_WC_LOC_PROT_ERR,
            0x05 => IBV_WC_WR_FLUSH_ERR,
            0x06 => IBV_WC_MW_BIND_ERR,
            0x10 => IBV_WC_BAD_RESP_ERR,
            0x11 => IBV_WC_LOC_ACCESS_ERR,
            0x12 => IBV_WC_REM_INV_REQ_ERR,
            0x13 => IBV_WC_REM_ACCESS_ERR,
            0x14 => IBV_WC_REM_OP_ERR,
            0x15 => IBV_WC_RETRY_EXC_ERR,
            0x16 => IBV_WC_RNR_RETRY_EXC_ERR,
            0x22 => IBV_WC_REM_ABORT_ERR,
            _ => IBV_WC_GENERAL_ERR,
        }
    }
}

/// An entry of the ring, with what only its queue knew.
#[derive(Clone, Copy)]
pub struct Cqe {
    pub entry: NonNull<Entry>,
    /// These two are the entry's. Code that has tested them is compiled for what it has found.
    pub kind: u8,
    pub opcode: u8,
    pub id: u64,
    pub status: ibv_wc_status,
    /// Whether a UMR has bound a window.
    pub binds: bool,
}

/// The opcode and the flags of a send's completion, by the opcode of its WQE.
const SENT: [(ibv_wc_opcode, ibv_wc_flags); 256] = {
    let mut all = [(IBV_WC_LOCAL_INV, ibv_wc_flags::empty()); 256];
    all[wqe::SEND as usize].0 = IBV_WC_SEND;
    all[wqe::SEND_INVALIDATE as usize].0 = IBV_WC_SEND;
    all[wqe::SEND_IMMEDIATE as usize] = (IBV_WC_SEND, IBV_WC_WITH_IMM);
    all[wqe::WRITE as usize].0 = IBV_WC_RDMA_WRITE;
    all[wqe::WRITE_IMMEDIATE as usize] = (IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
    all[wqe::READ as usize].0 = IBV_WC_RDMA_READ;
    all[wqe::COMPARE_SWAP as usize].0 = IBV_WC_COMP_SWAP;
    all[wqe::FETCH_ADD as usize].0 = IBV_WC_FETCH_ADD;
    all
};

impl Cqe {
    /// # Safety
    ///
    /// The poll has not ended.
    #[inline(always)]
    pub unsafe fn write(self, to: &mut MaybeUninit<ibv_wc>) -> &mut ibv_wc {
        // SAFETY: the adapter leaves the entry alone until the poll ends.
        let entry = unsafe { self.entry.as_ref() };
        let qp_num = u32::from_be(entry.opcode_and_qp) & 0xff_ffff;
        let wc = ibv_wc { wr_id: self.id, status: self.status, qp_num, ..Default::default() };
        let (vendor_err, word) = (entry.timestamp[6].into(), entry.immediate);
        let (opcode, wc_flags) = SENT[usize::from(self.opcode)];
        let opcode = if self.binds && opcode == IBV_WC_LOCAL_INV { IBV_WC_BIND_MW } else { opcode };
        let wc = match self.kind {
            REQUEST => {
                let wc = to.write(ibv_wc { opcode, wc_flags, ..wc });
                if self.opcode >= wqe::READ {
                    wc.byte_len = entry.fetched();
                }
                return wc;
            }
            REQUEST_ERROR => return to.write(ibv_wc { opcode, vendor_err, ..wc }),
            RESPONSE_ERROR => return to.write(ibv_wc { opcode: IBV_WC_RECV, vendor_err, ..wc }),
            _ => {
                to.write(ibv_wc { opcode: IBV_WC_RECV, byte_len: u32::from_be(entry.length), ..wc })
            }
        };
        match self.kind {
            SEND => wc.pkey_index = u32::from_be(word) as u16,
            SEND_IMMEDIATE => (wc.wc_flags, wc.imm_data) = (IBV_WC_WITH_IMM, word),
            SEND_INVALIDATE => (wc.wc_flags, wc.imm_data) = (IBV_WC_WITH_INV, u32::from_be(word)),
            _ => {
                (wc.opcode, wc.wc_flags, wc.imm_data) =
                    (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, word)
            }
        }
        // A message in the entry has taken the place of these.
        if !entry.has_data() {
            let source = u32::from_be(entry.source);
            (wc.src_qp, wc.sl) = (source & 0xff_ffff, (source >> 24) as u8 & 0xf);
            (wc.slid, wc.dlid_path_bits) = (u16::from_be(entry.slid), entry.path_bits & 0x7f);
            if source >> 28 & 3 != 0 {
                wc.wc_flags |= IBV_WC_GRH;
            }
        }
        wc
    }
}

impl ibvrs_core::Cqe for Cqe {
    #[inline(always)]
    unsafe fn read(self) -> ibv_wc {
        // SAFETY: the two have one contract.
        unsafe { *self.write(&mut MaybeUninit::uninit()) }
    }

    #[inline(always)]
    unsafe fn timestamp(self) -> u64 {
        // SAFETY: the adapter leaves the entry alone until the poll ends.
        u64::from_be_bytes(unsafe { self.entry.as_ref() }.timestamp)
    }
}
