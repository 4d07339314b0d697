//! A peer's side of an owner's file.

#![allow(unsafe_code)]

use std::{
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{AcqRel, Acquire},
        },
    },
};

use ibvrs_core::{Doing, Errno, Keeper, Result};

use crate::{
    file::{CAPACITY, Locator, Span, WINDOW},
    notices::{Notices, NoticesPage},
    os::{self, Descriptor, Mapping, threads},
    process::Process,
};

const SLOTS: usize = 1024;
/// A slot holds a window's index above the number of the 4 KiB page at which it is mapped.
const PAGE_BITS: u32 = 40;

/// This process's mapping of some owner's file, which may be its own. It holds no descriptor.
pub struct View {
    notices: Arc<NoticesPage>,
    windows: Arc<Windows>,
    process: &'static Process,
}

impl View {
    /// Opens the file with no help from its owner, which may be stopped. It fails if the host keeps
    /// the two processes apart, or the owner has gone.
    pub fn open(locator: Locator) -> Result<Self> {
        let process = Process::get()?;
        let open = || -> os::Result<_> {
            let file = locator.open()?;
            let span = Span::of(&file)?;
            Ok((Arc::new(NoticesPage::map(&file, span)?), Arc::new(Windows::new(locator, span))))
        };
        let (notices, windows) = match process.session().filter(|it| it.locator == locator) {
            Some(own) => (own.notices.clone(), own.windows.clone()),
            // The program may have used up its own descriptors.
            None => Keeper::get()?.run(open).doing("open another process's shared pages")?,
        };
        Ok(Self { notices, windows, process })
    }

    /// What the owner has to say to a cold accessor.
    #[inline]
    pub fn notices(&self) -> &Notices {
        &self.notices
    }

    /// A range of the owner's addresses around `address`, and where its start is mapped here for as
    /// long as the view lasts. No access within it raises a signal.
    ///
    /// The first use of a range maps it, which neither allocates nor takes a lock, but needs addresses
    /// and, for a moment, two descriptors. If that fails, the owner's address is no substitute: the
    /// program may have mapped something else there. An owner's view of its shared pages never fails.
    #[inline]
    pub fn window(&self, address: usize) -> Option<(Range<usize>, *mut u8)> {
        let index = address / WINDOW;
        let slot = self.windows.slots[index % SLOTS].load(Acquire);
        let start = mapped_at(slot, index).or_else(|| self.windows.find_or_map(index, None))?;
        Some((index * WINDOW..(index + 1) * WINDOW, os::pointer(start)))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // A forked child inherits none of the mappings, and may have others at their addresses.
        if !self.process.is_current() {
            mem::forget((self.notices.clone(), self.windows.clone()));
        }
    }
}

/// The parts of a file that are mapped here.
pub struct Windows {
    /// A hash table with linear probing, to which entries are only added.
    slots: Box<[AtomicU64]>,
    locator: Locator,
    span: Span,
}

impl Windows {
    pub fn new(locator: Locator, span: Span) -> Self {
        Self { slots: (0..SLOTS).map(|_| 0.into()).collect(), locator, span }
    }

    /// The owner does this before it shares pages, so that it can always serve a peer that cannot map them.
    pub fn cover(&self, offsets: &Range<usize>, file: &Descriptor) -> os::Result<()> {
        let mut indices = offsets.start / WINDOW..offsets.end.div_ceil(WINDOW);
        let is_covered = indices.len() <= SLOTS / 2
            && indices.all(|index| self.find_or_map(index, Some(file)).is_some());
        is_covered.then_some(()).ok_or(Errno::ENOMEM)
    }

    #[cold]
    fn find_or_map(&self, index: usize, file: Option<&Descriptor>) -> Option<usize> {
        if self.span.is_empty() || index >= CAPACITY / WINDOW {
            return None;
        }
        for slot in (0..SLOTS).map(|step| &self.slots[(index + step) % SLOTS]) {
            if slot.load(Acquire) == 0 {
                let mapping = self.map(index, file).ok()?;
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

    fn map(&self, index: usize, file: Option<&Descriptor>) -> os::Result<Mapping> {
        // The last quarter of a limit on addresses is left to the program, also while it forks and so
        // needs a copy of its own shared pages.
        if let Some(limit) = os::limit(libc::RLIMIT_AS as _) {
            let mapped = self.slots.iter().filter(|slot| slot.load(Acquire) != 0).count();
            let needed = WINDOW * if file.is_some() { mapped + 2 } else { 1 };
            if threads::status("VmSize:")
                .is_none_or(|kib| (kib * 1024 + needed) as u64 > limit / 4 * 3)
            {
                return Err(Errno::ENOMEM);
            }
        }
        let positions = self.span.positions(&(index * WINDOW..(index + 1) * WINDOW));
        match file {
            Some(file) => Mapping::sparse(file, &positions),
            None => Mapping::sparse(&self.locator.open()?, &positions),
        }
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

impl Drop for Windows {
    fn drop(&mut self) {
        for slot in self.slots.iter_mut().map(|slot| *slot.get_mut()).filter(|&slot| slot != 0) {
            // SAFETY: it was mapped here, and its pointers are valid no longer than the views.
            drop(unsafe { Mapping::adopt(start_of(slot)..start_of(slot) + WINDOW) });
        }
    }
}
