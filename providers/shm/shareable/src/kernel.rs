//! The session's descriptors, and the calls that go with them.

use std::{mem, ops::Range, sync::Arc};

use ibvrs_core::{Doing, Errno, Result};

use crate::{
    file::{CAPACITY, File},
    hooks,
    monitor::Monitor,
    notices::NoticesPage,
    os::{self, Maps, threads, userfault::Freezer},
    process::{Locked, Process},
    ranges::shifted,
    table::Watched,
    view::Windows,
};

/// Only the worker's thread can use it.
pub struct Kernel {
    pub file: File,
    pub notices: Arc<NoticesPage>,
    pub windows: Arc<Windows>,
    pub maps: Option<Maps>,
    pub freezer: Option<Freezer>,
    monitor: Option<Monitor>,
}

impl Kernel {
    pub fn open(process: &'static Process) -> Result<Self> {
        let file = File::create().doing("create the file of shared pages")?;
        let notices = Arc::new(NoticesPage::map(&file.descriptor, file.span).doing("map memory")?);
        // Valgrind complains of a system call that it does not know.
        let (freezer, monitor) = match hooks::is_under_valgrind() {
            true => (None, None),
            false => (Freezer::open().ok(), Monitor::start(process, notices.clone())),
        };
        let windows = Arc::new(Windows::new(file.locator, file.span));
        Ok(Self { file, notices, windows, maps: Maps::open().ok(), freezer, monitor })
    }

    /// Takes these offsets for new pages, if they are contiguous in the file and nothing else has them.
    pub fn reserve(&self, table: &mut Locked<'_>, offsets: &Range<usize>) -> os::Result<()> {
        let (span, positions) = (self.file.span, self.file.span.positions(offsets));
        if offsets.end > CAPACITY || positions.len() < offsets.len() || !table.are_free(offsets) {
            return Err(Errno::EBUSY);
        }
        if span.wraps() {
            let lap = offsets.start - positions.start;
            let is_in_use = |(part, other): (Range<usize>, usize)| {
                let theirs = shifted(&part, other);
                other != lap && (!table.are_free(&theirs) || table.unused.overlaps(&theirs))
            };
            if table.laps.within(&positions).any(is_in_use) {
                return Err(Errno::EBUSY);
            }
            table.laps.reserve()?;
            table.laps.set(&positions, lap);
        }
        self.windows.cover(offsets, &self.file.descriptor)
    }

    /// Frees the pages that no pin needs, and that the program has unmapped before they were restored.
    pub fn free_orphans(&self, table: &mut Locked<'_>) {
        let mut rest = mem::take(&mut table.orphans);
        while let Some((offsets, ())) = table.unused.step(&mut rest) {
            let shown = table.pieces_showing(&offsets).filter_map(|(pages, piece)| {
                Some(shifted(&pages, piece.distance()?.wrapping_neg()))
            });
            let shown = shown.min_by_key(|shown| shown.start).unwrap_or(offsets.end..offsets.end);
            let free = offsets.start..shown.start;
            if !free.is_empty() && self.file.punch(&free).is_ok() {
                table.unused.clear(&free);
            }
            rest.start = shown.end;
        }
    }

    /// A thread that has bypassed the hooks may be waiting to report a change that others can see.
    pub fn catch_up(&self, table: &mut Locked<'_>) {
        while self.monitor.as_ref().is_some_and(|monitor| monitor.watcher.is_behind()) {
            table.apply_events();
            threads::give_way();
        }
        table.apply_events();
    }

    /// Sees to it that any change to these pages is noticed.
    ///
    /// Whole mappings are watched, because watching a part would split them. They stay watched, so that
    /// later pins in them need no system call.
    pub fn watch(&self, table: &mut Locked<'_>, pages: &Range<usize>) -> os::Result<()> {
        table.process.wait_for_unlocked_calls();
        let Some(maps) = &self.maps else {
            return if hooks::are_installed() { Ok(()) } else { Err(Errno::EOPNOTSUPP) };
        };
        for (_, vma) in maps.within(pages) {
            table.watched.reserve()?;
            let has_userfault =
                self.monitor.as_ref().is_some_and(|it| it.watcher.watch(&vma.range).is_ok());
            if !has_userfault && !hooks::are_installed() {
                return Err(Errno::EOPNOTSUPP);
            }
            let is_private = vma.is_private || vma.identity == self.file.locator.identity();
            table.watched.set(&vma.range, Watched { is_private, has_userfault });
        }
        Ok(())
    }

    /// Takes these pages from the userfaultfd until [`resume`](Self::resume), so that a change which the
    /// table learns of anyway raises no event.
    ///
    /// A thread that waits for the monitor cannot be stopped. If the monitor were stopped meanwhile, the
    /// process would never finish stopping, and a shell or a debugger would wait for ever.
    pub fn suspend(&self, table: &Locked<'_>, pages: &Range<usize>) {
        let Some(monitor) = &self.monitor else { return };
        table.armed(pages).for_each(|part| monitor.watcher.unwatch(&part));
    }

    /// Watches whatever of these pages the table still says is watched.
    pub fn resume(&self, table: &mut Locked<'_>, pages: &Range<usize>) {
        let (Some(monitor), mut rest) = (&self.monitor, pages.clone()) else { return };
        while let Some((part, watched)) = table.watched.step(&mut rest) {
            if watched.has_userfault && monitor.watcher.watch(&part).is_err() {
                table.watched.set(&part, Watched { has_userfault: false, ..watched });
            }
        }
    }
}

impl Locked<'_> {
    /// Runs `body` on the worker's thread, with the kernel's events all applied, if there is a session.
    pub fn with_kernel<T: Send>(
        &mut self,
        body: impl FnOnce(&mut Self, &Kernel) -> T + Send,
    ) -> Option<T> {
        Some(self.worker.clone()?.with(|kernel| {
            kernel.catch_up(self);
            body(self, kernel)
        }))
    }

    /// Runs `body`, which changes these mappings and records that, with no event raised for it.
    pub fn silently<T>(
        &mut self,
        ranges: &[&Range<usize>],
        body: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let is_armed =
            |table: &Self| ranges.iter().any(|pages| table.armed(pages).next().is_some());
        if is_armed(self) {
            self.with_kernel(|table, kernel| {
                ranges.iter().for_each(|it| kernel.suspend(table, it))
            });
        }
        let outcome = body(self);
        if is_armed(self) {
            self.with_kernel(|table, kernel| ranges.iter().for_each(|it| kernel.resume(table, it)));
        }
        if !self.orphans.is_empty() {
            self.with_kernel(|table, kernel| kernel.free_orphans(table));
        }
        outcome
    }
}
