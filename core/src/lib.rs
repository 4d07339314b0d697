//! What a provider implements ([`Device`], [`Provider`] and [`Extended`]), and the [`rules`] that all share.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

mod cancel;
mod convert;
mod counts;
mod descriptor;
mod device;
mod domain;
mod error;
mod event;
mod event_fd;
mod event_queue;
mod extended;
mod glibc;
mod keeper;
pub mod log;
mod process;
mod provider;
pub mod readiness;
pub mod rules;
mod sanitizers;
mod spin_lock;
mod threads;
mod waiting;
mod work;

pub use nix::errno::Errno;
use nix::unistd::{getegid, geteuid, getgid, getuid};

pub use self::{
    cancel::*,
    convert::*,
    counts::Counts,
    descriptor::{PrivateFd, above_standard},
    device::*,
    domain::{Allocator, ParentDomain, ThreadDomain},
    error::*,
    event::*,
    event_fd::EventFd,
    event_queue::Events,
    extended::*,
    keeper::{Keeper, Kept},
    process::*,
    provider::*,
    sanitizers::declare_root,
    spin_lock::{QueueGuard, QueueLock, SpinGuard, SpinLock, queue_lock},
    threads::*,
    waiting::*,
    work::*,
};

/// Whether the environment variable `name` is set to anything but `0`, as rdma-core reads its own.
pub fn env_flag(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| value != "0")
}

/// An environment variable that names a path, which a set-user-ID program does not obey.
pub fn secure_env(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|_| getuid() == geteuid() && getgid() == getegid())
}
