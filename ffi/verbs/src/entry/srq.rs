//! Shared receive queues.

use std::ffi::c_int;

use ibvrs_abi::verbs::*;
use ibvrs_core::Error;
use ibvrs_uverbs::refused;

use super::{removal::destroyed, xrc};
use crate::{
    acks::HasEvents,
    args::{Handle, In, InOut, Out},
    context::{Driver::*, InContext},
    hosted::forward,
    native::AnyObject,
};

pub extern "C" fn ibv_create_srq(
    pd: Handle<ibv_pd>,
    init: InOut<'_, ibv_srq_init_attr>,
) -> *mut ibv_srq {
    call!(ibv_create_srq(pd, init)).or_null(|| {
        let (pd, init) = (pd.get()?, init.get()?);
        match pd.driver() {
            Native(native) => native.create_srq(pd, init.srq_context, &mut init.attr, None),
            Hosted(hosted) => {
                let made = forward!(hosted.create_srq(pd, &mut *init));
                let srq = hosted.explain(made, |why, errno| why.no_srq(errno, &init.attr))?;
                set!(srq {
                    context: get!(pd.context),
                    srq_context: init.srq_context,
                    pd: pd.as_ptr(),
                    mutex: libc::PTHREAD_MUTEX_INITIALIZER,
                    cond: libc::PTHREAD_COND_INITIALIZER,
                    events_completed: 0,
                });
                Ok(srq)
            }
        }
    })
}

/// `verbs.h` makes a plain SRQ with `ibv_create_srq`, so few of those come here.
///
/// # Safety
///
/// Each object in `init` is NULL or live if the mask names it. The struct may be an older, shorter one.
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
        let kind = if mask.contains(IBV_SRQ_INIT_ATTR_TYPE) {
            get!(init.srq_type)
        } else {
            IBV_SRQT_BASIC
        };
        if kind != IBV_SRQT_BASIC && kind != IBV_SRQT_XRC {
            return Err(Error::unsupported(format_args!("SRQs of type {kind:?}")));
        }
        // SAFETY: the caller's promise.
        let pd = context.get()?.beside(unsafe { Handle::new(get!(init.pd)) }.get()?)?;
        let xrc = (kind == IBV_SRQT_XRC).then(|| {
            if !mask.contains(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) {
                return Err(Error::invalid("an SRQ of XRC needs a domain and a CQ"));
            }
            // SAFETY: the caller's promise.
            unsafe {
                Ok((
                    xrc::domain(pd, get!(init.xrcd))?,
                    pd.beside(Handle::new(get!(init.cq)).get()?)?,
                ))
            }
        });
        let mut attr = get!(init.attr);
        let srq =
            pd.native()?.create_srq(pd, get!(init.srq_context), &mut attr, xrc.transpose()?)?;
        set!(init.attr = attr);
        Ok(srq)
    })
}

pub extern "C" fn ibv_modify_srq(
    srq: Handle<ibv_srq>,
    attr: In<'_, ibv_srq_attr>,
    mask: ibv_srq_attr_mask,
) -> c_int {
    call!(ibv_modify_srq(srq, attr, mask)).or_errno(|| {
        let (srq, new) = (srq.get()?, attr.get()?);
        match srq.driver() {
            Native(native) => native.modify_srq(srq, new, mask),
            Hosted(hosted) => hosted
                .explain(forward!(hosted.modify_srq(srq, attr.for_c()?, mask)), |why, errno| {
                    why.srq_not_modified(refused(errno), get!(srq.handle), new, mask)
                }),
        }
    })
}

pub extern "C" fn ibv_query_srq(srq: Handle<ibv_srq>, attr: Out<'_, ibv_srq_attr>) -> c_int {
    call!(ibv_query_srq(srq)).or_errno(|| {
        let srq = srq.get()?;
        match srq.driver() {
            Native(native) => attr.fill(|| native.query_srq(srq)),
            Hosted(hosted) => forward!(hosted.query_srq(srq, attr.get()?)),
        }
    })
}

/// # Safety
///
/// The SRQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_srq(srq: Handle<ibv_srq>) -> c_int {
    call!(ibv_destroy_srq(srq)).or_errno(|| {
        let srq = srq.get()?;
        let native = match srq.driver() {
            Native(native) => native,
            Hosted(hosted) => return forward!(hosted.destroy_srq(srq)),
        };
        destroyed(native.destroy_srq(srq).map(|events| ibv_srq::settle(srq, events)))?;
        // SAFETY: the caller's promise.
        unsafe { native.free(AnyObject::Srq(srq)) };
        Ok(())
    })
}
