//! `libibverbs.so.1`.
//!
//! - `verbs` lists the verbs: their exports, versions and slots.
//! - `entry` has the exported functions. Each checks its pointers (`args`), calls one operation of
//!   the context's table (`ops`), and maps the result to its C convention (`call`).
//! - `native` fills that table from a provider in Rust.
//! - `layer` is a table over either of those, for checking, counting and tracing.
//! - `hosted` finds and loads providers in C, which fill it themselves, and has the private
//!   functions that they call.
//!
//! The manual pages of rdma-core describe each public function, and what its caller must guarantee.

#[macro_use]
extern crate ibvrs_boundary;

mod acks;
mod attributes;
mod buffers;
mod context;
mod device;
mod device_list;
mod efadv;
mod entry;
#[macro_use]
mod exports;
mod fork;
mod hosted;
mod layer;
mod native;
mod ops;
mod removal;
#[macro_use]
mod slots;
mod verbs;

use ibvrs_boundary::{args, call};

#[global_allocator]
static ALLOCATOR: ibvrs_boundary::memory::Allocator = ibvrs_boundary::memory::Allocator;

/// Runs after the destructors of the program, and of the libraries that use this one.
#[used]
#[allow(unsafe_code)]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = ibvrs_layers::at_exit;
