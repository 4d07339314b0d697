//! Shared receive queues.

use std::ffi::c_int;

use ibvrs_abi::verbs::*;
use ibvrs_core::Error;

use super::destroyed;
use crate::{
    acks::HasEvents,
    args::{Handle, In, InOut, Out},
    context::InContext,
    native::AnyObject,
};

pub extern "C" fn ibv_create_srq(
    pd: Handle<ibv_pd>,
    init: InOut<'_, ibv_srq_init_attr>,
) -> *mut ibv_srq {
    call!(ibv_create_srq(pd, init)).or_null(|| {
        let (pd, init) = (pd.get()?, init.get()?);
        pd.backend().create_srq(pd, init.srq_context, &mut init.attr)
    })
}

/// `verbs.h` makes a plain SRQ with `ibv_create_srq`, so few of those come here.
///
/// # Safety
///
/// `init.pd` is NULL or live if the mask names it. The struct may be an older, shorter one.
pub unsafe extern "C" fn create_srq_ex(
    context: Handle<ibv_context>,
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
        if mask.contains(IBV_SRQ_INIT_ATTR_TYPE) && get!(init.srq_type) != IBV_SRQT_BASIC {
            return Err(Error::unsupported(format_args!("SRQs of type {:?}", get!(init.srq_type))));
        }
        // SAFETY: the caller's promise.
        let pd = context.get()?.beside(unsafe { Handle::new(get!(init.pd)) }.get()?)?;
        let mut attr = get!(init.attr);
        let srq = pd.backend().create_srq(pd, get!(init.srq_context), &mut attr)?;
        set!(init.attr = attr);
        Ok(srq)
    })
}

pub extern "C" fn ibv_modify_srq(
    srq: Handle<ibv_srq>,
    attr: In<'_, ibv_srq_attr>,
    mask: ibv_srq_attr_mask,
) -> c_int {
    call!(ibv_modify_srq(srq, attr, mask))
        .or_errno(|| srq.get().and_then(|srq| srq.backend().modify_srq(srq, attr.get()?, mask)))
}

pub extern "C" fn ibv_query_srq(srq: Handle<ibv_srq>, attr: Out<'_, ibv_srq_attr>) -> c_int {
    call!(ibv_query_srq(srq))
        .or_errno(|| attr.fill(|| srq.get().and_then(|srq| srq.backend().query_srq(srq))))
}

/// # Safety
///
/// The SRQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_srq(srq: Handle<ibv_srq>) -> c_int {
    call!(ibv_destroy_srq(srq)).or_errno(|| {
        let srq = srq.get()?;
        let events = destroyed(srq.backend().destroy_srq(srq))?;
        let name = format_args!("the SRQ at {:p}", srq.as_ptr());
        ibv_srq::async_acks(srq).wait(events.asynchronous, name, &mut false);
        // SAFETY: the caller's promise.
        unsafe { srq.backend().free(AnyObject::Srq(srq)) };
        Ok(())
    })
}
