//! `ibv_post_send` and its kin.
//!
//! # Safety
//!
//! C calls these through the table of the context that made the queue, so it is one of `P`'s. The
//! lists, and what they point to, are as the manual pages say.

use std::{ffi::c_int, slice};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Errno, Extended, RecvBatch, Rejected, SendBatch, SendRequest, Target, WorkError,
};

use super::{
    object::{Ah, Qp, Srq},
    refuse, refuse_as,
};
use crate::args::array;

/// A work request in a linked list.
pub trait Linked: Sized {
    fn next(&self) -> *mut Self;
}

impl Linked for ibv_send_wr {
    #[inline(always)]
    fn next(&self) -> *mut Self {
        self.next
    }
}

impl Linked for ibv_recv_wr {
    #[inline(always)]
    fn next(&self) -> *mut Self {
        self.next
    }
}

/// A verb that posts, as its failures need it.
struct Function {
    name: &'static str,
    errno: fn(WorkError) -> Errno,
}

/// Posts a list as one batch, up to the first request that is refused, to which `bad` then points.
#[inline(always)]
unsafe fn post<Request: Linked, B: Batch>(
    function: &'static Function,
    first: *mut Request,
    bad: *mut *mut Request,
    batch: Result<B, WorkError>,
    mut push: impl FnMut(&mut B, &Request) -> Result<(), WorkError>,
) -> c_int {
    let mut next = first;
    // SAFETY: the list and `bad` are the caller's, as the module requires.
    unsafe {
        let mut batch = match batch {
            Ok(batch) => batch,
            Err(error) => return reject(function, first, 0, bad, error),
        };
        while let Some(request) = next.as_ref() {
            if let Err(error) = push(&mut batch, request) {
                return cut_short(function, batch, (first, next), bad, error);
            }
            next = request.next();
        }
        match batch.commit() {
            Ok(()) => 0,
            Err(Rejected { accepted, error }) => reject(function, first, accepted, bad, error),
        }
    }
}

/// Posts the requests from `first` to the one that was `refused`, and reports that one.
#[cold]
#[inline(never)]
unsafe fn cut_short<Request: Linked>(
    function: &Function,
    batch: impl Batch,
    (first, refused): (*mut Request, *mut Request),
    bad: *mut *mut Request,
    error: WorkError,
) -> c_int {
    let (from, skip, error) = match batch.commit() {
        Ok(()) => (refused, 0, error),
        Err(Rejected { accepted, error }) => (first, accepted, error),
    };
    // SAFETY: the list and `bad` are the caller's, as the module requires.
    unsafe { reject(function, from, skip, bad, error) }
}

/// Reports the request `skip` places after `from` as the first that was not posted.
#[cold]
#[inline(never)]
unsafe fn reject<Request: Linked>(
    function: &Function,
    from: *mut Request,
    skip: usize,
    bad: *mut *mut Request,
    error: WorkError,
) -> c_int {
    // SAFETY: the list and `bad` are the caller's, as the module requires.
    unsafe {
        if let Some(bad) = bad.as_mut() {
            *bad =
                (0..skip).fold(from, |request, _| request.as_ref().map_or(request, Linked::next));
        }
    }
    refuse_as((function.errno)(error), function.name, error)
}

/// The SGEs of a request.
#[inline(always)]
pub unsafe fn sges<'a>(list: *const ibv_sge, count: i32) -> Result<&'a [ibv_sge], WorkError> {
    // SAFETY: the list is the caller's, as the module requires.
    let sges = usize::try_from(count).ok().and_then(|count| unsafe { array(list, count) });
    sges.ok_or(WorkError::Invalid(&"num_sge is negative, or sg_list is NULL"))
}

/// The provider's address handle, for a datagram from a QP of `context`.
#[inline(always)]
pub(super) unsafe fn address_handle<'a, P: Extended>(
    context: *mut ibv_context,
    ah: *mut ibv_ah,
) -> Result<&'a P::Ah, WorkError> {
    // SAFETY: the handle is NULL or live, and one of the same context is one of `P`'s.
    unsafe {
        if ah.is_null() || (*ah).context != context {
            return Err(WorkError::Invalid(&"a datagram needs an address handle of its context"));
        }
        Ok(&Ah::<P>::of(ah).inner)
    }
}

