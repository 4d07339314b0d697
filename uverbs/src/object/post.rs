//! Posting through the kernel: whole requests, or the doorbell of a mapped ring.

use std::{os::fd::AsFd, sync::atomic::AtomicU32};

use ibvrs_abi::{kernel::write::*, verbs::ibv_sge};
use ibvrs_core::{Rejected, SendRequest, Target, WorkError};
use zerocopy::{Immutable, IntoBytes};

use crate::{
    Udata, Uverbs, Wire,
    transport::{Bytes, write_raw},
};

/// A `POST_SEND` of no requests, which tells a software device to look at a QP's ring.
#[derive(Debug)]
pub struct Doorbell {
    command: Command,
    /// Where the kernel writes a reply that nobody reads. `command` holds its address.
    _reply: Box<AtomicU32>,
}

#[derive(Debug, IntoBytes, Immutable)]
#[repr(C)]
struct Command(ib_uverbs_cmd_hdr, ib_uverbs_post_send);

impl Doorbell {
    /// Prepares the command once, so that ringing is only the system call.
    pub fn new(qp_handle: u32) -> Self {
        let reply = Box::<AtomicU32>::default();
        let header = ib_uverbs_cmd_hdr {
            command: IB_USER_VERBS_CMD_POST_SEND,
            in_words: (size_of::<Command>() / 4) as u16,
            out_words: (size_of::<ib_uverbs_post_send_resp>() / 4) as u16,
        };
        let request = ib_uverbs_post_send {
            response: reply.as_ptr() as u64,
            qp_handle,
            wr_count: 0,
            sge_count: 0,
            wqe_size: size_of::<ib_uverbs_send_wr>() as u32,
        };
        Self { command: Command(header, request), _reply: reply }
    }

    /// Rings by `write()`, which every kernel has and which costs it less than an ioctl.
    /// `accepted` requests are in the ring, and stay there even if this fails.
    #[inline(always)]
    pub fn ring(&self, uverbs: &Uverbs, accepted: usize) -> Result<(), Rejected> {
        write_raw(uverbs.as_fd(), self.command.as_bytes())
            .map_err(|errno| Rejected { accepted, error: WorkError::Kernel(errno) })
    }
}

/// A queue that takes receives, by its handle.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum RecvQueue {
    Qp(u32),
    Srq(u32),
}

/// A send in the kernel's format. `handle` gives that of an address handle.
#[inline]
pub fn encode_send<Ah>(request: &SendRequest<'_, Ah>, handle: fn(&Ah) -> u32) -> ib_uverbs_send_wr {
    let wr = match request.target {
        Target::Datagram { ah, qpn: remote_qpn, qkey: remote_qkey } => {
            union_of(ib_uverbs_send_ud { ah: handle(ah), remote_qpn, remote_qkey, reserved: 0 })
        }
        Target::Memory { address: remote_addr, rkey } => {
            union_of(ib_uverbs_send_rdma { remote_addr, rkey, reserved: 0 })
        }
        Target::Atomic { address: remote_addr, rkey, compare_add, swap } => {
            union_of(ib_uverbs_send_atomic { remote_addr, compare_add, swap, rkey, reserved: 0 })
        }
        _ => union_of(()),
    };
    ib_uverbs_send_wr {
        wr_id: request.id,
        num_sge: request.sges.len() as u32,
        opcode: request.opcode.0,
        send_flags: request.flags.0,
        imm_data: request.immediate,
        wr,
    }
}

/// The union of `ib_uverbs_send_wr`, holding `member`.
fn union_of(member: impl IntoBytes + Immutable) -> [u64; 4] {
    let mut words = [0u64; 4];
    words.as_mut_bytes()[..size_of_val(&member)].copy_from_slice(member.as_bytes());
    words
}

impl Uverbs {
    /// `POST_SEND`. The SGEs of all requests follow one another in `sges`.
    pub fn post_sends(
        &self,
        qp: u32,
        requests: &[ib_uverbs_send_wr],
        sges: &[ibv_sge],
    ) -> Result<(), Rejected> {
        self.post(IB_USER_VERBS_CMD_POST_SEND, qp, requests, sges)
    }

    /// `POST_RECV` or `POST_SRQ_RECV`, as [`Self::post_sends`].
    pub fn post_recvs(
        &self,
        queue: RecvQueue,
        requests: &[ib_uverbs_recv_wr],
        sges: &[ibv_sge],
    ) -> Result<(), Rejected> {
        let (code, handle) = match queue {
            RecvQueue::Qp(handle) => (IB_USER_VERBS_CMD_POST_RECV, handle),
            RecvQueue::Srq(handle) => (IB_USER_VERBS_CMD_POST_SRQ_RECV, handle),
        };
        self.post(code, handle, requests, sges)
    }

    fn post<Request: Wire>(
        &self,
        code: u32,
        qp_handle: u32,
        requests: &[Request],
        sges: &[ibv_sge],
    ) -> Result<(), Rejected> {
        let head = ib_uverbs_post_send {
            response: 0,
            qp_handle,
            wr_count: requests.len() as u32,
            sge_count: sges.len() as u32,
            wqe_size: size_of::<Request>() as u32,
        };
        let mut command = Bytes::new();
        for part in [head.as_bytes(), requests.as_bytes(), sges.as_bytes()] {
            command.extend_from_slice(part);
        }
        let mut reply = ib_uverbs_post_send_resp::default();
        let result =
            self.command_bytes(code, &command, reply.as_mut_bytes(), &mut Udata::default());
        // `bad_wr` counts from 1, and stays 0 if the kernel never got to the requests.
        let accepted = reply.bad_wr.saturating_sub(1) as usize;
        result.map_err(|errno| Rejected { accepted, error: WorkError::Kernel(errno) })
    }
}
