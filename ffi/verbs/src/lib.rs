//! `libibverbs.so.1`.
//!
//! - `exports` gives the functions their names and versions.
//! - `entry` has the public ones. Each checks its pointers (`args`), calls the context's provider,
//!   and maps the result to its C convention (`call`).
//! - `native` turns a provider in Rust into C objects and tables of functions, the data path among
//!   them.
//! - `hosted` finds and loads providers in C, and has the private functions that they call.
//!
//! The manual pages of rdma-core describe each public function, and what its caller must guarantee.

#[macro_use]
extern crate ibvrs_boundary;

mod acks;
mod context;
mod device;
mod entry;
mod exports;
mod fork;
mod hosted;
mod list;
mod native;

use ibvrs_boundary::{args, call};

#[global_allocator]
static ALLOCATOR: ibvrs_boundary::memory::Allocator = ibvrs_boundary::memory::Allocator;
