//! The data path of a provider that leaves it to the kernel. These calls are not traced.

use std::{ffi::c_int, iter::successors};

use ibvrs_abi::{kernel::write::ib_uverbs_recv_wr, verbs::*};
use ibvrs_core::{Error, Rejected, Result, SendRequest, Target};
use ibvrs_uverbs::{RecvQueue, Uverbs, encode_send};
use smallvec::SmallVec;

use super::{ask, host};
use crate::{
    args::{Handle, Out},
    call::Call,
    context::InContext,
    native::{Linked, sges},
};

pub extern "C" fn ibv_cmd_req_notify_cq(cq: Handle<ibv_cq>, solicited_only: c_int) -> c_int {
    Call("ibv_cmd_req_notify_cq").or_errno(|| {
        let cq = cq.get()?;
        ask(cq, |uverbs| uverbs.arm_cq(get!(cq.handle), solicited_only != 0))
    })
}

pub unsafe extern "C" fn ibv_cmd_poll_cq(
    cq: Handle<ibv_cq>,
    most: c_int,
    wc: Handle<ibv_wc>,
) -> c_int {
    Call("ibv_cmd_poll_cq").or_negative(|| {
        let (cq, Ok(most @ 1..)) = (cq.get()?, usize::try_from(most)) else { return Ok(0) };
        // SAFETY: ibv_poll_cq(3) requires room for that many completions.
        let out = unsafe { std::slice::from_raw_parts_mut(wc.get()?.as_ptr().cast(), most) };
        ask(cq, |uverbs| uverbs.poll_cq(get!(cq.handle), out)).map(|count| count as c_int)
    })
}

/// Posts a list with one command. `encode` gives a request's SGEs and its form for the kernel.
unsafe fn post<'a, Request: Linked + 'a, Encoded>(
    queue: impl InContext,
    first: *mut Request,
    mut bad: Out<'_, *mut Request>,
    encode: impl Fn(&'a Request) -> Result<(Encoded, &'a [ibv_sge])>,
    command: impl FnOnce(&Uverbs, &[Encoded], &[ibv_sge]) -> Result<(), Rejected>,
) -> Result<()> {
    // SAFETY: each request's `next` is NULL or a request, as ibv_post_send(3) requires.
    let list = || successors(unsafe { first.as_ref() }, |it| unsafe { it.next().as_ref() });
    let (mut requests, mut all_sges) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 32]>::new());
    for request in list() {
        let (request, sges) = encode(request).inspect_err(|_| bad.offer(first))?;
        requests.push(request);
        all_sges.extend_from_slice(sges);
    }
    let uverbs = host(&queue)?.uverbs()?;
    command(uverbs, &requests, &all_sges).map_err(|rejected| {
        let refused = list().nth(rejected.accepted);
        bad.offer(refused.map_or(first, |it| std::ptr::from_ref(it).cast_mut()));
        rejected.error.into()
    })
}

unsafe fn target<'a>(kind: ibv_qp_type, wr: &ibv_send_wr) -> Result<Target<'a, ibv_ah>> {
    // SAFETY: the QP's type and the opcode say which member of the union the caller filled in.
    unsafe {
        Ok(match wr.opcode {
            _ if kind == IBV_QPT_UD => {
                let ibv_send_ud { ah, remote_qpn: qpn, remote_qkey: qkey } = wr.wr.ud;
                let ah = ah.as_ref().ok_or(Error::invalid("a datagram needs an address handle"))?;
                Target::Datagram { ah, qpn, qkey }
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                Target::Memory { address: wr.wr.rdma.remote_addr, rkey: wr.wr.rdma.rkey }
            }
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let ibv_send_atomic { remote_addr: address, compare_add, swap, rkey } =
                    wr.wr.atomic;
                Target::Atomic { address, rkey, compare_add, swap }
            }
            _ => Target::None,
        })
    }
}

pub unsafe extern "C" fn ibv_cmd_post_send(
    qp: Handle<ibv_qp>,
    first: *mut ibv_send_wr,
    bad: Out<'_, *mut ibv_send_wr>,
) -> c_int {
    // SAFETY: the provider passes on the application's list, which is as ibv_post_send(3) requires.
    Call("ibv_cmd_post_send").or_errno(|| unsafe {
        let qp = qp.get()?;
        let encode = |wr: &ibv_send_wr| {
            let (sges, target) = (sges(wr.sg_list, wr.num_sge)?, target(get!(qp.qp_type), wr)?);
            let (id, opcode, flags, immediate) = (wr.wr_id, wr.opcode, wr.send_flags, wr.imm_data);
            let request = SendRequest { id, opcode, flags, immediate, target, sges };
            Ok((encode_send(&request, |ah| ah.handle), sges))
        };
        post(qp, first, bad, encode, |uverbs, requests, sges| {
            uverbs.post_sends(get!(qp.handle), requests, sges)
        })
    })
}

macro_rules! receives {
    ($($name:ident($type:ty) to $queue:ident;)*) => {$(
        pub unsafe extern "C" fn $name(
            queue: Handle<$type>,
            first: *mut ibv_recv_wr,
            bad: Out<'_, *mut ibv_recv_wr>,
        ) -> c_int {
            // SAFETY: the provider passes on the application's list, which is as ibv_post_recv(3)
            // requires.
            Call(stringify!($name)).or_errno(|| unsafe {
                let queue = queue.get()?;
                let encode = |wr: &ibv_recv_wr| {
                    let sges = sges(wr.sg_list, wr.num_sge)?;
                    Ok((ib_uverbs_recv_wr { wr_id: wr.wr_id, num_sge: sges.len() as u32, reserved: 0 }, sges))
                };
                post(queue, first, bad, encode, |uverbs, requests, sges| {
                    uverbs.post_recvs(RecvQueue::$queue(get!(queue.handle)), requests, sges)
                })
            })
        }
    )*};
}

receives! {
    ibv_cmd_post_recv(ibv_qp) to Qp;
    ibv_cmd_post_srq_recv(ibv_srq) to Srq;
}
