//! Completion queue entries. Every field is little-endian.

use std::{mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::verbs::*;

use crate::send::WRITE;

pub const PHASE: u8 = 1;
const QUEUE: u8 = 3 << 1;
const OF_SEND: u8 = 1 << 1;
const OF_RECEIVE: u8 = 2 << 1;
const WITH_IMMEDIATE: u8 = 1 << 3;
const UNSOLICITED: u8 = 1 << 7;
/// The source of a message for which this PD has no address handle.
const NO_AH: u16 = 0xffff;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub id: u16,
    status: u8,
    pub flags: Flags,
    pub qp: u16,
    length: u16,
    ah: u16,
    source_qp: u16,
    immediate: u32,
    /// The source's GID, or the upper half of a write's length.
    more: [u8; 16],
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Flags(pub u8);

impl Flags {
    #[inline(always)]
    pub fn is_of_send(self) -> bool {
        self.0 & QUEUE == OF_SEND
    }

    /// Whether what has arrived is a send.
    #[inline(always)]
    pub fn is_plain_receive(self) -> bool {
        self.0 & !(PHASE | WITH_IMMEDIATE) == OF_RECEIVE
    }

    /// Whether it is a write that took no receive.
    #[inline(always)]
    pub fn is_unsolicited(self) -> bool {
        self.0 & UNSOLICITED != 0
    }
}

impl Entry {
    #[inline(always)]
    pub fn is_success(&self) -> bool {
        self.status == 0
    }

    /// The caller has read the flags and the status, and this is compiled for what it knows of them.
    #[inline(always)]
    pub fn write<'a>(
        &self,
        (flags, vendor_err): (Flags, u8),
        wr_id: u64,
        to: &'a mut MaybeUninit<ibv_wc>,
    ) -> &'a mut ibv_wc {
        let (status, is_write) = (STATUSES[usize::from(vendor_err)], flags.0 >> 4 & 7 == WRITE);
        let (vendor_err, qp_num) = (vendor_err.into(), self.qp.into());
        let wc = ibv_wc { wr_id, status, vendor_err, qp_num, ..Default::default() };
        if flags.is_of_send() {
            // A read completes as a send, as with libefa. libfabric before 1.18 knows no other opcode.
            let opcode = if is_write { IBV_WC_RDMA_WRITE } else { IBV_WC_SEND };
            return to.write(ibv_wc { opcode, ..wc });
        }
        let (byte_len, src_qp, slid) = (self.length.into(), self.source_qp.into(), self.ah);
        let wc = to.write(ibv_wc { opcode: IBV_WC_RECV, byte_len, src_qp, slid, ..wc });
        if is_write {
            wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
            wc.byte_len |= u32::from(u16::from_le_bytes([self.more[0], self.more[1]])) << 16;
        }
        if flags.0 & WITH_IMMEDIATE != 0 {
            (wc.wc_flags, wc.imm_data) = (IBV_WC_WITH_IMM, self.immediate.to_be());
        }
        wc
    }

    /// The adapter tells it only where it has no address handle to name.
    pub fn source_gid(&self) -> Option<[u8; 16]> {
        (self.ah == NO_AH).then_some(self.more)
    }
}

/// By the adapter's number for each.
const STATUSES: [ibv_wc_status; 256] = {
    let mut all = [IBV_WC_GENERAL_ERR; 256];
    all[0] = IBV_WC_SUCCESS;
    all[1] = IBV_WC_WR_FLUSH_ERR;
    // An internal error, an operation that the QP lacks, and a wrong address handle.
    (all[2], all[3], all[4]) = (IBV_WC_LOC_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR);
    all[5] = IBV_WC_LOC_PROT_ERR;
    all[6] = IBV_WC_LOC_LEN_ERR;
    all[7] = IBV_WC_REM_ACCESS_ERR;
    all[8] = IBV_WC_REM_ABORT_ERR;
    // The peer has no such QP.
    all[9] = IBV_WC_REM_INV_RD_REQ_ERR;
    all[10] = IBV_WC_RNR_RETRY_EXC_ERR;
    // The receive is too short, and the peer lacks a feature.
    (all[11], all[18]) = (IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_INV_REQ_ERR);
    all[12] = IBV_WC_BAD_RESP_ERR;
    // The peer has stopped answering, and has never answered.
    (all[13], all[15]) = (IBV_WC_RESP_TIMEOUT_ERR, IBV_WC_RESP_TIMEOUT_ERR);
    // The peer has no address handle for us.
    all[14] = IBV_WC_REM_OP_ERR;
    all
};

/// An entry of a ring, with the `wr_id` of its request.
#[derive(Clone, Copy)]
pub struct Cqe {
    pub entry: NonNull<Entry>,
    pub wr_id: u64,
}

impl ibvrs_core::Cqe for Cqe {
    #[inline(always)]
    unsafe fn read(self) -> ibv_wc {
        // SAFETY: the adapter leaves the entry alone until the poll ends.
        let entry = unsafe { self.entry.as_ref() };
        *entry.write((entry.flags, entry.status), self.wr_id, &mut MaybeUninit::uninit())
    }
}
