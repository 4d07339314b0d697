//! Queue pairs.

use std::ffi::{c_int, c_void};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{DriverOptions, Error, Extended, QpSpec, Result, convert};

use super::{
    builder::Builder,
    object::{Cq, Pd, Qp, Srq, VerbsQp, Xrcd},
    post::{post_recv, post_send},
};
use crate::{
    acks::HasEvents,
    args::{Handle, In, InOut, Live, Out},
    attributes::{initial_attributes, masked},
    call::Call,
    context::InContext,
    removal::destroyed,
};

pub fn set_ops<P: Extended>(table: &mut verbs_context_ops) {
    set_ops!(table: create_qp create_qp_ex open_qp modify_qp query_qp destroy_qp);
    set_ops!(table: attach_mcast detach_mcast post_send post_recv);
}

/// Checks that the device has QPs of this type, and that they can send `wanted`.
fn check_operations(
    provider: &impl Extended,
    kind: ibv_qp_type,
    wanted: ibv_qp_create_send_ops_flags,
) -> Result<()> {
    let offered = provider.send_operations(kind);
    if offered.is_empty() {
        let exists = [
            IBV_QPT_RC,
            IBV_QPT_UC,
            IBV_QPT_UD,
            IBV_QPT_RAW_PACKET,
            IBV_QPT_XRC_SEND,
            IBV_QPT_DRIVER,
        ];
        return Err(match exists.contains(&kind) {
            true => Error::unsupported(format_args!("QPs of type {kind:?}")),
            false => Error::invalid(format!("{kind:?} is no type of QP that a PD can have")),
        });
    }
    match wanted - offered {
        lacking if lacking.is_empty() => Ok(()),
        lacking => Err(Error::unsupported(format_args!("{lacking:?} on an {kind:?}"))),
    }
}

/// Makes a QP, which has the `ibv_wr_*` functions if `operations` is given.
/// The capacities in `attr` become those granted.
///
/// # Safety
///
/// The queues that `attr` names are NULL or live.
pub(super) unsafe fn create<P: Extended>(
    pd: &Pd<P>,
    attr: &mut ibv_qp_init_attr,
    operations: Option<ibv_qp_create_send_ops_flags>,
    driver: Option<DriverOptions>,
) -> Result<Live<ibv_qp>> {
    let (provider, context, kind) = (pd.provider(), pd.public().context(), attr.qp_type);
    if kind == IBV_QPT_DRIVER && driver.is_none() {
        return Err(Error::unsupported(
            "QPs of type IBV_QPT_DRIVER, but through its vendor's library",
        ));
    }
    check_operations(provider, kind, operations.unwrap_or_default())?;
    let receives = kind != IBV_QPT_XRC_SEND;
    // SAFETY: the context is `P`'s, and this function's contract makes each queue NULL or live.
    let (send_cq, recv_cq, srq) = unsafe {
        let send_cq = Cq::<P>::named(context, attr.send_cq)?;
        let recv_cq = if receives { Cq::<P>::named(context, attr.recv_cq)? } else { send_cq };
        let srq = (receives && !attr.srq.is_null()).then(|| Srq::<P>::named(context, attr.srq));
        (&send_cq.inner.0, &recv_cq.inner.0, srq.transpose()?.map(|srq| &srq.inner))
    };
    let qp_base = convert!(attr => ibv_qp {
        qp_context, send_cq, recv_cq, srq, qp_type;
        context: context.as_ptr(),
        pd: pd.public().as_ptr(),
    });
    let mut c = VerbsQp::default();
    if operations.is_some() {
        (c.qp_ex, c.tail.comp_mask) = (Builder::<P>::functions(), VERBS_QP_EX);
    }
    c.qp_ex.qp_base = qp_base;
    let (cap, signal_all) = (attr.cap, attr.sq_sig_all != 0);
    let (qp, (handle, granted)) = Qp::<P>::create(provider, c, |cookie| {
        let (driver, pd) = (driver.unwrap_or_default(), &pd.inner);
        let spec =
            QpSpec { kind, driver, operations, pd, send_cq, recv_cq, srq, cap, signal_all, cookie };
        let made = provider.create_qp(&spec)?;
        Ok(((made.object, Builder::new(kind)), (made.handle, made.granted)))
    })?;
    set!(qp { handle: handle, qp_num: granted.number });
    attr.cap = granted.cap;
    Ok(qp)
}

/// Makes the receiving end of an XRC connection or, given its `number`, opens one.
fn xrc_target<P: Extended>(
    xrcd: &Xrcd<P>,
    number: Option<u32>,
    qp_context: *mut c_void,
) -> Result<Live<ibv_qp>> {
    let (context, qp_type) = (xrcd.public().context().as_ptr(), IBV_QPT_XRC_RECV);
    let state = if number.is_some() { IBV_QPS_UNKNOWN } else { IBV_QPS_RESET };
    let mut c = VerbsQp::default();
    c.qp_ex.qp_base = ibv_qp { context, qp_context, state, qp_type, ..Default::default() };
    let (qp, (handle, number)) = Qp::<P>::create(xrcd.provider(), c, |cookie| {
        let made = xrcd.provider().xrc_target(&xrcd.inner, number, cookie)?;
        Ok(((made.object, Builder::new(qp_type)), (made.handle, made.granted)))
    })?;
    set!(qp { handle: handle, qp_num: number });
    Ok(qp)
}

