//! A peer's side of an owner's file.

#![allow(unsafe_code)]

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{AcqRel, Acquire},
        },
    },
};

use ibvrs_core::{Doing, Keeper, Result};

use crate::{
    file::{CAPACITY, Locator},
    notices::{Notices, NoticesPage},
    os::{self, Mapping},
    process::Process,
};

/// The file is mapped in aligned parts of this size.
const WINDOW: usize = 64 << 20;
const SLOTS: usize = 1024;
/// A slot holds a window's index above the number of the 4 KiB page at which it is mapped.
const PAGE_BITS: u32 = 40;

/// This process's mapping of some owner's file, which may be its own. It holds no descriptor.
pub struct View {
    locator: Locator,
    notices: Arc<NoticesPage>,
    holds_pages: bool,
    /// A hash table with linear probing, to which entries are only added.
    windows: Box<[AtomicU64; SLOTS]>,
    process: &'static Process,
}

impl View {
    /// Opens the file with no help from its owner, which may be stopped. It fails if the host keeps
    /// the two processes apart, or the owner has gone.
    pub fn open(locator: Locator) -> Result<Self> {
        let process = Process::get()?;
        let (notices, holds_pages) = match process.session().filter(|it| it.locator == locator) {
            Some(own) => (own.notices.clone(), own.holds_pages),
            // The program may have used up its own descriptors.
            None => (Keeper::get()?.run(|| {
                let file = locator.open()?;
                Ok((Arc::new(NoticesPage::map(&file)?), file.seek(0, libc::SEEK_END)? == CAPACITY))
            }) as os::Result<_>)
                .doing("open another process's shared pages")?,
        };
        let windows = Box::new([const { AtomicU64::new(0) }; SLOTS]);
        Ok(Self { locator, notices, holds_pages, windows, process })
    }

    /// What the owner has to say to a cold accessor.
    #[inline]
    pub fn notices(&self) -> &Notices {
        &self.notices
    }

    /// A range of the owner's addresses around `address`, and where its start is mapped here for as
    /// long as the view lasts. No access within it raises a signal.
    ///
    /// The first use of a range maps it, which needs two free descriptors for a moment, but neither
    /// allocates nor takes a lock. If that fails, the owner's address is no substitute: the program may
    /// have mapped something else there.
    #[inline]
    pub fn window(&self, address: usize) -> Option<(Range<usize>, *mut u8)> {
        let index = address / WINDOW;
        let slot = self.windows[index % SLOTS].load(Acquire);
        let start = mapped_at(slot, index).or_else(|| self.find_or_map(index))?;
        Some((index * WINDOW..(index + 1) * WINDOW, os::pointer(start)))
    }

    #[cold]
    fn find_or_map(&self, index: usize) -> Option<usize> {
        if !self.holds_pages || index >= CAPACITY / WINDOW {
            return None;
        }
        for slot in (0..SLOTS).map(|step| &self.windows[(index + step) % SLOTS]) {
            if slot.load(Acquire) == 0 {
                let offsets = index * WINDOW..(index + 1) * WINDOW;
                let mapping = Mapping::sparse(&self.locator.open().ok()?, &offsets).ok()?;
                let entry = (index as u64 + 1) << PAGE_BITS | mapping.range().start as u64 >> 12;
                if slot.compare_exchange(0, entry, AcqRel, Acquire).is_ok() {
                    mapping.leak();
                }
            }
            if let Some(start) = mapped_at(slot.load(Acquire), index) {
                return Some(start);
            }
        }
        None
    }
}

#[inline]
fn mapped_at(slot: u64, index: usize) -> Option<usize> {
    (slot >> PAGE_BITS == index as u64 + 1).then(|| start_of(slot))
}

#[inline]
fn start_of(slot: u64) -> usize {
    ((slot & ((1 << PAGE_BITS) - 1)) << 12) as usize
}

impl Drop for View {
    fn drop(&mut self) {
        // A forked child inherits none of the mappings, and may have others at their addresses.
        if !self.process.is_current() {
            return std::mem::forget(self.notices.clone());
        }
        for slot in self.windows.iter_mut().map(|slot| *slot.get_mut()).filter(|&slot| slot != 0) {
            // SAFETY: the view made it, and its pointers are valid no longer than the view.
            drop(unsafe { Mapping::adopt(start_of(slot)..start_of(slot) + WINDOW) });
        }
    }
}
