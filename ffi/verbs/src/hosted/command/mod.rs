//! `ibv_cmd_*`: a provider's way to the kernel, over the same `uverbs` layer as the native ones.
//!
//! Each reads the provider's arguments, runs one command, and fills in the object that the provider
//! has allocated. That object is uninitialised until then, so it is only written, field by field.
//!
//! # Safety
//!
//! Only a provider calls these, with the arguments that its release of rdma-core asks for. Each
//! pointer among them or in them is NULL or live if the masks name it, and each size is its buffer's.

#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

/// The object that a field of a live struct points to, or the private struct that starts with it.
macro_rules! follow {
    ($object:ident.$($field:ident).+ $(as $whole:ty)?) => {{
        let pointer = get!($object.$($field).+)$(.cast::<$whole>())?;
        // SAFETY: by the contract of these commands, a pointer that the masks name is NULL or live.
        #[allow(unused_unsafe)]
        unsafe { $crate::args::Handle::new(pointer) }
    }};
}

/// The kernel's handle of that object.
macro_rules! handle_of {
    ($($path:tt)+) => {{
        let object = follow!($($path)+).get()?;
        get!(object.handle)
    }};
}

pub mod address;
mod buffers;
pub mod counters;
pub mod cq;
pub mod destroy;
pub mod device;
pub mod flow;
pub mod memory;
pub mod method;
pub mod post;
pub mod qp;
pub mod receive;

use std::fmt::Debug;

use ibvrs_core::{Errno, Error, Result};
use ibvrs_uverbs::{Uverbs, refused};

use super::Hosted;
use crate::context::InContext;

/// Runs a command on the device that `object` belongs to.
fn ask<T>(object: impl InContext, command: impl FnOnce(&Uverbs) -> Result<T, Errno>) -> Result<T> {
    // Providers tell a kernel that lacks a method by the errno, so that stays as it is.
    command(host(&object)?.uverbs()?)
        .map_err(|errno| Error::new(errno, refused(errno).cause().to_owned()))
}

fn host(object: &impl InContext) -> Result<&Hosted> {
    object.private().provider()
}

/// Refuses the bits of `mask` outside `known` with `errno`.
fn within<F: bitflags::Flags + Debug>(mask: F, known: F, errno: Errno) -> Result<()> {
    match mask.difference(known) {
        unknown if unknown.is_empty() => Ok(()),
        unknown => Err(Error::new(errno, format!("this command cannot carry {unknown:?}"))),
    }
}

/// Refuses a mask that lacks any of `needed`.
fn needs<F: bitflags::Flags + Debug>(mask: F, needed: F) -> Result<()> {
    match needed.difference(mask) {
        missing if missing.is_empty() => Ok(()),
        missing => Err(Error::invalid(format!("{missing:?} is missing"))),
    }
}
