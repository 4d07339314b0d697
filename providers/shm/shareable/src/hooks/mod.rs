//! Intercepting the system calls by which the C library changes mappings.
//!
//! A userfaultfd reports an unmapping after the fact, when a peer may already have written to what
//! replaced it, and sandboxes refuse it. Nor can it make `mremap` or `madvise` treat shared pages as the
//! private ones that the program takes them for. So each of these functions is made to jump here just
//! before it enters the kernel. That also catches the library's calls to itself, as from `free`.
//!
//! UCX, Open MPI and libfabric overwrite the same functions' entries, and then make the calls through
//! `syscall`. That has a hook too, so theirs and ours work together in either order.

#![allow(unsafe_code)]

mod calls;
mod madvise;
mod mlockall;
mod mremap;
mod patch;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod processor;

use std::sync::OnceLock;

static INSTALLED: OnceLock<bool> = OnceLock::new();

/// Says whether the hooks are in place. They stay for the life of the process, and of its forks.
pub fn install() -> bool {
    *INSTALLED.get_or_init(patch::install)
}

pub fn are_installed() -> bool {
    INSTALLED.get() == Some(&true)
}

pub fn is_under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: usize = 0x1001;
    processor::ask_valgrind([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}
