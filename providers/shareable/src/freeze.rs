//! Keeping every writer off some pages while they are copied.

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
};

use linux_raw_sys::{
    general::{uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect},
    ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE},
};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::mm::{self, Advice, MprotectFlags, UserfaultfdFlags};

use crate::{
    pages::pointer,
    process::{self, Mapping},
};

const UFFDIO_WRITEPROTECT: u32 = libc::_IOWR::<uffdio_writeprotect>(0xaa, 6) as u32;
const API: u64 = 0xaa;
const REGISTER_MODE_WP: u64 = 1 << 1;
const WRITEPROTECT_MODE_WP: u64 = 1 << 0;

/// Until this is dropped, nothing writes to the pages. Nor may its holder, which must therefore
/// not allocate: the pages may have been freed, and be the allocator's again.
pub struct Frozen {
    // Dropped first, or a signal's handler could wait for its own thread.
    _others: Option<WriteProtection>,
    _handlers: BlockedSignals,
}

impl Frozen {
    pub fn new(pages: &Range<usize>, mapping: Mapping) -> io::Result<Self> {
        if mapping.is_our_stack {
            return Err(io::ErrorKind::Deadlock.into());
        }
        let handlers = BlockedSignals::new()?;
        let contended = mapping.protection.contains(MprotectFlags::WRITE) && !process::is_alone();
        let others = contended.then(|| WriteProtection::new(pages)).transpose()?;
        Ok(Self { _others: others, _handlers: handlers })
    }
}

/// Holds the mask to go back to.
pub struct BlockedSignals(SigSet);

impl BlockedSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self(SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // Setting a mask that was once read cannot fail.
        let _ = self.0.thread_set_mask();
    }
}

/// A userfaultfd that nobody reads: a writer sleeps until this is dropped, and then tries again.
struct WriteProtection {
    fd: OwnedFd,
    range: uffdio_range,
}

impl WriteProtection {
    fn new(pages: &Range<usize>) -> io::Result<Self> {
        // `UFFD_USER_MODE_ONLY` needs no privilege, but with it another thread's `recv` into these
        // pages would fail with `EFAULT` instead of waiting.
        // SAFETY: the descriptor is used only to delay writes.
        let fd = unsafe { mm::userfaultfd(UserfaultfdFlags::CLOEXEC) }?;
        let range = uffdio_range { start: pages.start as u64, len: pages.len() as u64 };
        let this = Self { fd, range };
        // SAFETY: each request has its own struct, and reading pages in changes none of them.
        unsafe {
            this.ask(UFFDIO_API, uffdio_api { api: API, features: 0, ioctls: 0 })?;
            let mode = REGISTER_MODE_WP;
            this.ask(UFFDIO_REGISTER, uffdio_register { range, mode, ioctls: 0 })?;
            // Only a page that is present can be protected.
            mm::madvise(pointer(pages.start), pages.len(), Advice::LinuxPopulateRead)?;
            let mode = WRITEPROTECT_MODE_WP;
            this.ask(UFFDIO_WRITEPROTECT, uffdio_writeprotect { range, mode })?;
        }
        Ok(this)
    }

    /// # Safety
    ///
    /// `T` is the struct that `request` takes.
    unsafe fn ask<T>(&self, request: u32, mut argument: T) -> nix::Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), request as _, &raw mut argument) };
        nix::Error::result(status).map(drop)
    }
}

impl Drop for WriteProtection {
    fn drop(&mut self) {
        // Closing does both, unless a child that was spawned meanwhile has the descriptor too.
        for request in [UFFDIO_UNREGISTER, UFFDIO_WAKE] {
            // SAFETY: both take a range.
            let _ = unsafe { self.ask(request, self.range) };
        }
    }
}
