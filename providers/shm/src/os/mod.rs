//! The system calls that need `unsafe`, each behind a small type.

#![allow(unsafe_code)]

mod futex;
mod mapping;
mod memory;

pub use self::{futex::*, mapping::*, memory::*};