/// The target of a request that binds a window.
pub(super) unsafe fn window<'a, Ah>(bind: &ibv_send_bind_mw) -> Result<Target<'a, Ah>, WorkError> {
    let info = bind.bind_info;
    // SAFETY: both are NULL or live. There is no region when a window is unbound.
    let (window, region) = unsafe { (bind.mw.as_ref(), info.mr.as_ref()) };
    let window = window.ok_or(WorkError::Invalid(&"the window to bind is NULL"))?;
    Ok(Target::Window {
        kind: window.mw_type,
        rkey: window.rkey,
        new_rkey: bind.rkey,
        lkey: region.map_or(0, |region| region.lkey),
        address: info.addr,
        length: info.length,
        access: info.mw_access_flags.0,
    })
}

/// It is a constant for a provider that has only datagrams.
#[inline(always)]
unsafe fn is_xrc<P: Extended>(qp: *mut ibv_qp) -> bool {
    // SAFETY: as the module requires.
    !P::is_datagram(IBV_QPT_XRC_SEND) && unsafe { (*qp).qp_type } == IBV_QPT_XRC_SEND
}

#[inline(always)]
unsafe fn push_send<P: Extended>(
    batch: &mut P::Sends<'_>,
    qp: *mut ibv_qp,
    wr: &ibv_send_wr,
    sges: &[ibv_sge],
) -> Result<(), WorkError> {
    // SAFETY: the opcode and the QP's type say which member of the union the caller filled in.
    unsafe {
        if is_xrc::<P>(qp) {
            batch.aim_at_srq(wr.remote_srqn);
        }
        if wr.next.is_null() {
            batch.ends_with_next();
        }
        let (id, opcode, flags, immediate) = (wr.wr_id, wr.opcode, wr.send_flags, wr.imm_data);
        let request = |target| SendRequest { id, opcode, flags, immediate, target, sges };
        // The common targets each get their own copy of the provider's code, in which the target is
        // a constant.
        let target = match opcode {
            _ if P::is_datagram((*qp).qp_type) => {
                let ibv_send_ud { ah, remote_qpn: qpn, remote_qkey: qkey } = wr.wr.ud;
                let ah = address_handle::<P>((*qp).context, ah)?;
                let target = Target::Datagram { ah, qpn, qkey };
                if P::POSTS_ALONE && opcode == IBV_WR_SEND {
                    return batch.push(&SendRequest { opcode: IBV_WR_SEND, ..request(target) });
                }
                target
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => return batch.push(&request(Target::None)),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                let ibv_send_rdma { remote_addr: address, rkey } = wr.wr.rdma;
                return batch.push(&request(Target::Memory { address, rkey }));
            }
            IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => Target::None,
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let ibv_send_atomic { remote_addr: address, compare_add, swap, rkey } =
                    wr.wr.atomic;
                Target::Atomic { address, rkey, compare_add, swap }
            }
            IBV_WR_BIND_MW => window(&wr.bind_mw)?,
            other => return Err(WorkError::Opcode(other)),
        };
        batch.push(&request(target))
    }
}

/// The buffer of a request that is the last of its list, if it has exactly one.
#[inline(always)]
unsafe fn only_buffer<'a>(
    wr: &impl Linked,
    list: *const ibv_sge,
    count: i32,
) -> Option<&'a [ibv_sge]> {
    // SAFETY: the list is the caller's, as the module requires.
    unsafe { list.as_ref() }.filter(|_| count == 1 && wr.next().is_null()).map(slice::from_ref)
}

/// Posts the commonest requests, as [`Extended::POSTS_ALONE`] says. It leaves the others, and every
/// failure, to the code for lists.
#[inline(always)]
unsafe fn post_send_alone<P: Extended>(qp: *mut ibv_qp, wr: *mut ibv_send_wr) -> Option<()> {
    // SAFETY: as the module requires.
    unsafe {
        let (object, wr) = (Qp::<P>::of(qp), wr.as_ref()?);
        let sges = only_buffer(wr, wr.sg_list, wr.num_sge)?;
        let mut batch = object.provider().begin_sends(&object.inner.0);
        // A test after the lock is one that the provider's code need not repeat.
        (wr.opcode.0 <= IBV_WR_RDMA_READ.0 && !is_xrc::<P>(qp)).then_some(())?;
        push_send::<P>(&mut batch, qp, wr, sges).ok()?;
        batch.commit().ok()
    }
}

