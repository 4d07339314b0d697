//! Posting sends.

use std::{sync::atomic::Ordering::Acquire, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Rejected, SendBatch, SendBuilder, SendRequest, SpinGuard, WorkError, checked_inline,
    checked_length, operation_bit,
};

use super::{
    Ah, Qp,
    pending::{Aim, Request},
    send::SendQueue,
};
use crate::context::Context;

/// How long a post sleeps for a piece that it has handed over, which lends the responder its processor.
const PATIENCE: Duration = Duration::from_millis(1);

/// What a QP of this kind can send.
pub fn operations(kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
    let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    match kind {
        IBV_QPT_UD => datagram,
        IBV_QPT_UC => datagram | writes | windows,
        IBV_QPT_RC | IBV_QPT_XRC_SEND => {
            datagram | writes | windows | atomics | IBV_QP_EX_WITH_RDMA_READ
        }
        _ => ibv_qp_create_send_ops_flags::empty(),
    }
}

/// A batch of sends.
pub struct Sends<'a> {
    context: &'a Context,
    qp: &'a Qp,
    queue: SpinGuard<'a, SendQueue>,
    /// How many of the pending requests are this batch's.
    added: usize,
    srq: u32,
    /// Whether the next request is certain to be committed.
    ending: bool,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(context: &'a Context, qp: &'a Qp) -> Self {
        Self { context, qp, queue: qp.send.lock(), added: 0, srq: 0, ending: false }
    }
}

#[allow(unsafe_code)]
impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let (context, qp, queue) = (self.context, self.qp, &mut *self.queue);
        if !context.home.is_here() {
            return Err(WorkError::Forked);
        }
        let (state, depth) = (qp.state(), qp.cap.max_send_wr);
        if matches!(state, IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_RTR) {
            return Err(WorkError::State(state));
        }
        if !qp.operations.intersects(operation_bit(request.opcode)) {
            return Err(WorkError::Opcode(request.opcode));
        }
        let length = request.checked_length(&qp.cap)?;
        // As on an adapter, a request keeps its entry until a completion at or after it is polled.
        let unretired = queue.finished.wrapping_sub(qp.record().sending.retired.load(Acquire));
        if queue.pending.requests.len() + unretired as usize >= depth as usize {
            return Err(WorkError::QueueFull(depth));
        }

        let is_next = self.ending && state == IBV_QPS_RTS && queue.pending.requests.is_empty();
        if let (true, [sge]) = (is_next, request.sges) {
            let request = &Request::new(request, length, 0);
            // SAFETY: the contract of `push` has inline data readable.
            if unsafe { queue.requester.try_fast(context, request, sge) }.is_some() {
                queue.complete(context, qp, request, IBV_WC_SUCCESS.into(), || ());
                return Ok(());
            }
        }
        // SAFETY: inline data is readable likewise, and the request and the room for it were just checked.
        unsafe { queue.pending.push(request, length, self.srq) };
        self.added += 1;
        Ok(())
    }

    #[inline(always)]
    fn aim_at_srq(&mut self, srq: u32) {
        self.srq = srq;
    }

    #[inline(always)]
    fn ends_with_next(&mut self) {
        self.ending = true;
    }
}

#[allow(unsafe_code)]
impl SendBuilder<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn open(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        // SAFETY: the request names no data. Nothing has called `ends_with_next`, so it is only queued.
        unsafe { self.push(request) }
    }

    #[inline(always)]
    unsafe fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), WorkError> {
        let length = checked_length(sges, self.qp.cap.max_send_sge)?;
        self.queue.pending.set_sges(sges, length);
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_inline(&mut self, buffers: &[ibv_data_buf]) -> Result<(), WorkError> {
        let pending = &mut self.queue.pending;
        let length = checked_inline(pending.last().opcode, buffers, self.qp.cap.max_inline_data)?;
        // SAFETY: the trait's contract has the buffers readable, and that is their length.
        unsafe { pending.set_inline(buffers, length) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn set_destination(&mut self, ah: &Ah, qpn: u32, qkey: u32) {
        self.queue.pending.last().aim = Aim::datagram(ah, qpn, qkey);
    }

    #[inline(always)]
    unsafe fn set_srq(&mut self, srq: u32) {
        (self.srq, self.queue.pending.last().srq) = (srq, srq);
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        if std::mem::take(&mut self.added) != 0 {
            self.queue.advance(self.context, self.qp, PATIENCE);
            self.context.share_from_program_thread();
        }
        Ok(())
    }
}

impl Drop for Sends<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.added != 0 {
            let requests = &mut self.queue.pending.requests;
            requests.truncate(requests.len() - self.added);
        }
    }
}
