//! Shared receive queues.

use std::ffi::{c_int, c_void};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Error, Extended, Result};

use super::{
    object::{Cq, Pd, Srq, Xrcd},
    post::post_srq_recv,
};
use crate::{
    acks::HasEvents,
    args::{Handle, In, InOut, Live, Out},
    call::Call,
    context::InContext,
};

pub fn set_ops<P: Extended>(table: &mut verbs_context_ops) {
    set_ops!(table: create_srq create_srq_ex get_srq_num modify_srq query_srq destroy_srq);
    set_ops!(table: post_srq_recv);
}

/// Makes an SRQ, of an XRC domain if there is one. `attr` becomes what was granted.
fn create<P: Extended>(
    pd: &Pd<P>,
    srq_context: *mut c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(&Xrcd<P>, &Cq<P>)>,
) -> Result<Live<ibv_srq>> {
    let (provider, context) = (pd.provider(), pd.public().context().as_ptr());
    let srq = ibv_srq { context, srq_context, pd: pd.public().as_ptr(), ..Default::default() };
    let srq_type = xrc.map_or(IBV_SRQT_BASIC, |_| IBV_SRQT_XRC);
    let c = verbs_srq { srq, srq_type, ..Default::default() };
    let (srq, (handle, granted)) = Srq::<P>::create(provider, c, |cookie| {
        let made = match xrc {
            None => provider.create_srq(&pd.inner, attr, cookie),
            Some((xrcd, cq)) => {
                provider.create_xrc_srq(&pd.inner, attr, (&xrcd.inner, &cq.inner.0), cookie)
            }
        }?;
        Ok((made.object, (made.handle, made.granted)))
    })?;
    set!(srq.handle = handle);
    *attr = granted;
    Ok(srq)
}

extern "C" fn create_srq<P: Extended>(
    pd: &Pd<P>,
    init: InOut<'_, ibv_srq_init_attr>,
) -> *mut ibv_srq {
    Call("ibv_create_srq")
        .or_null(|| init.get().and_then(|init| create(pd, init.srq_context, &mut init.attr, None)))
}

/// The struct may be an older, shorter one, which has the fields that its `comp_mask` names.
unsafe extern "C" fn create_srq_ex<P: Extended>(
    context: Live<ibv_context>,
    init: Handle<ibv_srq_init_attr_ex>,
) -> *mut ibv_srq {
    call!(ibv_create_srq_ex(context, init)).or_null(|| {
        let init = init.get()?;
        let mask = get!(init.comp_mask);
        if !ibv_srq_init_attr_mask::all().contains(mask) {
            return Err(Error::unsupported(format_args!("a comp_mask of {mask:?}")));
        }
        if !mask.contains(IBV_SRQ_INIT_ATTR_PD) {
            return Err(Error::invalid("comp_mask is missing IBV_SRQ_INIT_ATTR_PD"));
        }
        let kind = match mask.contains(IBV_SRQ_INIT_ATTR_TYPE) {
            true => get!(init.srq_type),
            false => IBV_SRQT_BASIC,
        };
        if kind != IBV_SRQT_BASIC && kind != IBV_SRQT_XRC {
            return Err(Error::unsupported(format_args!("SRQs of type {kind:?}")));
        }
        // SAFETY: ibv_create_srq_ex(3) requires a live PD if the mask names one.
        let pd = unsafe { Pd::<P>::named(context, get!(init.pd)) }?;
        let xrc = (kind == IBV_SRQT_XRC).then(|| {
            if !mask.contains(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) {
                return Err(Error::invalid("an SRQ of XRC needs a domain and a CQ"));
            }
            // SAFETY: it requires the same of the domain and the CQ.
            unsafe {
                let xrcd = Xrcd::<P>::named(context, get!(init.xrcd))?;
                Ok((xrcd, Cq::<P>::named(context, get!(init.cq))?))
            }
        });
        let mut attr = get!(init.attr);
        let srq = create(pd, get!(init.srq_context), &mut attr, xrc.transpose()?)?;
        set!(init.attr = attr);
        Ok(srq)
    })
}

#[allow(clippy::extra_unused_type_parameters, reason = "`set_ops!` names each operation so")]
extern "C" fn get_srq_num<P: Extended>(srq: Live<verbs_srq>, number: Out<'_, u32>) -> c_int {
    call!(ibv_get_srq_num(srq)).or_errno(|| {
        number.fill(|| match get!(srq.srq_type) {
            IBV_SRQT_XRC => Ok(get!(srq.srq.handle)),
            _ => Err(Error::unsupported("numbers for SRQs outside XRC")),
        })
    })
}

extern "C" fn modify_srq<P: Extended>(
    srq: &Srq<P>,
    attr: In<'_, ibv_srq_attr>,
    mask: ibv_srq_attr_mask,
) -> c_int {
    Call("ibv_modify_srq").or_errno(|| srq.provider().modify_srq(&srq.inner, attr.get()?, mask))
}

extern "C" fn query_srq<P: Extended>(srq: &Srq<P>, attr: Out<'_, ibv_srq_attr>) -> c_int {
    Call("ibv_query_srq").or_errno(|| attr.fill(|| srq.provider().query_srq(&srq.inner)))
}

unsafe extern "C" fn destroy_srq<P: Extended>(srq: Live<ibv_srq>) -> c_int {
    let end = |provider: &P, inner: &_| {
        provider.destroy_srq(inner).map(|events| ibv_srq::wait_for_acks(srq, events))
    };
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    Call("ibv_destroy_srq").or_errno(|| unsafe { Srq::<P>::destroy(srq, end) })
}
