//! Queue pairs.

use std::sync::atomic::AtomicBool;

use ibvrs_abi::{kernel::siw::*, verbs::*};
use ibvrs_core::{Created, QpGrant, QpSpec, Result};
use ibvrs_uverbs::{Context, Doorbell, Pd, Udata};

use crate::{
    cq::Cq,
    recv::{RecvQueue, Srq},
    ring::Ring,
};

/// Every entry has room for this much inline data, whatever the kernel says that it granted.
pub const MAX_INLINE: u32 = SIW_MAX_INLINE as u32;

/// A queue pair, which is always RC.
#[derive(Debug)]
pub struct Qp {
    pub(crate) handle: u32,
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

impl Qp {
    pub(crate) fn create(
        context: &Context,
        spec: &QpSpec<'_, Pd, Cq, Srq>,
    ) -> Result<Created<Self, QpGrant>> {
        let (uverbs, mut reply) = (&context.uverbs, siw_uresp_create_qp::default());
        let mut made = context.create_qp(spec, MAX_INLINE, Udata::reply(&mut reply))?;
        made.granted.cap.max_inline_data = MAX_INLINE;
        let (handle, mut cap) = (made.handle, made.granted.cap);
        cap.max_send_sge = cap.max_send_sge.min(SIW_MAX_SGE as u32);
        let siw_uresp_create_qp { num_sqe, num_rqe, sq_key, rq_key, .. } = reply;
        let map = || {
            let recv = spec
                .srq
                .is_none()
                .then(|| RecvQueue::map(uverbs, rq_key, num_rqe, cap.max_recv_sge));
            Ok(made.with(Self {
                handle,
                cap,
                signal_all: spec.signal_all,
                send: Ring::map(uverbs, sq_key, num_sqe, 0)?,
                doorbell: Doorbell::new(handle),
                answers: false.into(),
                recv: recv.transpose()?,
            }))
        };
        map().inspect_err(|_| _ = uverbs.destroy_qp(handle))
    }
}
