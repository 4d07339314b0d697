//! The adapter that fills a context's [table](crate::ops) from any [provider](ibvrs_core::Extended).
//!
//! Each function here is an operation of that table, with the C signature that rdma-core gives it,
//! and each provider has its own copy. A file has the operations of one kind of object, and a
//! `set_ops` that names them. An operation explains its own failure, since it returns only an errno.
//!
//! The data path has no panic barrier. A panic there may leave a queue half written, and carrying
//! on could corrupt memory, so it ends the process at the C boundary.
//!
//! # The contract of an operation
//!
//! It is found through the context of its first argument, by an entry point or by `verbs.h`. So that
//! argument is not NULL, and is the context or an [`Object`](object::Object) of the same provider.
//! The other arguments, and the pointers in them, are as the verb's manual page requires.

#![allow(unsafe_code)]

/// Sets each named operation of a table to `P`'s copy of the function of that name.
macro_rules! set_ops {
    ($table:ident: $($op:ident)+) => {$(
        // SAFETY: the function has the operation's signature, but for references and the types of
        // `args` in place of pointers, which have the same ABI.
        #[allow(clippy::missing_transmute_annotations)]
        let function = unsafe { std::mem::transmute($op::<P> as *const ()) };
        $table.$op = function;
    )+};
}

mod address;
mod builder;
mod context;
mod cq;
mod domain;
pub mod efadv;
mod memory;
mod object;
mod poll;
mod post;
mod qp;
mod srq;

use std::ffi::c_int;

use ibvrs_core::{Errno, WorkError, log};

pub use self::{
    context::open,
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
