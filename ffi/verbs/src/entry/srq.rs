//! Shared receive queues.

use std::ffi::c_int;

use ibvrs_abi::verbs::*;
use ibvrs_uverbs::refused;

use crate::{
    args::{Handle, In, InOut, Out},
    ops::op,
};

pub extern "C" fn ibv_create_srq(
    pd: Handle<ibv_pd>,
    init: InOut<'_, ibv_srq_init_attr>,
) -> *mut ibv_srq {
    call!(ibv_create_srq(pd, init)).or_null(|| {
        let (pd, init) = (pd.get()?, init.get()?);
        let srq = op!(pd.create_srq(&mut *init) else |why, errno| why.no_srq(errno, &init.attr))?;
        set!(srq {
            context: get!(pd.context),
            srq_context: init.srq_context,
            pd: pd.as_ptr(),
            mutex: libc::PTHREAD_MUTEX_INITIALIZER,
            cond: libc::PTHREAD_COND_INITIALIZER,
            events_completed: 0,
        });
        Ok(srq)
    })
}

pub extern "C" fn ibv_modify_srq(
    srq: Handle<ibv_srq>,
    attr: In<'_, ibv_srq_attr>,
    mask: ibv_srq_attr_mask,
) -> c_int {
    call!(ibv_modify_srq(srq, attr, mask)).or_errno(|| {
        let (srq, given, attr) = (srq.get()?, attr.for_c()?, attr.get()?);
        op!(srq.modify_srq(given, mask) else |why, errno| {
            why.srq_not_modified(refused(errno), get!(srq.handle), attr, mask)
        })
    })
}

pub extern "C" fn ibv_query_srq(srq: Handle<ibv_srq>, attr: Out<'_, ibv_srq_attr>) -> c_int {
    call!(ibv_query_srq(srq)).or_errno(|| srq.get().and_then(|srq| op!(srq.query_srq(attr.get()?))))
}

/// # Safety
///
/// The SRQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_srq(srq: Handle<ibv_srq>) -> c_int {
    call!(ibv_destroy_srq(srq)).or_errno(|| srq.get().and_then(|srq| op!(srq.destroy_srq())))
}
