//! Into the file.

use std::ops::Range;

use ibvrs_core::lock;

use super::{Mover, Refusal, Result, STEP, freeze::Frozen};
use crate::{
    code,
    file::CAPACITY,
    intervals::Id,
    os::{self, READ_WRITE, Vma, threads::Threads},
    pin::Sharing,
    ranges::common,
    table::Piece,
};

/// Each piece costs up to two of the 65,530 mappings that a process may have by default.
const MAX_PIECES: usize = 4096;

/// Steps are aligned, so that none spans the point at which the file wraps.
fn step_around(address: usize) -> Range<usize> {
    let start = address - address % STEP;
    start..start + STEP
}

impl Mover<'_, '_> {
    /// Moves the next few of a pin's pages. `is_published` says whether peers may be using the pin.
    pub fn share(&mut self, id: Id, is_published: bool) -> Result<Sharing> {
        self.table.adopt(id);
        if self.table.pins[id].is_finished() {
            return Ok(Sharing::Finished);
        }
        if self.may_be_killed() || !self.is_forced() && self.may_bypass_hooks()? {
            return Err(Refusal::Program);
        }
        let (pages, vma) = self.next_pages(id)?;
        let threads = Threads::open()?;
        let is_alone = self.is_alone(&threads);
        if !self.session.can_freeze_threads {
            is_alone?;
        }
        if self.table.pieces.len() >= MAX_PIECES
            && !self.table.pieces.overlaps(&(pages.start.saturating_sub(1)..pages.end + 1))
        {
            return Err(Refusal::TooManyPieces);
        }
        if os::is_locked(&pages) || !self.is_forced() && !self.table.advice.is_plain(&pages) {
            return Err(Refusal::Settings);
        }
        if is_alone.is_err() && threads.any_waits_in(&pages) {
            return Err(Refusal::Futex);
        }
        if is_alone.is_err() && threads.any_lives_in(&os::pages_inside(&self.table.pins[id].bytes))
        {
            return Err(Refusal::Kind);
        }
        // An atomic through an on-demand region excludes only the requests of its own device.
        if self.table.on_demand.overlaps(&pages) && lock(&self.table.process.accessors).len() > 1 {
            return Err(Refusal::OnDemand);
        }
        if !vma.is_anonymous {
            return self.make_anonymous(&pages, &threads).map(|()| Sharing::Done);
        }
        self.kernel.reserve(self.table, &pages).map_err(|_| Refusal::NoRoom)?;
        let has_accessors = self.table.on_demand.overlaps(&pages)
            || self.table.pins.overlapping(&pages).any(|other| is_published || other != id);
        let outcome = self.move_in(&pages, has_accessors, is_alone.is_err().then_some(&threads));
        if outcome.is_err() {
            let _ = self.kernel.file.punch(&pages);
        }
        outcome.map(|()| Sharing::Done)
    }

    fn may_bypass_hooks(&mut self) -> Result<bool> {
        self.table.bypasses_hooks = self.table.bypasses_hooks
            || code::has_inline_calls(self.maps()?, &mut self.table.harmless_code)?;
        Ok(self.table.bypasses_hooks)
    }

    /// Pages of one mapping, next to those that the pin has in the file if it has any.
    fn next_pages(&self, id: Id) -> Result<(Range<usize>, Vma)> {
        let (maps, entry) = (self.maps()?, &self.table.pins[id]);
        let whole = common(&os::pages_inside(&entry.bytes), &(0..CAPACITY));
        let (whole, shared) = (whole.ok_or(Refusal::Kind)?, &entry.extent.shared);
        let is_movable = |(pages, vma): &(Range<usize>, Vma)| {
            let is_copy_on_write = |piece| matches!(piece, Piece::CopyOnWrite { .. });
            (vma.is_anonymous || self.table.pieces.all(pages, is_copy_on_write))
                && vma.protection == READ_WRITE
                && ![entry.stack, self.caller.stack].iter().any(|stack| vma.range.contains(stack))
        };
        let beside = |address: usize, reach: Range<usize>| {
            let vma = whole.contains(&address).then(|| maps.at(address))??;
            Some((common(&common(&reach, &whole)?, &vma.range)?, vma)).filter(is_movable)
        };
        let found = if shared.is_empty() {
            let first = maps.within(&whole).find(is_movable);
            first
                .map(|(pages, vma)| (pages.start..pages.end.min(step_around(pages.start).end), vma))
        } else {
            beside(shared.end, shared.end..step_around(shared.end).end).or_else(|| {
                beside(
                    shared.start.wrapping_sub(1),
                    step_around(shared.start.saturating_sub(1)).start..shared.start,
                )
            })
        };
        // A region over the whole heap has what a freeze itself reads.
        let own = os::pages_touching(os::address_of(self.kernel), size_of_val(self.kernel));
        found.filter(|(pages, _)| common(pages, &own).is_none()).ok_or(Refusal::Kind)
    }

    /// `running` has the program's threads, if any may be running.
    fn move_in(
        &mut self,
        pages: &Range<usize>,
        has_accessors: bool,
        running: Option<&Threads>,
    ) -> Result<()> {
        let freezer = self.kernel.freezer.as_ref();
        if !freezer.is_some_and(|freezer| freezer.can_take) && self.may_have_pins() {
            return Err(Refusal::Pinned);
        }
        // All that can be done beforehand is, so that the freeze lasts no longer than the copy. The
        // kernel takes only pages that are present and that no child has too.
        os::fault_in(pages, true)?;
        let shared = self.kernel.file.map(pages)?;
        os::fault_in(shared.range(), true)?;
        let mut shared = Some(shared);
        self.exchange(pages, has_accessors, |table| {
            let frozen = match freezer {
                Some(freezer) if freezer.can_take => Some(Frozen::aside(freezer, pages)?),
                // Even with one thread, ours could be using freed memory that is still registered.
                Some(freezer) if running.is_none() => Frozen::in_place(freezer, pages).ok(),
                Some(freezer) => Some(Frozen::in_place(freezer, pages)?),
                None => None,
            };
            // Only now is it certain that no thread is about to begin a wait.
            if running.is_some_and(|threads| threads.any_waits_in(pages)) {
                return Err(Refusal::Futex);
            }
            let mut shared = shared.take().expect("an exchange is made once");
            // SAFETY: the copy is exact, since nothing writes until it is in place.
            unsafe {
                shared.fill_from(frozen.as_ref().map_or(pages.start, Frozen::contents));
                let place = || shared.place(pages.start, READ_WRITE);
                match frozen {
                    Some(frozen) => frozen.replace(place)?,
                    None => place()?,
                }
            }
            table.pieces.set(pages, Piece::Shared { distance: 0 });
            table.publish(pages);
            Ok(())
        })
    }
}
