//! A provider for any device that some `libibverbs.so.1` drives: ours, or rdma-core's from release
//! 34 on. It is how a Rust program reaches an adapter whose provider is written in C.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! A [`Library`] opens a device as a [`System`], which implements the provider traits over the
//! public C interface.
//!
//! # Soundness
//!
//! All `unsafe` here rests on three facts.
//!
//! - The library implements `<infiniband/verbs.h>`, and is never unloaded.
//! - A control call takes its objects from the device's tables (`object`), which refuse one that
//!   is gone, and destroy none that a call is using.
//! - The data path looks nothing up. It relies on the rule of [`Provider`](ibvrs_core::Provider)
//!   that an object is used only with the device that made it, and not once it is destroyed.

mod chain;
mod context;
mod device;
mod events;
mod explain;
mod handles;
mod library;
mod memory;
mod object;
mod provider;
mod recv;
mod send;
mod srd;
mod stamps;
mod status;
mod xrc;

pub use self::{
    context::System,
    handles::c_object,
    library::{Driven, Library},
    srd::EFA_VENDOR,
};
