//! The safe Rust API.
//!
//! Each test has a private shm fabric. Those outside a module named `shm` hold for any device, and
//! `lab` runs them on rxe too.

#[path = "../common/allocations.rs"]
#[allow(unsafe_code)]
mod allocations;
mod cluster;
mod datagrams;
mod endpoints;
mod errors;
mod events;
mod futures;
#[cfg(feature = "lab")]
mod lab;
mod lifetimes;
mod manner;
mod memory;
#[cfg(feature = "lab")]
mod outside;
mod owned;
mod pools;
mod random;
#[allow(unsafe_code)]
mod raw;
mod rig;
mod scopes;
mod shared_queues;
mod sharing;
mod waiting;
mod windows;
