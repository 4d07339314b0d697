//! Keeping the program's threads off some pages while they are copied.

use std::ops::Range;

use ibvrs_core::Errno;

use super::{Refusal, Result};
use crate::os::{self, Mapping, userfault::Freezer};

/// Until this is dropped, a thread that writes to the pages sleeps.
pub struct Frozen<'a> {
    freezer: &'a Freezer,
    pages: Range<usize>,
    /// Where the pages have been taken, and how many bytes of them.
    taken: Option<(Mapping, usize)>,
}

impl<'a> Frozen<'a> {
    /// Write-protects the pages.
    pub fn in_place(freezer: &'a Freezer, pages: &Range<usize>) -> Result<Self> {
        freezer.register(pages, false)?;
        let frozen = Self { freezer, pages: pages.clone(), taken: None };
        // Only a page that is present can be protected.
        os::fault_in(pages, false)?;
        freezer.protect(pages)?;
        Ok(frozen)
    }

    /// Takes anonymous pages away, so that readers sleep too. That fails if a device has any of them.
    pub fn aside(freezer: &'a Freezer, pages: &Range<usize>) -> Result<Self> {
        let aside = Mapping::anonymous(pages.len())?;
        // Under `mlockall` it starts out full and locked, and the kernel moves pages only into an empty
        // mapping of their own kind.
        // SAFETY: the mapping is ours.
        unsafe {
            let (start, length) = (aside.range().start, pages.len());
            os::syscall(libc::SYS_munlock, [start, length])?;
            os::syscall(libc::SYS_madvise, [start, length, libc::MADV_DONTNEED as usize])?;
        }
        freezer.register(aside.range(), false)?;
        freezer.register(pages, true)?;
        // SAFETY: dropping gives them back, unless they have been replaced.
        let length = unsafe { freezer.take(pages, aside.range().start) };
        let frozen = Self { freezer, pages: pages.clone(), taken: Some((aside, length)) };
        if length == pages.len() { Ok(frozen) } else { Err(Refusal::Pinned) }
    }

    /// Where the contents can be read.
    pub fn contents(&self) -> usize {
        self.taken.as_ref().map_or(self.pages.start, |(aside, _)| aside.range().start)
    }

    /// Runs `replace`, unless a system call that no hook saw has changed the mapping.
    pub fn replace(mut self, replace: impl FnOnce() -> os::Result<()>) -> Result<()> {
        self.freezer.protect(&self.pages).map_err(|_| Errno::EAGAIN)?;
        replace()?;
        if let Some((_, length)) = &mut self.taken {
            *length = 0;
        }
        Ok(())
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if let Some((aside, length)) = &self.taken {
            let start = aside.range().start;
            // SAFETY: they came from there.
            unsafe { self.freezer.give_back(&(start..start + length), self.pages.start) };
        }
        self.freezer.release(&self.pages);
    }
}
