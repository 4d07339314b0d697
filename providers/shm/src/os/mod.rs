//! The system calls that need `unsafe`, each behind a small type.

#![allow(unsafe_code)]

mod futex;
mod mapping;
mod memory;
mod view;

pub use self::{futex::*, mapping::*, memory::*, view::View};

/// The nanoseconds of `CLOCK_MONOTONIC`, which all processes agree on.
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned()
}
