//! `libibverbs.so.1`.
//!
//! - `exports` gives the functions their names and versions.
//! - `entry` has those functions. Each checks its pointers (`args`), calls Rust, and maps the
//!   result to its C convention (`call`).
//! - `native` turns a provider into C objects and tables of functions, the data path among them.
//!
//! The manual pages of rdma-core describe each function, and what its caller must guarantee.

#[macro_use]
extern crate ibvrs_boundary;

mod acks;
mod context;
mod device;
mod entry;
mod exports;
mod fork;
mod native;

use ibvrs_boundary::{args, call};
