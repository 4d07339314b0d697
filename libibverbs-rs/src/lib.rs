//! RDMA for Rust programs, with no `unsafe` to write and no C library to build or link against.
//!
//! ```
//! use libibverbs_rs::{Discovery, Rc, Request};
//!
//! // The first adapter or, on a machine without one, shm0.
//! let context = Discovery::new().shm(true).open()?;
//! let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
//!
//! // Two programs would exchange their endpoints, or connect with `cm-client`.
//! let (mut client, mut server) = (pd.create_qp::<Rc>(&cq)?, pd.create_qp::<Rc>(&cq)?);
//! client.connect(&server.endpoint())?;
//! server.connect(&client.endpoint())?;
//!
//! // The buffer moves into the queue, and comes back with the completion.
//! server.receive(0, pd.buffer(4096)?)?;
//! client.post(Request::send(b"hello").unsignalled())?;
//! assert_eq!(&cq.wait()?.into_buffer()?[..], b"hello");
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | find and open a device | [`Discovery`], [`Context`], [`Port`], [`Event`] |
//! | get memory | [`ProtectionDomain`], [`Buffer`], [`Pool`], [`Region`], [`SharedRegion`], [`DmaBufRegion`] |
//! | let a peer reach it | [`ExposedRegion`], [`Window`], [`Remote`] |
//! | make queues | [`QueuePair`], [`service`], [`SharedReceiveQueue`], [`XrcDomain`] |
//! | post buffers that the queue then owns | [`QueuePair::post`], [`Request`], [`data`] |
//! | post borrowed memory | [`CompletionQueue::scope`] |
//! | manage lifetimes yourself, or lend an object to C | [`raw`] |
//! | connect with a manager of your own | [`QpControl`], [`ProtectionDomain::create_destination`] |
//! | wait | [`CompletionQueue`], [`CompletionChannel`] |
//! | test on any machine, in parallel, with faults | [`shm::Fabric`] |
//!
//! Soft-RoCE, Soft-iWARP and `shm0` are driven in Rust. For any other device, the machine's
//! `libibverbs.so.1` is [loaded](Discovery::library) to reach its vendor's provider.
//!
//! Each object keeps those that it was made from alive, so they can be dropped in any order. No drop
//! panics, or waits for the application.
//!
//! | feature | adds |
//! |---|---|
//! | `tokio` | `Dispatcher` and `AsyncQueuePair`, with a future for each request; `AsyncCompletions` and `AsyncEvents` |
//! | `serde` | `Serialize` and `Deserialize` for [`Endpoint`] and [`Remote`] |

#![warn(missing_debug_implementations)]

#[cfg(feature = "tokio")]
mod asynchronous;
#[allow(unsafe_code)]
mod backend;
mod binding;
mod context;
mod cq;
pub mod data;
mod device;
mod discovery;
mod domain;
mod error;
mod event;
mod gid;
mod handles;
#[allow(unsafe_code)]
mod in_flight;
mod limits;
mod memory;
mod port;
mod qp;
#[allow(unsafe_code)]
pub mod raw;
mod request;
pub mod service;
pub mod shm;

/// The structs and constants of `verbs.h`, under their C names, for [`QpControl::modify`] and
/// [`ProtectionDomain::create_destination`].
pub mod sys {
    #[doc(no_inline)]
    pub use ibvrs_abi::verbs::*;
}

#[doc(inline)]
pub use ibvrs_devices::{PKey, Unusable};

#[cfg(feature = "tokio")]
pub use self::asynchronous::{AsyncCompletions, AsyncEvents, AsyncQueuePair, Dispatcher};
#[doc(no_inline)]
pub use self::service::{Rc, Srd, Uc, Ud, Xrc};
pub use self::{
    context::Context,
    cq::{Completion, CompletionChannel, CompletionQueue, CqOptions, Failure, Operation, Scope},
    device::{Device, Guid, Transport},
    discovery::{Discovery, Scan},
    domain::ProtectionDomain,
    error::{Error, Refused, Result},
    event::{Event, QueueId},
    gid::{Gid, GidEntry, GidFilter, GidKind},
    limits::Limits,
    memory::{
        Access, Buffer, DmaBufRegion, ExposedRegion, Pool, Region, Remote, SharedRegion, Slice,
        SliceMut,
    },
    port::{LinkLayer, Port, PortState},
    qp::{
        Destination, Endpoint, PathOptions, QpBuilder, QpControl, QpState, QueuePair, ReceiveQueue,
        SharedReceiveQueue, WeakQpControl, Window, XrcDomain, XrcTarget,
    },
    request::Request,
};
