//! Destroying the objects of a device that is gone.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ibvrs_core::{Errno, Result, env_flag};

unsafe extern "C" {
    /// Defined in `exports`, and read by C providers too.
    safe static ibvrs_allow_disassociate_destroy: AtomicBool;
}

pub fn read_environment() {
    let allowed = env_flag("RDMAV_ALLOW_DISASSOC_DESTROY") || env_flag("MLX4_DEVICE_FATAL_CLEANUP");
    ibvrs_allow_disassociate_destroy.store(allowed, Relaxed);
}

/// The outcome of a destroy. With `RDMAV_ALLOW_DISASSOC_DESTROY`, an object whose device is gone
/// counts as destroyed even if the kernel can no longer say so.
pub fn destroyed(outcome: Result<()>) -> Result<()> {
    let allowed = ibvrs_allow_disassociate_destroy.load(Relaxed);
    match outcome {
        Err(error) if allowed && error.errno() == Errno::EIO => Ok(()),
        outcome => outcome,
    }
}
