//! libibverbs' functions, those that `verbs.h` has inline, and their ways of failing.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    ptr::NonNull,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Doing, Error, Result, errno_of_status};

macro_rules! imports {
    ($($version:literal { $(fn $name:ident $arguments:tt $(-> $result:ty)?;)* })*) => {
        // A thread may be cancelled in `ibv_get_cq_event`.
        unsafe extern "C-unwind" {
            $($(pub fn $name $arguments $(-> $result)?;)*)*
        }
    };
}

include!("imports.rs");

/// The result of a verb that returns an object, or NULL and `errno`.
pub fn made<T>(object: *mut T, what: &str) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| errno_of_status(-1)).doing(what)
}

/// The result of a verb that returns 0, or a status as [`errno_of_status`] takes it.
#[inline]
pub fn done(status: c_int, what: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(errno_of_status(status)).doing(what) }
}

/// A function from the extended part of a live context, which has grown at the front.
macro_rules! extension {
    ($context:ident.$slot:ident, $feature:literal) => {{
        let whole = $context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $slot);
        let present = (*$context).abi_compat == usize::MAX && (*whole).sz >= needed;
        present.then(|| (*whole).$slot).flatten().ok_or_else(|| Error::unsupported($feature))
    }};
}

/// `ibv_create_qp_ex`.
///
/// # Safety
///
/// The context is live, and `init` is valid as far as its mask says. So for the others here.
pub unsafe fn create_qp(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> Result<NonNull<ibv_qp>> {
    // SAFETY: the caller's promise. The extended struct starts with the plain one.
    let qp = unsafe {
        match (*init).comp_mask {
            IBV_QP_INIT_ATTR_PD => ibv_create_qp((*init).pd, init.cast()),
            _ => extension!(context.create_qp_ex, "extended QPs")?(context, init),
        }
    };
    made(qp, "create the QP")
}

/// `ibv_create_srq_ex`.
///
/// # Safety
///
/// As for [`create_qp`].
pub unsafe fn create_srq(
    context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> Result<NonNull<ibv_srq>> {
    // SAFETY: the caller's promise. The extended struct starts with the plain one.
    let srq = unsafe {
        let plain = (*init).comp_mask == IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
        match (*init).srq_type {
            IBV_SRQT_BASIC if plain => ibv_create_srq((*init).pd, init.cast()),
            _ => extension!(context.create_srq_ex, "extended SRQs")?(context, init),
        }
    };
    made(srq, "create the SRQ")
}

/// `ibv_open_xrcd`, of a domain that is this process's alone.
///
/// # Safety
///
/// The context is live.
pub unsafe fn open_xrcd(context: *mut ibv_context) -> Result<NonNull<ibv_xrcd>> {
    let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    let mut init = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
    // SAFETY: the caller's promise.
    let xrcd = unsafe { extension!(context.open_xrcd, "XRC")?(context, &raw mut init) };
    made(xrcd, "open an XRC domain")
}

/// `ibv_close_xrcd`.
///
/// # Safety
///
/// The domain is from [`open_xrcd`] on this live context, and is not used again.
pub unsafe fn close_xrcd(context: *mut ibv_context, xrcd: NonNull<ibv_xrcd>) -> Result<()> {
    // SAFETY: the caller's promise.
    let status = unsafe { extension!(context.close_xrcd, "XRC")?(xrcd.as_ptr()) };
    done(status, "close the XRC domain")
}
