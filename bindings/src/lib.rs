//! The one set of bindings to the C interface of `libibverbs.so.1`, whether that is ours or
//! rdma-core's.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! [`with_functions!`] is the list of exported functions, and both ways of reaching them come from it.
//!
//! | way | bound | used by |
//! |---|---|---|
//! | [`Symbols`] | by `dlopen` and `dlvsym` | the `system` provider and `ibvrs demo` |
//! | [`linked`] | by the dynamic loader | `librdmacm.so.1` |
//!
//! The functions that `<infiniband/verbs.h>` has inline are not exported. They call a slot of the
//! context, and [`DataOps`] and [`extended_slots`] find those slots.

#![allow(unsafe_code)]

#[cfg(feature = "calls")]
mod efadv;
mod functions;
#[cfg(feature = "calls")]
mod inline;
#[cfg(feature = "calls")]
pub mod linked;
#[cfg(feature = "calls")]
mod loaded;
#[cfg(feature = "calls")]
mod object;

#[cfg(feature = "calls")]
pub use self::{
    efadv::Efadv,
    inline::{DataOps, Post, extended_slots, offered},
    loaded::Symbols,
    object::{DeviceList, Owned, done, made},
};
