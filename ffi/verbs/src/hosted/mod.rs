//! Hosting rdma-core's providers, which are in C.
//!
//! - `loading` finds their libraries, whose constructors call `registry`. There `release` tells
//!   which layouts each was built with, from its `image` and a `probe` of its own libibverbs, and
//!   `matching` gives it a device.
//! - `context` is the life of a context, which the provider allocates through us and fills
//!   through `slots`.
//! - `verbs` is the way from a public function to the provider's.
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
mod probe;
pub mod registry;
mod release;
pub mod slots;
pub mod text;
mod verbs;

pub(crate) use self::verbs::forward;
pub use self::{
    context::{Hosted, close, import, open},
    matching::bind,
    registry::Provider,
    verbs::{Argument, Outcome},
};
