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

static INSTALLED: OnceLock<Option<patch::Patches>> = OnceLock::new();

/// Says whether the hooks are in place. They stay for the life of the process, and of its forks.
pub fn install() -> bool {
    INSTALLED.get_or_init(patch::install).is_some()
}

pub fn are_installed() -> bool {
    INSTALLED.get().is_some_and(Option::is_some)
}

/// An address in each piece of code whose system calls are hooked or harmless: the C library, our stubs,
/// the dynamic loader and the vDSO.
pub fn addresses_of_the_system() -> [usize; 4] {
    let patches = INSTALLED.get().copied().flatten().unwrap_or_default();
    // SAFETY: it only reads constants of the process.
    let [loader, vdso] =
        [libc::AT_BASE, libc::AT_SYSINFO_EHDR].map(|it| unsafe { libc::getauxval(it) } as usize);
    [patches.first_site, patches.stubs, loader, vdso]
}

pub fn is_under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: usize = 0x1001;
    processor::ask_valgrind([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}
