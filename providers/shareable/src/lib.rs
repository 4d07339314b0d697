//! Memory that shm0's peers can map: the owner's side of direct mode.
//!
//! It all lives in one sparse [`file()`] per process, in which a page's offset equals its address.
//! A [`Buffer`] is there from birth. With `IBVRS_SHM_DIRECT=1`, a [`Share`] moves the program's own
//! pages there for as long as they are registered, if nothing can be lost on the way.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

mod buffer;
#[allow(unsafe_code)]
mod fork;
#[allow(unsafe_code)]
mod freeze;
mod memfd;
#[allow(unsafe_code)]
mod pages;
mod process;
#[allow(unsafe_code)]
mod remap;
mod share;
mod table;

use std::{fs::File, sync::Arc};

use ibvrs_core::Result;

pub use self::{
    buffer::Buffer,
    share::{Extent, Share, hold},
};

/// This process's file, which is made on first use. A forked child gets its own.
///
/// It is 2<sup>47</sup> bytes long, and sealed at that length.
pub fn file() -> Result<Arc<File>> {
    Ok(table::with(table::Table::memfd)?.file)
}
