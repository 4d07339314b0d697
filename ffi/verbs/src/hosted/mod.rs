//! Hosting rdma-core's providers, which are in C.
//!
//! - `loading` finds their libraries, whose constructors call `registry`. There `release` tells
//!   which layouts each was built with, from its `image` and a `probe` of its own libibverbs, and
//!   `matching` gives it a device.
//! - `context` is the life of a context, which the provider allocates through us, and whose table
//!   it fills with `verbs_set_ops`.
//! - `ops` has the rest of that table: what the library asks of the kernel itself.
//! - `command`, `heap` and `text` are what a provider calls in turn.
//!
//! A provider runs in this process, and is trusted to keep to the interface of its release.

#![allow(unsafe_code)]

pub mod command;
pub mod context;
pub mod heap;
mod image;
mod loading;
mod matching;
mod ops;
mod probe;
pub mod registry;
mod release;
pub mod text;

pub use self::image::redirect_import;
pub use self::{
    context::{Hosted, import, open},
    matching::bind,
    registry::CProvider,
};
