//! Queue pairs.

use std::{ffi::c_int, mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::{private::*, verbs::*};

use crate::{
    args::{Handle, In, InOut, Live, Out},
    attributes::masked,
    context::InContext,
    ops::op,
};

/// # Safety
///
/// The queues that `attr` names are NULL or live.
pub unsafe extern "C" fn ibv_create_qp(
    pd: Handle<ibv_pd>,
    attr: InOut<'_, ibv_qp_init_attr>,
) -> *mut ibv_qp {
    call!(ibv_create_qp(pd, attr)).or_null(|| {
        let (pd, attr) = (pd.get()?, attr.get()?);
        let (cap, has_srq) = (attr.cap, !attr.srq.is_null());
        op!(pd.create_qp(attr) else |why, errno| why.no_qp(errno, &cap, has_srq, u32::MAX))
    })
}

/// What follows the public struct in a `verbs_qp`.
///
/// # Safety
///
/// The QP starts one.
pub unsafe fn qp_tail(qp: Live<ibv_qp>) -> Live<verbs_qp_tail> {
    let offset = qp.private().layout.qp_ex;
    // SAFETY: the provider's `verbs_qp` has these fields after an `ibv_qp_ex` of that size.
    unsafe { Live::at(NonNull::new_unchecked(qp.as_ptr().byte_add(offset).cast())) }
}

pub extern "C" fn ibv_qp_to_qp_ex(qp: Handle<ibv_qp>) -> *mut ibv_qp_ex {
    let is_extended = |&qp: &Live<ibv_qp>| {
        // SAFETY: the QPs of a provider that makes extended ones are all `verbs_qp`. Those of the
        // others may end sooner.
        let tail = qp.private().ops.verbs.create_qp_ex.map(|_| unsafe { qp_tail(qp) });
        tail.is_some_and(|tail| get!(tail.comp_mask) & VERBS_QP_EX != 0)
    };
    qp.optional().filter(is_extended).map_or(std::ptr::null_mut(), |qp| qp.as_ptr().cast())
}

pub extern "C" fn ibv_modify_qp(
    qp: Handle<ibv_qp>,
    attr: In<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
) -> c_int {
    let (given, attr) = (&attr, masked(&attr, mask).ok());
    call!(ibv_modify_qp(qp, mask, attr)).or_errno(|| {
        let (qp, given, attr) = (qp.get()?, given.for_c()?, attr.unwrap_or_default());
        op!(qp.modify_qp(given, mask) else |why, errno| {
            why.qp_not_modified(errno, get!(qp.handle), get!(qp.qp_type), &attr, mask)
        })?;
        if mask.contains(IBV_QP_STATE) {
            set!(qp.state = attr.qp_state);
        }
        Ok(())
    })
}

pub extern "C" fn ibv_query_qp(
    qp: Handle<ibv_qp>,
    attr: Out<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
    init: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    call!(ibv_query_qp(qp, mask)).or_errno(|| {
        let (qp, place, spare) = (qp.get()?, attr.get()?, &mut MaybeUninit::uninit());
        op!(qp.query_qp(&mut *place, mask, init.get().unwrap_or(spare)))?;
        if mask.contains(IBV_QP_STATE) {
            // SAFETY: the provider has written at least what the mask names.
            set!(qp.state = unsafe { (*place.as_ptr()).qp_state });
        }
        Ok(())
    })
}

// A GID may be in a packet, where it is unaligned, so these two take it as bytes.

pub extern "C" fn ibv_attach_mcast(qp: Handle<ibv_qp>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    call!(ibv_attach_mcast(qp, gid, lid)).or_errno(|| {
        let (qp, gid) = (qp.get()?, gid.for_c()?.cast_const().cast::<ibv_gid>());
        op!(qp.attach_mcast(gid, lid))
    })
}

pub extern "C" fn ibv_detach_mcast(qp: Handle<ibv_qp>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    call!(ibv_detach_mcast(qp, gid, lid)).or_errno(|| {
        let (qp, gid) = (qp.get()?, gid.for_c()?.cast_const().cast::<ibv_gid>());
        op!(qp.detach_mcast(gid, lid))
    })
}

/// # Safety
///
/// The QP is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_qp(qp: Handle<ibv_qp>) -> c_int {
    call!(ibv_destroy_qp(qp)).or_errno(|| qp.get().and_then(|qp| op!(qp.destroy_qp())))
}
