//! What the two shared objects have in common at the C boundary.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

pub mod args;
pub mod call;
mod export;
pub mod memory;

#[doc(hidden)]
pub use ibvrs_core::log;
