//! Telling the checker when memory that is registered on any device is given up. The pages are left as they are.

use std::ops::Range;

use crate::{
    hooks,
    intervals::Id,
    os::{self, Maps},
    process::Process,
    ranges::common,
    table::Table,
};

/// What hears of it.
pub trait Watcher: Sync {
    /// These bytes are no longer in the pages that they were in. It is called as [`Observer::update`] is.
    ///
    /// [`Observer::update`]: crate::Observer::update
    fn lose(&self, bytes: Range<usize>);
}

/// Some bytes, which are watched until this is dropped.
pub struct Watch {
    process: &'static Process,
    id: Id,
}

impl Watch {
    /// `None` where the C library's calls cannot be intercepted.
    pub fn new(start: usize, length: usize, watcher: &'static dyn Watcher) -> Option<Self> {
        let process = Process::get().ok().filter(|_| length != 0 && hooks::install())?;
        let watched = (start..start.checked_add(length)?, watcher);
        let id = process.table().watches.insert(os::pages_touching(start, length), watched).ok()?;
        Some(Self { process, id })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.process.table().watches.remove(self.id);
        }
    }
}

impl Table {
    pub fn tell_watchers(&self, pages: &Range<usize>) {
        for (bytes, watcher) in self.watches.overlapping(pages).map(|id| &self.watches[id]) {
            common(bytes, pages).into_iter().for_each(|lost| watcher.lose(lost));
        }
    }

    /// For pages that were discarded. A shared mapping gets the same ones back.
    pub fn tell_watchers_if_private(&self, pages: &Range<usize>) {
        if let Some(maps) = self.watches.overlaps(pages).then(Maps::open).and_then(Result::ok) {
            maps.within(pages)
                .filter(|it| it.1.is_private)
                .for_each(|it| self.tell_watchers(&it.0));
        }
    }
}
