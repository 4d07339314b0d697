//! Queue pairs.

use std::sync::atomic::AtomicBool;

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::Result;
use ibvrs_uverbs::{Doorbell, Uverbs};

use crate::{recv::RecvQueue, ring::Ring};

/// Every entry has room for this much inline data, whatever the kernel says that it granted.
pub const MAX_INLINE: u32 = SIW_MAX_INLINE as u32;

/// The rings of a QP, which is always RC.
#[derive(Debug)]
pub struct WorkQueues {
    /// What a send entry has room for, too.
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
    pub(crate) send: Ring<siw_sqe>,
    pub(crate) doorbell: Doorbell,
    /// Whether the last doorbell succeeded.
    pub(crate) answers: AtomicBool,
    /// `None` with an SRQ.
    pub(crate) recv: Option<RecvQueue>,
}

impl WorkQueues {
    pub(crate) fn map(
        uverbs: &Uverbs,
        &siw_uresp_create_qp { num_sqe, num_rqe, sq_key, rq_key, .. }: &siw_uresp_create_qp,
        (handle, cap, signal_all): (u32, ibv_qp_cap, bool),
        has_srq: bool,
    ) -> Result<Self> {
        let recv = (!has_srq).then(|| RecvQueue::map(uverbs, rq_key, num_rqe, cap.max_recv_sge));
        Ok(Self {
            cap: ibv_qp_cap { max_send_sge: cap.max_send_sge.min(SIW_MAX_SGE as u32), ..cap },
            signal_all,
            send: Ring::map(uverbs, sq_key, num_sqe, 0)?,
            doorbell: Doorbell::new(handle),
            answers: false.into(),
            recv: recv.transpose()?,
        })
    }
}
