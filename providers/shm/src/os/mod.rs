//! What needs `unsafe` or the kernel, each behind a small type.

#![allow(unsafe_code)]

mod backoff;
mod file;
mod futex;
mod growing;
mod guard;
mod mapping;
mod memory;
mod posters;
mod procfs;

use std::sync::atomic::{Ordering::SeqCst, compiler_fence, fence};

pub use self::{
    backoff::Backoff, file::*, futex::*, growing::*, guard::*, mapping::*, memory::*, posters::*,
    procfs::*,
};

/// The nanoseconds of `CLOCK_MONOTONIC`, which all processes agree on.
pub fn clock() -> u64 {
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock");
    (now.tv_sec() * 1_000_000_000 + now.tv_nsec()).cast_unsigned()
}

/// A sequentially consistent fence, after a read-modify-write, which on x86 has been one already.
#[inline(always)]
pub fn fence_after_exchange() {
    if cfg!(target_arch = "x86_64") { compiler_fence(SeqCst) } else { fence(SeqCst) }
}
