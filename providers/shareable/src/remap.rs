//! Moving the program's pages into the file and out again, under its feet.

use std::{io, ops::Range};

use ibvrs_core::log;
use rustix::mm::{self, Advice, MprotectFlags, MsyncFlags};

use crate::{
    freeze::Frozen,
    memfd::{self, Memfd},
    pages::{Pages, pointer},
    process::{self, Backing, Mapping, Maps},
    table::Table,
};

/// Each separate range costs two mappings, and makes every later reading of the maps slower.
const MAX_RANGES: usize = 1024;
/// Half of the kernel's default limit. The rest is left to the program.
const MAX_MAPPINGS: usize = 32_768;

const PINNED: &str = "a device has pinned some of this process's memory";

/// Why pages stay where they are, to follow "because".
type Refusal = &'static str;

impl Table {
    /// Sees to it that all of `pages` are in the file. The caller is not yet among their users.
    ///
    /// # Safety
    ///
    /// Nothing unmaps them or changes their protection during the call.
    pub unsafe fn remap(&mut self, pages: &Range<usize>, writable: bool) -> Result<(), Refusal> {
        if pages.end > memfd::LENGTH {
            return Err("their addresses are too high");
        }
        if self.remapped.len() >= MAX_RANGES && !self.remapped.overlaps(pages) {
            return Err("too many ranges are shared already");
        }
        let memfd = self.memfd().map_err(|_| "the file for them cannot be made")?;
        let maps = Maps::read(&memfd).map_err(|_| "/proc/self/maps cannot be read")?;
        let (shared, private): (Vec<_>, Vec<_>) =
            maps.within(pages).partition(|(_, mapping)| mapping.backing == Backing::Shared);
        if shared.iter().chain(&private).map(|(part, _)| part.len()).sum::<usize>() < pages.len() {
            return Err("some are not mapped");
        }
        let needed = if writable { MprotectFlags::WRITE } else { MprotectFlags::READ };
        if !shared.iter().all(|(_, mapping)| mapping.protection.contains(needed)) {
            return Err("their protection forbids the access");
        }
        if !private.is_empty() && maps.count > MAX_MAPPINGS {
            return Err("the process has too many mappings");
        }
        private.iter().try_for_each(|(part, mapping)| self.check_movable(part, *mapping))?;
        for (part, mapping) in private {
            // SAFETY: the caller's promise, and the check.
            unsafe { move_in(&memfd, &part, mapping) }?;
            self.remapped.insert(part);
        }
        Ok(())
    }

    fn check_movable(&self, pages: &Range<usize>, mapping: Mapping) -> Result<(), Refusal> {
        if mapping.backing == Backing::Other
            || mapping.is_our_stack
            || mapping.protection != MprotectFlags::READ | MprotectFlags::WRITE
        {
            return Err("they are a stack, or not private, writable and anonymous");
        }
        if self.users.touches(pages) || self.remapped.overlaps(pages) {
            return Err("another region has them");
        }
        // SAFETY: on private memory it does nothing, except fail if that is locked.
        unsafe { mm::msync(pointer(pages.start), pages.len(), MsyncFlags::INVALIDATE) }
            .map_err(|_| "they are locked")
    }

    /// Makes the pages that have no user private again. Any that cannot be wait for the next call.
    pub fn restore_unused(&mut self) {
        let unused: Vec<_> =
            self.remapped.iter().flat_map(|range| self.users.unused(range)).collect();
        if unused.is_empty() || process::may_have_pins() {
            return;
        }
        let Some(memfd) = self.existing_memfd() else { return };
        let Ok(maps) = Maps::read(&memfd) else { return };
        for pages in unused {
            match self.restore(&memfd, &maps, &pages).and_then(|()| memfd.punch(&pages)) {
                Ok(()) => self.remapped.remove(pages),
                Err(error) => log::warn(format_args!("the pages {pages:x?} stay shared: {error}")),
            }
        }
    }

    /// Replaces every mapping through which the program sees these offsets.
    fn restore(&mut self, memfd: &Memfd, maps: &Maps, offsets: &Range<usize>) -> io::Result<()> {
        let mut found = Vec::new();
        for (part, mapping) in maps.within(offsets) {
            match mapping.backing {
                Backing::Shared => found.push((part.clone(), part.start, mapping)),
                // An earlier call may have got this far and no further.
                Backing::Leftover => detach(&part)?,
                Backing::Anonymous | Backing::Other => {}
            }
        }
        if found.iter().map(|(part, ..)| part.len()).sum::<usize>() < offsets.len() {
            found.extend(process::strays(memfd)?.into_iter().filter(|(part, offset, _)| {
                *offset < offsets.end && offsets.start < offset + part.len()
            }));
        }
        for (part, offset, mapping) in found {
            if self.users.touches(&part) {
                return Err(io::Error::other("they were moved, and registered again"));
            }
            // SAFETY: the maps have just shown these pages of the file there.
            if unsafe { move_out(memfd, &part, offset, mapping) }? == Backing::Leftover {
                self.has_leftovers = true;
                detach(&part)?;
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `mapping` describes `pages`, which are readable and private.
unsafe fn move_in(memfd: &Memfd, pages: &Range<usize>, mapping: Mapping) -> Result<(), Refusal> {
    const REFUSED: &str = "the kernel refused to map them";

    let frozen = Frozen::new(pages, mapping)
        .map_err(|_| "other threads may be writing, and userfaultfd cannot stop them")?;
    // Only now, since until the freeze another thread could pin them.
    if process::may_have_pins() {
        return Err(PINNED);
    }
    let shared = Pages::shared(memfd, pages).map_err(|_| REFUSED)?;
    shared.mark().map_err(|_| REFUSED)?;
    // SAFETY: the copy is exact, since nothing writes until it is in place.
    let placed = unsafe {
        shared.fill_from(pages.start);
        shared.place(pages.start, mapping.protection)
    };
    drop(frozen);
    placed.map_err(|_| {
        let _ = memfd.punch(pages);
        REFUSED
    })
}

/// Returns what is behind the pages now.
///
/// # Safety
///
/// `mapping` describes `pages`, which show the file from `offset` on.
unsafe fn move_out(
    memfd: &Memfd,
    pages: &Range<usize>,
    offset: usize,
    mapping: Mapping,
) -> io::Result<Backing> {
    let offsets = offset..offset + pages.len();
    let Ok(frozen) = Frozen::new(pages, mapping) else {
        // SAFETY: both mappings show the same pages, so no write falls between them.
        unsafe { Pages::copy_on_write(memfd, &offsets)?.place(pages.start, mapping.protection) }?;
        return Ok(Backing::Leftover);
    };
    if process::may_have_pins() {
        drop(frozen);
        return Err(io::Error::other(PINNED));
    }
    // SAFETY: the copy is exact, since nothing writes until it is in place.
    unsafe { Pages::copy_of(memfd, &offsets)?.place(pages.start, mapping.protection) }?;
    Ok(Backing::Anonymous)
}

/// Makes a leftover copy each of its pages, so that the file's can go.
fn detach(pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: it faults the pages in as a write would, and changes no byte.
    Ok(unsafe { mm::madvise(pointer(pages.start), pages.len(), Advice::LinuxPopulateWrite) }?)
}
