//! Completions with their times, which only `ibv_cq_ex` tells.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use ibvrs_abi::verbs::*;
use ibvrs_core::{WorkError, errno_of_status};

/// All that [`poll`] reads.
pub const FIELDS: ibv_create_cq_wc_flags =
    ibv_create_cq_wc_flags((IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.0 << 1) - 1);

/// Calls one of a CQ's functions, or gives zero if it lacks that.
macro_rules! call {
    ($cq:ident.$function:ident) => {
        (*$cq).$function.map(|function| function($cq)).unwrap_or_default()
    };
}

/// # Safety
///
/// The CQ is live, and was made with [`FIELDS`].
pub unsafe fn poll(
    cq: *mut ibv_cq_ex,
    out: &mut [MaybeUninit<ibv_wc>],
    stamps: &mut [u64],
) -> Result<usize, WorkError> {
    let (room, mut count) = (out.len().min(stamps.len()), 0);
    // SAFETY: each completion is read while it is the current one, and a poll that has started is ended once.
    unsafe {
        let start = (*cq).start_poll.filter(|_| room != 0);
        match start.map_or(libc::ENOENT, |start| start(cq, &mut Default::default())) {
            0 => {}
            libc::ENOENT => return Ok(0),
            status => return Err(WorkError::Kernel(errno_of_status(status))),
        }
        while count == 0 || count < room && call!(cq.next_poll) == 0 {
            (out[count], stamps[count]) =
                (MaybeUninit::new(read(cq)), call!(cq.read_completion_ts));
            count += 1;
        }
        call!(cq.end_poll);
    }
    Ok(count)
}

/// # Safety
///
/// A poll of the CQ is at a completion.
unsafe fn read(cq: *mut ibv_cq_ex) -> ibv_wc {
    // SAFETY: of a completion that has failed, only the fields that it has are read.
    unsafe {
        let (wr_id, status, qp_num) = ((*cq).wr_id, (*cq).status, call!(cq.read_qp_num));
        let mut wc = ibv_wc { wr_id, status, qp_num, ..Default::default() };
        if status != IBV_WC_SUCCESS {
            return ibv_wc { vendor_err: call!(cq.read_vendor_err), ..wc };
        }
        (wc.opcode, wc.wc_flags) = (call!(cq.read_opcode), call!(cq.read_wc_flags));
        (wc.byte_len, wc.imm_data) = (call!(cq.read_byte_len), call!(cq.read_imm_data));
        (wc.src_qp, wc.slid) = (call!(cq.read_src_qp), call!(cq.read_slid) as u16);
        (wc.sl, wc.dlid_path_bits) = (call!(cq.read_sl), call!(cq.read_dlid_path_bits));
        wc
    }
}