pub unsafe extern "C" fn post_send<P: Extended>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        match P::POSTS_ALONE {
            true if post_send_alone::<P>(qp, wr).is_some() => 0,
            _ => post_send_list::<P>(qp, wr, bad),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_send_list<P: Extended>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        let object = Qp::<P>::of(qp);
        let batch = object.provider().begin_sends(&object.inner.0);
        post(
            const { &Function { name: "ibv_post_send", errno: P::send_errno } },
            wr,
            bad,
            Ok(batch),
            |batch, wr| push_send::<P>(batch, qp, wr, sges(wr.sg_list, wr.num_sge)?),
        )
    }
}

#[inline(always)]
unsafe fn push_recv(batch: &mut impl RecvBatch, wr: &ibv_recv_wr) -> Result<(), WorkError> {
    // SAFETY: as the module requires.
    unsafe { batch.push(wr.wr_id, sges(wr.sg_list, wr.num_sge)?) }
}

/// Like [`post_send_alone`].
#[inline(always)]
unsafe fn post_recv_alone<P: Extended>(qp: *mut ibv_qp, wr: *mut ibv_recv_wr) -> Option<()> {
    // SAFETY: as the module requires.
    unsafe {
        let (object, wr) = (Qp::<P>::of(qp), wr.as_ref()?);
        let sges = only_buffer(wr, wr.sg_list, wr.num_sge)?;
        let mut batch = object.provider().begin_recvs(&object.inner.0).ok()?;
        batch.push(wr.wr_id, sges).ok()?;
        batch.commit().ok()
    }
}

pub unsafe extern "C" fn post_recv<P: Extended>(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        match P::POSTS_ALONE {
            true if post_recv_alone::<P>(qp, wr).is_some() => 0,
            _ => post_recv_list::<P>(qp, wr, bad),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_recv_list<P: Extended>(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        let object = Qp::<P>::of(qp);
        let batch = object.provider().begin_recvs(&object.inner.0);
        post(
            &Function { name: "ibv_post_recv", errno: WorkError::errno },
            wr,
            bad,
            batch,
            |batch, wr| push_recv(batch, wr),
        )
    }
}

pub unsafe extern "C" fn post_srq_recv<P: Extended>(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        let object = Srq::<P>::of(srq);
        let batch = object.provider().begin_srq_recvs(&object.inner);
        post(
            &Function { name: "ibv_post_srq_recv", errno: WorkError::errno },
            wr,
            bad,
            Ok(batch),
            |batch, wr| push_recv(batch, wr),
        )
    }
}

/// Binds a window of type 1: a send request, under a key that the library chooses.
pub unsafe extern "C" fn bind_mw<P: Extended>(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: `verbs.h` has dereferenced the window and the request already. The table is the
    // window's, so the QP is `P`'s only once it is known to be of the same context.
    unsafe {
        let ibv_mw_bind { wr_id, send_flags, bind_info } = *bind;
        if qp.is_null() || (*qp).context != (*mw).context {
            return refuse(
                "ibv_bind_mw",
                WorkError::Invalid(&"the QP is not of the window's context"),
            );
        }
        if bind_info.mw_access_flags.contains(IBV_ACCESS_ZERO_BASED) {
            return refuse(
                "ibv_bind_mw",
                WorkError::Invalid(&"a type 1 window is never zero-based"),
            );
        }
        let rkey = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
        let (opcode, bind_mw) = (IBV_WR_BIND_MW, ibv_send_bind_mw { mw, rkey, bind_info });
        let mut wr = ibv_send_wr { wr_id, opcode, send_flags, bind_mw, ..Default::default() };
        let status = post_send::<P>(qp, &raw mut wr, std::ptr::null_mut());
        if status == 0 {
            (*mw).rkey = rkey;
        }
        status
    }
}
