//! Completion queues.

use std::{mem::MaybeUninit, sync::atomic::Ordering::SeqCst};

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::Result;
use ibvrs_uverbs::Uverbs;

use crate::ring::Ring;

/// A ring of completions, followed by the word that arms it.
#[derive(Debug)]
pub struct Cq(Ring<siw_cqe>);

impl Cq {
    pub(crate) fn map(uverbs: &Uverbs, reply: &siw_uresp_create_cq) -> Result<Self> {
        Ring::map(uverbs, reply.cq_key, reply.num_cqe, size_of::<siw_cq_ctrl>()).map(Self)
    }

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        self.0.consume(out.len(), |at, entry| _ = out[at].write(completion(entry)))
    }

    #[inline(always)]
    pub(crate) fn arm(&self, solicited_only: bool) {
        let next = if solicited_only { 0 } else { SIW_NOTIFY_NEXT_COMPLETION };
        // Ordered before the poll that follows, so that a completion is seen or else signalled.
        self.0.control().fetch_or(SIW_NOTIFY_SOLICITED | next, SeqCst);
    }
}

#[inline(always)]
fn completion(entry: &siw_cqe) -> ibv_wc {
    ibv_wc {
        wr_id: entry.id,
        byte_len: entry.bytes,
        qp_num: entry.qp_id as u32,
        opcode: match entry.opcode {
            SIW_OP_WRITE => IBV_WC_RDMA_WRITE,
            SIW_OP_READ | SIW_OP_READ_LOCAL_INV => IBV_WC_RDMA_READ,
            SIW_OP_RECEIVE => IBV_WC_RECV,
            _ => IBV_WC_SEND,
        },
        status: match entry.status {
            SIW_WC_SUCCESS => IBV_WC_SUCCESS,
            SIW_WC_LOC_LEN_ERR => IBV_WC_LOC_LEN_ERR,
            SIW_WC_LOC_PROT_ERR => IBV_WC_LOC_PROT_ERR,
            SIW_WC_LOC_QP_OP_ERR => IBV_WC_LOC_QP_OP_ERR,
            SIW_WC_WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
            SIW_WC_BAD_RESP_ERR => IBV_WC_BAD_RESP_ERR,
            SIW_WC_LOC_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
            SIW_WC_REM_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
            SIW_WC_REM_INV_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
            _ => IBV_WC_GENERAL_ERR,
        },
        ..Default::default()
    }
}
