//! `librdmacm.so.1`.
//!
//! - `exports` gives the functions their names and versions.
//! - `entry` has those functions. Each checks its pointers, calls `ibvrs-cm` or `ibvrs-rsockets`,
//!   and maps the result.
//! - `id` is `struct rdma_cm_id`, as the public id of an `ibvrs-cm` id.
//! - `verbs` is what those two need of verbs, over the C interface of whichever libibverbs is
//!   loaded. So this library holds no provider, and runs beside rdma-core's libibverbs too.
//!
//! The manual pages of rdma-core describe each function, and what its caller must guarantee.

#[macro_use]
extern crate ibvrs_boundary;

mod entry;
mod exports;
mod id;
mod verbs;

#[global_allocator]
static ALLOCATOR: ibvrs_boundary::memory::Allocator = ibvrs_boundary::memory::Allocator;

/// Runs after the destructors of the program, and of the libraries that use this one.
#[used]
#[allow(unsafe_code)]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = ibvrs_layers::at_exit;
