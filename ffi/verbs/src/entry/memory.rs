//! Protection domains, windows, advice about paging, and protection from `fork`.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Keys, Pd};

use super::removal::destroyed;
use crate::{
    args::{Handle, Live, array},
    context::{Driver::*, InContext},
    fork,
    hosted::forward,
};

pub extern "C" fn ibv_alloc_pd(context: Handle<ibv_context>) -> *mut ibv_pd {
    call!(ibv_alloc_pd(context)).or_null(|| {
        let context = context.get()?;
        let pd = match context.driver() {
            Native(native) => {
                let pd = ibv_pd { handle: native.alloc_pd()?.0, ..Default::default() };
                // SAFETY: it is the public struct itself.
                unsafe { Live::leak(Box::new(pd)) }
            }
            Hosted(hosted) => {
                hosted.explain(forward!(hosted.alloc_pd(context)), |why, errno| why.no_pd(errno))?
            }
        };
        set!(pd.context = context.as_ptr());
        Ok(pd)
    })
}

/// # Safety
///
/// The PD is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_dealloc_pd(pd: Handle<ibv_pd>) -> c_int {
    call!(ibv_dealloc_pd(pd)).or_errno(|| {
        let pd = pd.get()?;
        match pd.driver() {
            Hosted(hosted) => forward!(hosted.dealloc_pd(pd)),
            Native(native) => destroyed(native.dealloc_pd(Pd(get!(pd.handle))))
                // SAFETY: it was leaked as itself, and the caller gives it up.
                .map(|()| drop(unsafe { pd.reclaim::<ibv_pd>() })),
        }
    })
}

/// # Safety
///
/// `ranges` has `count` elements.
pub unsafe extern "C" fn advise_mr(
    pd: Handle<ibv_pd>,
    advice: u32,
    flags: u32,
    ranges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    let ranges = unsafe { array(ranges, count as usize) };
    call!(ibv_advise_mr(pd, advice, flags, ranges)).or_errno(|| {
        let (pd, ranges) = (pd.get()?, ranges.ok_or(Error::invalid("sg_list is NULL"))?);
        pd.native()?.advise_mr(Pd(get!(pd.handle)), advice, flags, ranges)
    })
}

pub extern "C" fn alloc_mw(pd: Handle<ibv_pd>, mw_type: ibv_mw_type) -> *mut ibv_mw {
    call!(ibv_alloc_mw(pd, mw_type)).or_null(|| {
        let pd = pd.get()?;
        let Keys { handle, rkey, .. } = pd.native()?.alloc_mw(Pd(get!(pd.handle)), mw_type)?;
        let c = ibv_mw { context: get!(pd.context), pd: pd.as_ptr(), rkey, handle, mw_type };
        // SAFETY: it is the public struct itself.
        Ok(unsafe { Live::leak(Box::new(c)) })
    })
}

/// # Safety
///
/// The window is not used again, if this succeeds.
pub unsafe extern "C" fn dealloc_mw(mw: Handle<ibv_mw>) -> c_int {
    call!(ibv_dealloc_mw(mw)).or_errno(|| {
        let mw = mw.get()?;
        destroyed(mw.native()?.dealloc_mw(get!(mw.handle)))?;
        // SAFETY: it was leaked as itself, and the caller gives it up.
        drop(unsafe { mw.reclaim::<ibv_mw>() });
        Ok(())
    })
}

pub extern "C" fn ibv_fork_init() -> c_int {
    call!(ibv_fork_init()).or_errno(fork::enable)
}

pub extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    call!(ibv_is_fork_initialized()).or_else(|_| IBV_FORK_DISABLED, || Ok(fork::status()))
}

pub extern "C" fn ibv_dontfork_range(base: *mut c_void, size: usize) -> c_int {
    call!(ibv_dontfork_range(base, size)).or_minus_one(|| fork::protect(base as usize, size))
}

pub extern "C" fn ibv_dofork_range(base: *mut c_void, size: usize) -> c_int {
    call!(ibv_dofork_range(base, size)).or_minus_one(|| fork::release(base as usize, size))
}
