//! The adapter from any [`Provider`] to C.
//!
//! Control calls reach it through one `dyn` [`Backend`]. The data path does not: each provider has
//! its own copy of those functions, which C calls straight from a table.
//!
//! The data path has no panic barrier. A panic there may leave a queue half written, and carrying
//! on could corrupt memory, so it ends the process at the C boundary.

#![allow(unsafe_code)]

mod backend;
mod builder;
mod context;
mod object;
mod poll;
mod post;

use std::ffi::c_int;

use ibvrs_core::{Errno, WorkError, log};

pub use self::{
    backend::{AnyObject, Backend, CqRequest, QpRequest},
    context::{close, open},
    poll::CqHead,
    post::{Linked, sges},
};

/// Explains a failure of the data path, and returns its errno.
#[cold]
#[inline(never)]
fn refuse(function: &str, error: WorkError) -> c_int {
    refuse_as(error.errno(), function, error)
}

fn refuse_as(errno: Errno, function: &str, error: WorkError) -> c_int {
    log::warn(format_args!("{function}: {error} ({errno:?})"));
    errno.set();
    errno as c_int
}
