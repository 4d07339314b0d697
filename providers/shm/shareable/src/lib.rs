//! What makes a registration on shm0 mean pages, as on an adapter, and not addresses.
//!
//! A peer reaches a [`Pin`]'s pages in one of two ways. *Cold* pages are where the program put them,
//! and are reached at the owner's address, so the pin must learn when the program gives them up.
//! *Shared* pages have been moved into a file, which the peer maps through a [`View`]. A [`Buffer`] is
//! in the file from birth. `docs/direct-internals.md` describes the whole.
//!
//! The program's changes to its address space are learnt from the C library's system calls (`hooks`),
//! and from a userfaultfd for those that bypass it (`monitor`). Hooks run inside `malloc` and `free`,
//! and take the lock of the `table`. **So nothing that holds that lock may allocate or free.**
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

mod advice;
mod buffer;
mod code;
mod file;
mod fork;
mod hooks;
mod intervals;
mod kernel;
mod monitor;
mod moving;
mod notices;
mod os;
mod pin;
mod process;
mod ranges;
mod session;
mod table;
mod view;
mod watch;

pub use self::{
    buffer::Buffer,
    file::Locator,
    notices::{Notice, Notices},
    os::{page_size, read_memory, with_spare_descriptor},
    pin::{Extent, Observer, Pin, Sharing, can_share_in_background, catch_up, populate},
    session::{Accessors, Membership, join},
    view::View,
    watch::{Watch, Watcher},
};