unsafe extern "C" fn create_qp<P: Extended>(
    pd: &Pd<P>,
    attr: InOut<'_, ibv_qp_init_attr>,
) -> *mut ibv_qp {
    // SAFETY: ibv_create_qp(3) makes the queues NULL or live.
    Call("ibv_create_qp").or_null(|| unsafe { create(pd, attr.get()?, None, None) })
}

unsafe extern "C" fn create_qp_ex<P: Extended>(
    context: Live<ibv_context>,
    attr: Handle<ibv_qp_init_attr_ex>,
) -> *mut ibv_qp {
    let classic = attr.optional().map(classic_part);
    // SAFETY: ibv_create_qp_ex(3) asks the same of the attributes.
    call!(ibv_create_qp_ex(context, classic))
        .or_null(|| unsafe { create_extended::<P>(context, attr.get()?, None) })
}

fn classic_part(attr: Live<ibv_qp_init_attr_ex>) -> ibv_qp_init_attr {
    // SAFETY: the struct starts with the classic one.
    unsafe { *attr.as_ptr().cast() }
}

/// The struct may be an older, shorter one, which has the fields that its `comp_mask` names.
///
/// # Safety
///
/// The objects that it names are NULL or live.
pub(super) unsafe fn create_extended<P: Extended>(
    context: Live<ibv_context>,
    attr: Live<ibv_qp_init_attr_ex>,
    driver: Option<DriverOptions>,
) -> Result<Live<ibv_qp>> {
    let mut classic = classic_part(attr);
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
        // SAFETY: ibv_create_qp_ex(3) requires a live domain if the mask names one.
        let xrcd = unsafe { Xrcd::<P>::named(context, get!(attr.xrcd)) }?;
        return xrc_target(xrcd, None, classic.qp_context);
    }
    if !mask.contains(IBV_QP_INIT_ATTR_PD) {
        return Err(Error::invalid("comp_mask is missing IBV_QP_INIT_ATTR_PD"));
    }
    let operations =
        mask.contains(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| get!(attr.send_ops_flags));
    // SAFETY: ibv_create_qp_ex(3) makes the PD and the queues NULL or live.
    let qp = unsafe {
        create(Pd::<P>::named(context, get!(attr.pd))?, &mut classic, operations, driver)
    }?;
    set!(attr.cap = classic.cap);
    Ok(qp)
}

unsafe extern "C" fn open_qp<P: Extended>(
    context: Live<ibv_context>,
    attr: In<'_, ibv_qp_open_attr>,
) -> *mut ibv_qp {
    call!(ibv_open_qp(context, attr)).or_null(|| {
        let (attr, needed) = (attr.get()?, ibv_qp_open_attr_mask::all() - IBV_QP_OPEN_ATTR_CONTEXT);
        if context.private().provider::<P>()?.send_operations(IBV_QPT_XRC_SEND).is_empty() {
            return Err(Error::unsupported("XRC"));
        }
        if !attr.comp_mask.contains(needed) || attr.qp_type != IBV_QPT_XRC_RECV {
            return Err(Error::invalid(format!(
                "it needs {needed:?}, and the type IBV_QPT_XRC_RECV"
            )));
        }
        // SAFETY: ibv_open_qp(3) requires a live domain if the mask names one.
        let xrcd = unsafe { Xrcd::<P>::named(context, attr.xrcd) }?;
        xrc_target(xrcd, Some(attr.qp_num), attr.qp_context)
    })
}

extern "C" fn modify_qp<P: Extended>(
    qp: &Qp<P>,
    attr: In<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
) -> c_int {
    Call("ibv_modify_qp")
        .or_errno(|| qp.provider().modify_qp(&qp.inner.0, &masked(&attr, mask)?, mask))
}

extern "C" fn query_qp<P: Extended>(
    qp: &Qp<P>,
    attr: Out<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
    mut init: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    Call("ibv_query_qp").or_errno(|| {
        attr.fill(|| {
            let (attr, signal_all) = qp.provider().query_qp(&qp.inner.0, mask)?;
            init.offer(initial_attributes(qp.public(), attr.cap, signal_all));
            Ok(attr)
        })
    })
}

extern "C" fn attach_mcast<P: Extended>(qp: &Qp<P>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    Call("ibv_attach_mcast").or_errno(|| {
        qp.provider().set_multicast(&qp.inner.0, &ibv_gid { raw: *gid.get()? }, lid, true)
    })
}

extern "C" fn detach_mcast<P: Extended>(qp: &Qp<P>, gid: In<'_, [u8; 16]>, lid: u16) -> c_int {
    Call("ibv_detach_mcast").or_errno(|| {
        let gid = ibv_gid { raw: *gid.get()? };
        destroyed(qp.provider().set_multicast(&qp.inner.0, &gid, lid, false))
    })
}

unsafe extern "C" fn destroy_qp<P: Extended>(qp: Live<ibv_qp>) -> c_int {
    let end = |provider: &P, inner: &(_, _)| {
        provider.destroy_qp(&inner.0).map(|events| ibv_qp::wait_for_acks(qp, events))
    };
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    Call("ibv_destroy_qp").or_errno(|| unsafe { Qp::<P>::destroy(qp, end) })
}
