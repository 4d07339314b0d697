//! RDMA devices for Rust programs, with no C library to build or link against.
//!
//! [`Discovery`] finds the devices, a [`Device`] opens to a [`Context`], and that gives each
//! [`Port`] with its GID and P_Key tables, and the device's [`Event`]s.
//!
//! Soft-RoCE, Soft-iWARP and `shm0` are driven in Rust. For any other device, the machine's
//! `libibverbs.so.1` is [loaded](Discovery::library) to reach its vendor's provider.
//!
//! ```
//! use libibverbs_rs::{Discovery, GidFilter};
//!
//! // shm0 needs no adapter, so this finds a device on any machine.
//! for device in Discovery::new().shm(true).scan()?.devices() {
//!     let port = device.open()?.port(1)?;
//!     let gid = port.find_gid(&GidFilter::new()).map(|entry| entry.gid());
//!     println!("{} is {}, with GID {gid:?}", device.name(), port.state());
//! }
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```

#![forbid(unsafe_code)]

mod context;
mod device;
mod discovery;
mod driver;
mod error;
mod event;
mod gid;
mod native;
mod netlink;
mod pkey;
mod port;
mod route;
pub mod shm;

pub use self::{
    context::Context,
    device::{Device, Guid, Transport},
    discovery::{Discovery, Scan, Unusable},
    error::{Error, Result},
    event::Event,
    gid::{Gid, GidEntry, GidFilter, GidKind},
    pkey::PKey,
    port::{LinkLayer, Port, PortState},
};

/// What the shared objects need beyond the public API. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        discovery::{Choice, Found, copies_on_fork, search, sysfs_root},
        native::{Native, Opener},
        route::{reply_address, resolve_ethernet},
    };
}
