//! Where a send queue keeps its requests until they are carried out.

use std::collections::VecDeque;

use ibvrs_abi::verbs::*;
use ibvrs_core::{SendRequest, Target, copy_sges};
use zerocopy::IntoBytes;

use super::{Ah, Obstacle, Qp};
use crate::{
    limits::MAX_MESSAGE,
    memory::Binding,
    node::Node,
    os::Span,
    shared::{Message, Need, Places, Standing},
};

/// A request that has not been carried out.
#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    /// Immediate data, or the key to invalidate.
    pub word: u32,
    pub length: u32,
    /// On XRC, the SRQ that it is for.
    pub srq: u32,
    pub aim: Aim,
    sges: u32,
    /// Where its SGEs or its inline data start in [`Pending::data`].
    at: usize,
}

/// What a request works on. It borrows nothing, so an address handle may go once the post returns.
#[derive(Clone, Copy)]
pub enum Aim {
    Receive,
    /// With the operands, if it is an atomic.
    Memory {
        address: u64,
        rkey: u32,
        operands: [u64; 2],
    },
    Datagram {
        path: ibv_ah_attr,
        qp: u32,
        qkey: u32,
    },
    Window(Binding),
}

impl Request {
    /// Whether it is carried out without the peer.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        matches!(self.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV)
    }

    /// What it tells the peer, on consuming that one's receive.
    #[inline(always)]
    pub fn message(&self, receive: u16) -> Message {
        message(self.opcode, self.flags, self.word, self.length, receive)
    }
}

#[inline(always)]
pub fn message(
    opcode: ibv_wr_opcode,
    flags: ibv_send_flags,
    word: u32,
    length: u32,
    receive: u16,
) -> Message {
    let (is_write, solicited) =
        (opcode == IBV_WR_RDMA_WRITE_WITH_IMM, flags.contains(IBV_SEND_SOLICITED));
    let (flags, word) = match opcode {
        IBV_WR_SEND => (ibv_wc_flags::empty(), 0),
        IBV_WR_SEND_WITH_INV => (IBV_WC_WITH_INV, word),
        _ => (IBV_WC_WITH_IMM, word),
    };
    Message { status: IBV_WC_SUCCESS, length, flags, word, is_write, solicited, receive }
}

/// What a request's completion is made from.
#[derive(Clone, Copy)]
pub struct Summary {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: ibv_send_flags,
    pub length: u32,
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
    pub unsafe fn push(&mut self, request: &SendRequest<'_, Ah>, mut length: u32, srq: u32) {
        let at = self.next_place();
        let data = &mut self.data[at..][..self.stride];
        if request.is_inline() {
            // SAFETY: the caller's promise, and the stride holds `max_inline_data` bytes.
            unsafe { request.copy_inline(data.as_mut_bytes().as_mut_ptr()) };
        } else {
            // SAFETY: the stride holds `max_send_sge` SGEs.
            unsafe { copy_sges(request.sges, data.as_mut_ptr()) };
        }
        let memory = |address, rkey, operands| Aim::Memory { address, rkey, operands };
        let aim = match request.target {
            Target::Memory { address, rkey } => memory(address, rkey, [0; 2]),
            Target::Atomic { address, rkey, compare_add, swap } => {
                memory(address, rkey, [compare_add, swap])
            }
            Target::AtomicWrite { address, rkey, value } => {
                length = 8;
                memory(address, rkey, [0, u64::from_ne_bytes(value)])
            }
            Target::Datagram { ah, qpn, qkey } => {
                Aim::Datagram { path: ah.path, qp: qpn & 0xff_ffff, qkey }
            }
            Target::Window { rkey, new_rkey, lkey, address, length, access } => {
                Aim::Window(Binding {
                    rkey,
                    new_rkey,
                    lkey,
                    access: ibv_access_flags(access),
                    address,
                    length,
                })
            }
            _ => Aim::Receive,
        };
        let SendRequest { id, opcode, flags, immediate: word, .. } = *request;
        let sges = request.sges.len() as u32;
        self.requests.push_back(Request { id, opcode, flags, word, length, srq, aim, sges, at });
    }

    /// Takes the first request off the queue. Returns its completion if it asked for one or failed.
    #[inline(always)]
    pub fn finish(&mut self, node: &Node, qp: &Qp, status: ibv_wc_status) -> Option<ibv_wc> {
        let Request { id, opcode, flags, length, .. } = self.requests.pop_front()?;
        self.count(node, qp, Summary { id, opcode, flags, length }, status)
    }

    /// As [`finish`](Self::finish), for a request that is not in the queue.
    #[inline(always)]
    pub fn count(
        &mut self,
        node: &Node,
        qp: &Qp,
        request: Summary,
        status: ibv_wc_status,
    ) -> Option<ibv_wc> {
        let Summary { id: wr_id, opcode, flags, length: byte_len } = request;
        self.finished = self.finished.wrapping_add(1);
        qp.record(node).own.sent.count(status, byte_len);
        (qp.signal_all || flags.contains(IBV_SEND_SIGNALED) || status != IBV_WC_SUCCESS).then(
            || {
                let opcode = match opcode {
                    IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
                    IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                    IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
                    IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
                    IBV_WR_ATOMIC_WRITE => IBV_WC_ATOMIC_WRITE,
                    IBV_WR_BIND_MW => IBV_WC_BIND_MW,
                    IBV_WR_LOCAL_INV => IBV_WC_LOCAL_INV,
                    _ => IBV_WC_SEND,
                };
                ibv_wc { wr_id, status, opcode, byte_len, qp_num: qp.number, ..Default::default() }
            },
        )
    }

    /// Checks the local half of a request, and appends its buffers to `places`, which has room for them.
    #[inline(always)]
    pub fn local(
        &self,
        node: &Node,
        pd: u32,
        request: &Request,
        places: &mut Places,
    ) -> Result<(), Obstacle> {
        let atomic =
            matches!(request.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
        if request.length > MAX_MESSAGE {
            return Err(Obstacle::Local(
                IBV_WC_LOC_LEN_ERR,
                "it is longer than the port's max_msg_sz",
            ));
        }
        if atomic && request.length != 8 {
            return Err(Obstacle::Local(
                IBV_WC_LOC_LEN_ERR,
                "an atomic's buffer is not 8 bytes long",
            ));
        }
        let data = &self.data[request.at..][..self.stride];
        if request.flags.contains(IBV_SEND_INLINE) {
            places.spans.push(Span::of(data.as_ptr().cast_mut(), request.length as usize));
            return Ok(());
        }
        let writes = atomic || request.opcode == IBV_WR_RDMA_READ;
        let access = if writes { IBV_ACCESS_LOCAL_WRITE } else { ibv_access_flags::empty() };
        let (sges, need) =
            (&data[..request.sges as usize], Need::local(pd, access, Standing::Valid));
        (node.segment.keys.translate_list(sges.iter().copied(), request.length, need, places))
            .and_then(|_| places.page_in(writes))
            .map_err(|why| Obstacle::Local(IBV_WC_LOC_PROT_ERR, why))
    }

    /// What is wrong with the first request at our own end, which an adapter finds without the peer.
    #[cold]
    pub fn local_fault(&self, node: &Node, pd: u32) -> Option<Obstacle> {
        self.local(node, pd, self.requests.front()?, &mut Places::new()).err()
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
