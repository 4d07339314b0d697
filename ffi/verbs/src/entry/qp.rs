//! Queue pairs.

use std::{ffi::c_int, mem::MaybeUninit};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Result, rules::merge_attributes};

use super::{removal::destroyed, xrc};
use crate::{
    acks::HasEvents,
    args::{Handle, In, InOut, Live, Out, store},
    context::{Driver::*, InContext},
    hosted::forward,
    native::{AnyObject, QpRequest},
};

/// Makes a QP of a native provider.
///
/// # Safety
///
/// The queues that `attr` names are NULL or live.
unsafe fn create(
    pd: Live<ibv_pd>,
    attr: &mut ibv_qp_init_attr,
    operations: Option<ibv_qp_create_send_ops_flags>,
) -> Result<Live<ibv_qp>> {
    let kind = attr.qp_type;
    let offered = pd.native()?.send_operations(kind);
    if offered.is_empty() {
        let exists = [IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND, IBV_QPT_DRIVER];
        return Err(match exists.contains(&kind) {
            true => Error::unsupported(format_args!("QPs of type {kind:?}")),
            false => Error::invalid(format!("{kind:?} is no type of QP that a PD can have")),
        });
    }
    let lacking = operations.unwrap_or_default() - offered;
    if !lacking.is_empty() {
        return Err(Error::unsupported(format_args!("{lacking:?} on an {kind:?}")));
    }
    // SAFETY: the caller's promise.
    let (send_cq, recv_cq, srq) =
        unsafe { (Handle::new(attr.send_cq), Handle::new(attr.recv_cq), Handle::new(attr.srq)) };
    let receives = kind != IBV_QPT_XRC_SEND;
    pd.native()?.create_qp(QpRequest {
        pd,
        send_cq: pd.beside(send_cq.get()?)?,
        recv_cq: pd.beside(if receives { &recv_cq } else { &send_cq }.get()?)?,
        srq: srq.optional().filter(|_| receives).map(|srq| pd.beside(srq)).transpose()?,
        attr,
        extended: operations.is_some(),
    })
}

/// # Safety
///
/// The queues that `attr` names are NULL or live.
pub unsafe extern "C" fn ibv_create_qp(
    pd: Handle<ibv_pd>,
    attr: InOut<'_, ibv_qp_init_attr>,
) -> *mut ibv_qp {
    call!(ibv_create_qp(pd, attr)).or_null(|| {
        let (pd, attr) = (pd.get()?, attr.get()?);
        match pd.driver() {
            // SAFETY: the caller's promise.
            Native(_) => unsafe { create(pd, attr, None) },
            Hosted(hosted) => {
                let (cap, has_srq) = (attr.cap, !attr.srq.is_null());
                let made = forward!(hosted.create_qp(pd, attr));
                hosted.explain(made, |why, errno| why.no_qp(errno, &cap, has_srq, u32::MAX))
            }
        }
    })
}

/// # Safety
///
/// The objects that `attr` names are NULL or live. The struct may be an older, shorter
/// one, which has the fields that its `comp_mask` names.
pub unsafe extern "C" fn create_qp_ex(
    context: Handle<ibv_context>,
    attr: Handle<ibv_qp_init_attr_ex>,
) -> *mut ibv_qp {
    // SAFETY: the struct starts with the classic one.
    let mut classic =
        attr.optional().map(|attr| unsafe { *attr.as_ptr().cast::<ibv_qp_init_attr>() });
    call!(ibv_create_qp_ex(context, classic)).or_null(|| {
        let (attr, classic) = (attr.get()?, classic.get_or_insert_default());
        let mask = get!(attr.comp_mask);
        let mut lacking = mask - IBV_QP_INIT_ATTR_PD - IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        if [IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV].contains(&classic.qp_type) {
            lacking -= IBV_QP_INIT_ATTR_XRCD;
        }
        if mask.contains(IBV_QP_INIT_ATTR_CREATE_FLAGS) && get!(attr.create_flags).is_empty() {
            lacking -= IBV_QP_INIT_ATTR_CREATE_FLAGS;
        }
        if !lacking.is_empty() {
            return Err(Error::unsupported(format_args!("{lacking:?}")));
        }
        if classic.qp_type == IBV_QPT_XRC_RECV && mask.contains(IBV_QP_INIT_ATTR_XRCD) {
            let context = context.get()?;
            // SAFETY: the caller's promise.
            let xrcd = unsafe { xrc::domain(context, get!(attr.xrcd)) }?;
            return context.native()?.xrc_target(context, xrcd, None, classic.qp_context);
        }
        if !mask.contains(IBV_QP_INIT_ATTR_PD) {
            return Err(Error::invalid("comp_mask is missing IBV_QP_INIT_ATTR_PD"));
        }
        let operations =
            mask.contains(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| get!(attr.send_ops_flags));
        // SAFETY: the caller's promise.
        let qp = unsafe {
            create(context.get()?.beside(Handle::new(get!(attr.pd)).get()?)?, classic, operations)
        }?;
        set!(attr.cap = classic.cap);
        Ok(qp)
    })
}

