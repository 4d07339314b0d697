//! Where a send queue keeps its requests until they are carried out.

use std::collections::VecDeque;

use ibvrs_abi::verbs::*;
use ibvrs_core::{SendRequest, Target, copy_sges};
use zerocopy::IntoBytes;

use super::Qp;
use crate::{
    os::Span,
    provider::Never,
    shared::{Keys, Need, Spans, Standing},
};

/// A request that has not been carried out.
#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    pub immediate: u32,
    pub length: u32,
    pub remote_address: u64,
    pub rkey: u32,
    pub compare_add: u64,
    pub swap: u64,
    sges: u32,
    /// Where its SGEs or its inline data start in [`Pending::data`].
    at: usize,
}

/// The requests that have not been carried out.
///
/// Both vectors have room for a full queue, and start from their beginning whenever they are empty.
/// So a queue that never waits touches only its first cache lines.
pub struct Pending {
    pub requests: VecDeque<Request>,
    data: Vec<ibv_sge>,
    /// How much of `data` each request has, and all of them together.
    stride: usize,
    capacity: usize,
    /// How many requests have been carried out or flushed.
    pub finished: u32,
}

impl Pending {
    pub fn new(cap: &ibv_qp_cap) -> Self {
        let (depth, inline) = (cap.max_send_wr as usize, cap.max_inline_data as usize);
        let stride = inline.div_ceil(size_of::<ibv_sge>()).max(cap.max_send_sge as usize);
        let (requests, capacity) = (VecDeque::with_capacity(depth), depth * stride);
        Self { requests, data: Vec::with_capacity(capacity), stride, capacity, finished: 0 }
    }

    /// Adds a request whose data is `length` bytes long.
    ///
    /// # Safety
    ///
    /// The request is within the QP's capacities, and so is the queue with it. Inline data is
    /// readable.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn push(&mut self, request: &SendRequest<'_, Never>, length: u32) {
        let at = self.next_place();
        let data = &mut self.data[at..][..self.stride];
        if request.is_inline() {
            // SAFETY: the caller's promise, and the stride holds `max_inline_data` bytes.
            unsafe { request.copy_inline(data.as_mut_bytes().as_mut_ptr()) };
        } else {
            // SAFETY: the stride holds `max_send_sge` SGEs.
            unsafe { copy_sges(request.sges, data.as_mut_ptr()) };
        }
        let (remote_address, rkey, compare_add, swap) = match request.target {
            Target::Memory { address, rkey } => (address, rkey, 0, 0),
            Target::Atomic { address, rkey, compare_add, swap } => {
                (address, rkey, compare_add, swap)
            }
            _ => (0, 0, 0, 0),
        };
        let SendRequest { id, opcode, flags, immediate, .. } = *request;
        let sges = request.sges.len() as u32;
        self.requests.push_back(Request {
            id,
            opcode,
            flags,
            immediate,
            length,
            remote_address,
            rkey,
            compare_add,
            swap,
            sges,
            at,
        });
    }

    /// Takes the first request off the queue. Returns its completion if it asked for one or failed.
    #[inline(always)]
    pub fn finish(&mut self, qp: &Qp, status: ibv_wc_status) -> Option<ibv_wc> {
        let Request { id: wr_id, opcode, flags, length: byte_len, .. } =
            self.requests.pop_front()?;
        self.finished = self.finished.wrapping_add(1);
        (qp.signal_all || flags.contains(IBV_SEND_SIGNALED) || status != IBV_WC_SUCCESS).then(
            || {
                let opcode = match opcode {
                    IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
                    IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                    IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
                    IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
                    _ => IBV_WC_SEND,
                };
                ibv_wc { wr_id, status, opcode, byte_len, qp_num: qp.number, ..Default::default() }
            },
        )
    }

    /// Appends the local buffers of a request to `spans`, which has room for them.
    #[inline(always)]
    pub fn buffers(
        &self,
        request: &Request,
        keys: &Keys,
        pd: u32,
        spans: &mut Spans,
    ) -> Result<(), &'static str> {
        let data = &self.data[request.at..][..self.stride];
        if request.flags.contains(IBV_SEND_INLINE) {
            spans.push(Span::of(data.as_ptr().cast_mut(), request.length as usize));
            return Ok(());
        }
        let access = match request.opcode {
            IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                IBV_ACCESS_LOCAL_WRITE
            }
            _ => ibv_access_flags::empty(),
        };
        let (sges, need) =
            (&data[..request.sges as usize], Need { pd, access, standing: Standing::Valid });
        keys.translate_list(sges.iter().copied(), request.length, need, spans).map(drop)
    }

    /// The place in `data` for one more request.
    #[inline(always)]
    fn next_place(&mut self) -> usize {
        let after = self.requests.back().map_or(0, |last| last.at + self.stride);
        let at = if after == self.capacity { 0 } else { after };
        if self.data.len() == at {
            self.data.resize(at + self.stride, ibv_sge::default());
        }
        at
    }
}
