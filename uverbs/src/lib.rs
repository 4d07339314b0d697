//! The kernel's uverbs commands, each encoded once.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! - [`netlink`] asks the kernel which character devices it has, and [`cdev`] opens them.
//! - `transport` carries a command: as a native ioctl method, through `INVOKE_WRITE`, or by
//!   `write()`, whichever the kernel has.
//! - `object` has a file for each kind of kernel object, whose commands are methods of [`Uverbs`].
//! - `inquiry` finds out why the kernel refused a command.
//! - [`Context`] is what a native provider holds: an open device, whose refusals come with their cause.
//! - [`mmio`], [`Channel`], [`Directory`], [`Slots`] and [`Domain`] are what the providers of adapters share.

pub mod cdev;
mod channel;
mod context;
mod directory;
mod domain;
mod inquiry;
mod mapping;
pub mod mmio;
pub mod netlink;
mod node;
mod object;
mod slots;
mod transport;

pub use self::{
    channel::{Channel, Sequence},
    context::{Amendments, Context, Queue},
    directory::Directory,
    domain::Domain,
    inquiry::Inquiry,
    mapping::{Mapping, page_size},
    node::{Node, read_attribute},
    object::*,
    slots::Slots,
    transport::{Encoding, Udata, Uverbs, Wire, refused},
};
