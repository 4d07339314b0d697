//! The table of operations that each context has, and how an entry point calls one.
//!
//! A C provider fills the table through `verbs_set_ops`, and `native` fills it from a provider in
//! Rust. An entry point cannot tell which did. `layer` copies the table, sets functions of its own
//! in its place, and calls the copy from those.

#![allow(unsafe_code)]

use std::{ffi::c_int, mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{AsyncEvent, Cookie, Errno, Error, Queries, Result, errno_of_status};
use ibvrs_uverbs::Inquiry;

use crate::{
    args::{Handle, Live},
    context::Private,
};

/// Finds the cause behind a bare errno, by asking the kernel about the device and its objects.
pub type Diagnosis<'a> = &'a dyn Fn(Inquiry<'_>, Errno) -> Error;

/// The operations of a context. Each takes only objects of that context.
///
/// The fields after the first are what rdma-core asks of the kernel without a provider's help. Here
/// they are operations too, since a device need not have a kernel driver.
#[derive(Clone, Copy)]
pub struct Ops {
    /// rdma-core's table, as its newest release has it. `None` is an operation that the provider
    /// lacks. [`Private::set_ops`] changes it, and the context's slots with it.
    pub verbs: verbs_context_ops,
    pub create_comp_channel: fn(Live<ibv_context>) -> Result<Live<ibv_comp_channel>>,
    /// Frees the channel.
    pub destroy_comp_channel: unsafe fn(Live<ibv_comp_channel>),
    /// Waits for the cookie of a CQ. The thread may be cancelled meanwhile.
    pub get_cq_event: unsafe fn(Live<ibv_comp_channel>) -> Result<Cookie>,
    /// Waits for an event. The thread may be cancelled meanwhile.
    pub get_async_event: fn(Live<ibv_context>) -> Result<AsyncEvent>,
    /// What reads the GID and P_Key tables.
    pub queries: fn(&Private) -> Result<&dyn Queries>,
    /// Makes an error of the errno with which one of `verbs` has failed.
    pub explain: fn(Live<ibv_context>, Errno, Option<Diagnosis<'_>>) -> Error,
}

/// Calls an operation of the table, with the object before the dot as its first argument.
///
/// It gives a `Result` of the [`Outcome`], in which a lacking operation is `EOPNOTSUPP`. A
/// [`Diagnosis`] may follow `else`. With a `?` after the name, it gives just what the operation
/// returns, or `None` if the provider lacks it.
///
/// The arguments must be what the application passed to the verb, or stand for that. The verb's
/// manual page then makes them what the operation requires.
macro_rules! op {
    ($object:ident.$op:ident?($($argument:expr),*)) => {{
        let function = $crate::context::InContext::private(&$object).ops.verbs.$op;
        match function {
            None => None,
            Some(function) => Some({
                // SAFETY: the operation is of the object's own context, and the other arguments
                // are as the verb's manual page requires.
                #[allow(unused_unsafe)]
                let returned = unsafe {
                    function($object.as_ptr() $(, $crate::ops::Argument::for_c($argument))*)
                };
                returned
            }),
        }
    }};
    ($object:ident.$op:ident($($argument:expr),*) else $diagnosis:expr) => {
        op!(@ Some(&$diagnosis), $object.$op($($argument),*))
    };
    ($object:ident.$op:ident($($argument:expr),*)) => {
        op!(@ None, $object.$op($($argument),*))
    };
    (@ $diagnosis:expr, $object:ident.$op:ident($($argument:expr),*)) => {{
        // Read first, since the operation may free the object.
        let context = $crate::context::InContext::context($object);
        let private = $crate::context::InContext::private(&context);
        match op!($object.$op?($($argument),*)).map($crate::ops::Outcome::outcome) {
            Some(Ok(value)) => Ok(value),
            Some(Err(errno)) => Err((private.ops.explain)(context, errno, $diagnosis)),
            None => Err(private.lacks(
                std::mem::offset_of!(ibvrs_abi::private::verbs_context_ops, $op),
            )),
        }
    }};
}
pub(crate) use op;

/// What can be passed to C as a `C`.
pub trait Argument<C> {
    fn for_c(self) -> C;
}

impl<C> Argument<C> for C {
    fn for_c(self) -> C {
        self
    }
}

macro_rules! pointers {
    ($($type:ty: $convert:expr,)*) => {$(
        impl<T> Argument<*mut T> for $type {
            fn for_c(self) -> *mut T {
                $convert(self)
            }
        }
    )*};
}

pointers! {
    &Handle<T>: Handle::as_ptr,
    &mut T: std::ptr::from_mut,
    &mut MaybeUninit<T>: MaybeUninit::as_mut_ptr,
}

/// What an operation returns. It must be read while `errno` is as the operation left it.
pub trait Outcome {
    type Value;
    fn outcome(self) -> Result<Self::Value, Errno>;
}

impl Outcome for () {
    type Value = ();

    fn outcome(self) -> Result<(), Errno> {
        Ok(())
    }
}

impl Outcome for c_int {
    type Value = ();

    fn outcome(self) -> Result<(), Errno> {
        if self == 0 { Ok(()) } else { Err(errno_of_status(self)) }
    }
}

impl<T> Outcome for *mut T {
    type Value = Live<T>;

    fn outcome(self) -> Result<Live<T>, Errno> {
        let made = NonNull::new(self).ok_or_else(|| errno_of_status(-1))?;
        // SAFETY: the provider has just made it, and keeps it until it is destroyed.
        Ok(unsafe { Live::at(made) })
    }
}
