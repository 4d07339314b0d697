//! shm0's `shared` module, unchanged, on loom's atomics. The models are in `tests/`.
//!
//! This crate calls itself `std`. It passes on all of the real one, apart from atomics. `os` stands
//! in for the little that `shared` needs of the rest of shm0.

#![cfg(not(test))]
#![allow(missing_docs, dead_code, clippy::new_without_default, clippy::len_without_is_empty)]

extern crate self as std;
extern crate std as real;

pub use real::*;

mod atomic;
#[path = "../../../providers/shm/src/limits.rs"]
pub mod limits;
pub mod model;
#[allow(unsafe_code)]
pub mod os;
#[path = "../../../providers/shm/src/shared/mod.rs"]
pub mod shared;

pub mod sync {
    pub use real::sync::*;

    pub mod atomic {
        pub use real::sync::atomic::*;

        pub use crate::atomic::{AtomicU32, AtomicU64, fence};
    }
}
