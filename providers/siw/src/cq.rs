//! Completion queues.

#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
    sync::atomic::Ordering::SeqCst,
};

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::Result;
use ibvrs_uverbs::Uverbs;

use crate::ring::Ring;

/// A ring of completions, followed by the word that arms it.
#[derive(Debug)]
pub struct Completions {
    ring: Ring<siw_cqe>,
}

impl Completions {
    pub(crate) fn map(uverbs: &Uverbs, reply: &siw_uresp_create_cq) -> Result<Self> {
        Ok(Self { ring: Ring::map(uverbs, reply.cq_key, reply.num_cqe, size_of::<siw_cq_ctrl>())? })
    }

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let Some(mut consumer) = (!out.is_empty()).then(|| self.ring.consumer()).flatten() else {
            return 0;
        };
        let mut count = 0;
        loop {
            // SAFETY: a consumer's entry is mapped, and is ours.
            out[count].write(completion(unsafe { consumer.entry().as_ref() }));
            count += 1;
            if count == out.len() || !consumer.advance() {
                return count;
            }
        }
    }

    /// Keeps the lock, unless the ring is empty.
    #[inline(always)]
    pub(crate) fn start_poll(&self) -> Option<Cqe> {
        self.ring.consumer().map(|consumer| Cqe(ManuallyDrop::new(consumer).entry()))
    }

    /// # Safety
    ///
    /// This thread has the lock that [`start_poll`](Self::start_poll) kept.
    #[inline(always)]
    pub(crate) unsafe fn next_poll(&self) -> Option<Cqe> {
        // SAFETY: `start_poll` has forgotten its consumer.
        let mut consumer = ManuallyDrop::new(unsafe { self.ring.resume() });
        consumer.advance().then(|| Cqe(consumer.entry()))
    }

    /// # Safety
    ///
    /// As for [`next_poll`](Self::next_poll).
    #[inline(always)]
    pub(crate) unsafe fn end_poll(&self) {
        // SAFETY: `start_poll` has forgotten its consumer.
        drop(unsafe { self.ring.resume() });
    }

    #[inline(always)]
    pub(crate) fn arm(&self, solicited_only: bool) {
        let next = if solicited_only { 0 } else { SIW_NOTIFY_NEXT_COMPLETION };
        // Ordered before the poll that follows, so that a completion is seen or else signalled.
        self.ring.control().fetch_or(SIW_NOTIFY_SOLICITED | next, SeqCst);
    }
}

/// An entry of the ring.
#[derive(Clone, Copy)]
pub struct Cqe(NonNull<siw_cqe>);

impl ibvrs_core::Cqe for Cqe {
    #[inline(always)]
    unsafe fn read(self) -> ibv_wc {
        // SAFETY: the current entry is mapped, and is ours.
        completion(unsafe { self.0.as_ref() })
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