pub extern "C" fn ibv_qp_to_qp_ex(qp: Handle<ibv_qp>) -> *mut ibv_qp_ex {
    let extended = |qp: &Live<ibv_qp>| match qp.driver() {
        // SAFETY: each starts an `ibv_qp_ex`, whose functions are set if they were asked for.
        Native(_) => unsafe { (*qp.as_ptr().cast::<ibv_qp_ex>()).wr_start }.is_some(),
        Hosted(hosted) => hosted.is_extended(*qp),
    };
    qp.optional().filter(extended).map_or(std::ptr::null_mut(), |qp| qp.as_ptr().cast())
}

pub extern "C" fn ibv_modify_qp(
    qp: Handle<ibv_qp>,
    attr: In<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
) -> c_int {
    // Callers leave the attributes outside the mask uninitialised.
    let given = &attr;
    let attr = attr.optional().map(|attr| merge_attributes(ibv_qp_attr::default(), attr, mask));
    call!(ibv_modify_qp(qp, mask, attr)).or_errno(|| {
        let (qp, attr) = (qp.get()?, attr.ok_or(Error::invalid("the attributes are NULL"))?);
        match qp.driver() {
            Native(native) => native.modify_qp(qp, &attr, mask)?,
            Hosted(hosted) => {
                let (handle, kind) = (get!(qp.handle), get!(qp.qp_type));
                hosted.explain(
                    forward!(hosted.modify_qp(qp, given.for_c()?, mask)),
                    |why, errno| why.qp_not_modified(errno, handle, kind, &attr, mask),
                )?;
            }
        }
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
    mut init: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    call!(ibv_query_qp(qp, mask)).or_errno(|| {
        let (qp, place) = (qp.get()?, attr.get()?);
        match qp.driver() {
            Native(native) => {
                let (attr, signal_all) = native.query_qp(qp, mask)?;
                init.offer(initial_attributes(qp, store(place, attr).cap, signal_all));
            }
            Hosted(hosted) => {
                let spare = &mut MaybeUninit::uninit();
                forward!(hosted.query_qp(qp, &mut *place, mask, init.get().unwrap_or(spare)))?;
            }
        }
        if mask.contains(IBV_QP_STATE) {
            // SAFETY: the provider has written at least what the mask names.
            set!(qp.state = unsafe { (*place.as_ptr()).qp_state });
        }
        Ok(())
    })
}

/// What `ibv_query_qp` says that the QP was made with.
pub fn initial_attributes(qp: Live<ibv_qp>, cap: ibv_qp_cap, signal_all: bool) -> ibv_qp_init_attr {
    ibv_qp_init_attr {
        qp_context: get!(qp.qp_context),
        send_cq: get!(qp.send_cq),
        recv_cq: get!(qp.recv_cq),
        srq: get!(qp.srq),
        cap,
        qp_type: get!(qp.qp_type),
        sq_sig_all: signal_all.into(),
    }
}

pub extern "C" fn ibv_attach_mcast(qp: Handle<ibv_qp>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    call!(ibv_attach_mcast(qp, gid, lid)).or_errno(|| set_multicast(&qp, &gid, lid, true))
}

pub extern "C" fn ibv_detach_mcast(qp: Handle<ibv_qp>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    call!(ibv_detach_mcast(qp, gid, lid)).or_errno(|| set_multicast(&qp, &gid, lid, false))
}

fn set_multicast(
    qp: &Handle<ibv_qp>,
    gid: &In<'_, [u8; 16]>,
    lid: u16,
    member: bool,
) -> Result<()> {
    let (qp, raw, given) = (qp.get()?, *gid.get()?, gid.for_c()?.cast_const().cast::<ibv_gid>());
    match (qp.driver(), member) {
        (Native(native), true) => native.set_multicast(qp, &ibv_gid { raw }, lid, true),
        (Native(native), false) => {
            destroyed(native.set_multicast(qp, &ibv_gid { raw }, lid, false))
        }
        (Hosted(hosted), true) => forward!(hosted.attach_mcast(qp, given, lid)),
        (Hosted(hosted), false) => forward!(hosted.detach_mcast(qp, given, lid)),
    }
}

/// # Safety
///
/// The QP is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_qp(qp: Handle<ibv_qp>) -> c_int {
    call!(ibv_destroy_qp(qp)).or_errno(|| {
        let qp = qp.get()?;
        let native = match qp.driver() {
            Native(native) => native,
            Hosted(hosted) => return forward!(hosted.destroy_qp(qp)),
        };
        destroyed(native.destroy_qp(qp).map(|events| ibv_qp::settle(qp, events)))?;
        // SAFETY: the caller's promise.
        unsafe { native.free(AnyObject::Qp(qp)) };
        Ok(())
    })
}
