//! The RDMA connection manager, over the kernel's `rdma_cm` device and over shm0.
//!
//! This is the core of `librdmacm.so.1` and of the crate `cm-client`. It is no stable interface.
//!
//! An [`Id`] is to RDMA what a socket is to TCP. Its calls start something, and an [`Event`] on its
//! [`Channel`] says how that ended. The crate calls no verb itself: whoever uses it implements the
//! traits of [`verbs`], so it runs on any libibverbs.
//!
//! - `id`: the state machine, which moves the id's QP as the connection proceeds.
//! - `transport`: what carries a connection's messages. That is the kernel, or shm0's FIFOs.
//! - [`syscall`]: the system calls that must bypass the C library.
//!
//! A call that waits is `async` only so that C can cancel it: run it with `ibvrs_core::block_on`.
//!
//! An id's lock is taken before its transport's, and is never held while waiting for an event.

mod acks;
mod address;
pub mod addrinfo;
mod channel;
mod event;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod id;
mod params;
mod route;
pub mod syscall;
mod transport;
pub mod verbs;

pub use ibvrs_core::PerProcess;
pub use ibvrs_shm::{Host, first_sibling};

pub use self::{
    acks::Outstanding,
    address::Address,
    channel::Channel,
    event::{Detail, Event},
    id::{Id, PublicId},
    params::{Ece, Params, PrivateData, Reject},
    route::{Route, parse_paths},
    transport::{Setting, TransportKind},
};
