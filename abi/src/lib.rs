//! Layouts and constants, and nothing else: the public C structs as of rdma-core 65 ([`verbs`],
//! [`rdmacm`]), the kernel's uapi ([`kernel`]), and what rdma-core shares with its providers
//! ([`private`]).
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! Every item keeps its C name, so the C headers and manual pages are its documentation, and is
//! declared through one of the macros in `macros.rs`, so `tests/abi` checks it against them.

#![no_std]
#![allow(missing_docs, non_camel_case_types)]

#[macro_use]
mod macros;

pub mod efadv;
pub mod kernel;
pub mod padding;
pub mod private;
pub mod rdmacm;
pub mod verbs;
