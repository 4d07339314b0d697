//! Protection domains, and protection from `fork`.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;

use crate::{args::Handle, fork, ops::op};

pub extern "C" fn ibv_alloc_pd(context: Handle<ibv_context>) -> *mut ibv_pd {
    call!(ibv_alloc_pd(context)).or_null(|| {
        let context = context.get()?;
        let pd = op!(context.alloc_pd() else |why, errno| why.no_pd(errno))?;
        set!(pd.context = context.as_ptr());
        Ok(pd)
    })
}

/// # Safety
///
/// The PD is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_dealloc_pd(pd: Handle<ibv_pd>) -> c_int {
    call!(ibv_dealloc_pd(pd)).or_errno(|| pd.get().and_then(|pd| op!(pd.dealloc_pd())))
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
