//! Out of the file.

use std::{cell::OnceCell, ops::Range};

use ibvrs_core::Errno;

use super::{Mover, Refusal, Result, STEP, freeze::Frozen};
use crate::{
    advice::Placement,
    file,
    os::{self, Mapping, Maps, READ_WRITE, Vma, threads::Threads},
    ranges::{EVERYTHING, shifted},
    table::Piece,
};

/// How many mappings may be looked at for each range that is restored, counting at least eight.
const MAPPINGS_FOR_EACH: usize = 32;

impl Mover<'_, '_> {
    /// Makes the pages that no pin needs private again, and frees their offsets: those among `offsets`,
    /// and any that earlier calls had to leave. Says whether none is left.
    pub fn free_unused(&mut self, offsets: &Range<usize>) -> bool {
        self.kernel.free_orphans(self.table);
        // Finding out takes a look at each shared mapping. If those are many, pages wait for company.
        let cost = self.maps().map_or(0, Maps::cost_of_search);
        let is_dear =
            *offsets != EVERYTHING && cost > MAPPINGS_FOR_EACH * self.table.unused.len().max(8);
        let may_have_pins = if is_dear { OnceCell::from(true) } else { OnceCell::new() };
        for mut rest in [offsets.clone(), EVERYTHING] {
            while let Some((offsets, ())) = self.table.unused.step(&mut rest) {
                let is_vacant = self.vacate(&offsets, &may_have_pins).is_ok();
                if is_vacant && self.kernel.file.punch(&offsets).is_ok() {
                    self.table.unused.clear(&offsets);
                }
            }
            if may_have_pins.get() == Some(&true) {
                break;
            }
        }
        self.table.unused.len() == 0
    }

    /// Replaces every mapping through which the program sees these offsets.
    fn vacate(&mut self, offsets: &Range<usize>, may_have_pins: &OnceCell<bool>) -> Result<()> {
        let is_shared = |it: &(_, Piece)| !matches!(it.1, Piece::CopyOnWrite { .. });
        while let Some((pages, piece)) = { self.table.pieces_showing(offsets).find(is_shared) } {
            self.table.pieces.reserve()?;
            let Piece::Shared { distance } = piece else {
                self.kernel.suspend(self.table, &pages);
                self.table.unmapped(&pages);
                self.table.advice.unmapped(&pages);
                // SAFETY: it is a buffer that has been freed, and that no pin has.
                drop(unsafe { Mapping::adopt(pages) });
                continue;
            };
            // Only the kernel knows for certain that it is still our mapping.
            let is_ours = |vma: &Vma| vma.identity == self.kernel.file.locator.identity();
            let found = self.maps()?.within(&pages).find(|(_, vma)| is_ours(vma));
            let Some((part, vma)) = found else {
                self.table.unmapped(&pages);
                continue;
            };
            // A device that pinned them while they were shared would go on using the file's.
            if *may_have_pins.get_or_init(|| self.may_have_pins()) {
                return Err(Refusal::Pinned);
            }
            match self.move_out(&(part.start..part.end.min(part.start + STEP)), distance, &vma) {
                Ok(()) | Err(Refusal::Kernel(Errno::EAGAIN)) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        // Once a private mapping has copied each of its pages, the file's can go. One that has since
        // lost the right to write had done so already.
        for (pages, _) in self.table.pieces_showing(offsets) {
            let writable =
                self.maps()?.within(&pages).filter(|it| it.1.protection & libc::PROT_WRITE != 0);
            for (part, _) in writable {
                os::advise(&part, libc::MADV_POPULATE_WRITE)?;
            }
        }
        Ok(())
    }

    fn move_out(&mut self, pages: &Range<usize>, distance: usize, vma: &Vma) -> Result<()> {
        let threads = Threads::open()?;
        let is_alone = self.is_alone(&threads).is_ok();
        let (kernel, protection) = (self.kernel, vma.protection);
        let is_writable = protection & libc::PROT_WRITE != 0;
        // No thread can copy its own stack, or wait for a freeze of it to end.
        let is_in_use = vma.range.contains(&self.caller.stack);
        let freezer = kernel
            .freezer
            .as_ref()
            .filter(|it| is_writable && !is_in_use && (is_alone || it.holds_system_calls));
        let (offsets, placement) = (shifted(pages, distance.wrapping_neg()), Placement::of(pages));
        let check_sleepers = || match !is_alone && threads.any_holds(pages) {
            true => Err(Refusal::Pinned),
            false => Ok(()),
        };
        check_sleepers()?;
        self.exchange(pages, self.has_accessors(pages), |table| {
            let frozen = freezer.and_then(|freezer| Frozen::in_place(freezer, pages).ok());
            let (new, piece) = if frozen.is_some() || !is_writable || is_alone && !is_in_use {
                (file::copy(&kernel.file.descriptor, &offsets)?, Piece::Restored)
            } else {
                let new = Mapping::copy_on_write(
                    &kernel.file.descriptor,
                    &kernel.file.span.positions(&offsets),
                )?;
                (new, Piece::CopyOnWrite { distance })
            };
            // SAFETY: either nothing writes until the copy is in place, or both mappings show the same
            // pages, so that no write falls between them.
            let place = || unsafe { new.place(pages.start, protection) };
            match frozen {
                Some(frozen) => {
                    // Only now is it certain that no thread is about to begin such a call.
                    check_sleepers()?;
                    frozen.replace(place)?;
                }
                None => place()?,
            }
            table.pieces.set(pages, piece);
            table.advice.replay(pages, protection);
            placement.apply(pages);
            Ok(())
        })
    }

    /// Replaces a private mapping of the file, so that its offsets can be used again. The program's
    /// threads can be frozen, or none is running.
    pub(super) fn make_anonymous(&mut self, pages: &Range<usize>, threads: &Threads) -> Result<()> {
        if self.may_have_pins() {
            return Err(Refusal::Pinned);
        }
        let (freezer, is_alone) = (self.kernel.freezer.as_ref(), self.is_alone(threads).is_ok());
        self.exchange(pages, true, |table| {
            let mut copy = Mapping::anonymous(pages.len())?;
            let frozen = freezer.and_then(|freezer| Frozen::in_place(freezer, pages).ok());
            if frozen.is_none() && !is_alone {
                return Err(Refusal::Threads);
            }
            // SAFETY: the copy is exact, since nothing writes until it is in place.
            unsafe {
                copy.fill_from(pages.start);
                copy.place(pages.start, READ_WRITE)?;
            }
            table.pieces.set(pages, Piece::Restored);
            Ok(())
        })
    }

    fn has_accessors(&self, pages: &Range<usize>) -> bool {
        self.table.on_demand.overlaps(pages) || self.table.pins.overlaps(pages)
    }
}
