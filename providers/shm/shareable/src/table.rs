//! The record of this process's pins, and of what is behind their addresses.

use std::{ops::Range, sync::Arc};

use crate::{
    advice::Advice,
    file::Locator,
    intervals::{Id, Intervals},
    kernel::Kernel,
    notices::NoticesPage,
    os::{self, Worker, userfault::Event},
    pin::{Extent, Observer},
    ranges::{EVERYTHING, RangeMap, common, hull, shifted, without},
    watch::Watcher,
};

#[derive(Default)]
pub struct Table {
    /// These three are the session's. Without one there is no pin.
    pub notices: Option<Arc<NoticesPage>>,
    pub locator: Option<Locator>,
    pub worker: Option<Arc<Worker<Kernel>>>,
    pub next_event: usize,
    /// By the pages that they touch.
    pub pins: Intervals<Entry>,
    pub on_demand: Intervals<()>,
    /// The bytes of each [`Watch`](crate::Watch), by the pages that they touch.
    pub watches: Intervals<(Range<usize>, &'static dyn Watcher)>,
    /// The mappings that pins have been made in, whole, until they are unmapped.
    pub watched: RangeMap<Watched>,
    /// The mappings that we have put in the program's address space.
    pub pieces: RangeMap<Piece>,
    /// Offsets that no pin needs any more, but that are not yet free.
    pub unused: RangeMap<()>,
    /// Covers those of them that the program has unmapped since, which can be freed at once.
    pub orphans: Range<usize>,
    /// In a file that wraps: what to add to a position for the offset that had it last.
    pub laps: RangeMap<usize>,
    pub advice: Advice,
    /// Whether a piece has ever been moved from the address that is its offset.
    has_moved_pieces: bool,
    /// Whether the program has been seen to change a watched mapping without the C library, or has code
    /// that could.
    pub bypasses_hooks: bool,
    pub harmless_code: RangeMap<[u64; 2]>,
}

pub struct Entry {
    pub bytes: Range<usize>,
    pub extent: Extent,
    /// It is taken before the entry is removed, since that drops nothing.
    pub observer: Option<Arc<dyn Observer>>,
    /// An address on the stack of the thread that made it.
    pub stack: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Watched {
    pub is_private: bool,
    /// Otherwise only the hooks look after it.
    pub has_userfault: bool,
}

/// A `distance` is a page's address less its offset. It is 0 unless the program has moved the page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    /// The program's pages, in the file.
    Shared { distance: usize },
    /// A library buffer. One that has been freed keeps its address for as long as it is pinned.
    Buffer { is_freed: bool },
    /// A private mapping of the file: what is left of pages that were restored without a freeze.
    CopyOnWrite { distance: usize },
    /// Anonymous memory again, but the kernel does not join it to its neighbours.
    Restored,
}

impl Piece {
    /// Whether peers that map the offset which equals its address see what the program sees.
    pub fn is_reachable(self) -> bool {
        matches!(self, Self::Shared { distance: 0 } | Self::Buffer { .. })
    }

    /// Of a piece that maps the file.
    pub fn distance(self) -> Option<usize> {
        match self {
            Self::Shared { distance } | Self::CopyOnWrite { distance } => Some(distance),
            Self::Buffer { .. } => Some(0),
            Self::Restored => None,
        }
    }

    fn moved(self, by: usize) -> Self {
        let distance = self.distance().unwrap_or(0).wrapping_add(by);
        match self {
            Self::Shared { .. } | Self::Buffer { .. } => Self::Shared { distance },
            Self::CopyOnWrite { .. } => Self::CopyOnWrite { distance },
            Self::Restored => self,
        }
    }
}

impl Table {
    /// Whether anything here would be affected by a change to these pages.
    pub fn knows(&self, pages: &Range<usize>) -> bool {
        self.watches.overlaps(pages)
            || self.pins.overlaps(pages)
            || self.watched.overlaps(pages)
            || self.pieces.overlaps(pages)
    }

    /// The parts of `pages` whose change would raise an event.
    pub fn armed(&self, pages: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.watched.within(pages).filter(|it| it.1.has_userfault).map(|it| it.0)
    }

    pub fn apply_next_event(&mut self) -> bool {
        let Some(notices) = self.notices.clone() else { return false };
        let applied = notices.consume(self.next_event, |event| {
            self.bypasses_hooks = true;
            match event {
                Event::Unmapped(pages) => self.unmapped(&pages),
                Event::Discarded(pages) => self.discarded(&pages),
                Event::Moved { from, to } => self.moved(&from, to),
            }
        });
        self.next_event += usize::from(applied);
        applied
    }

    pub fn unmapped(&mut self, pages: &Range<usize>) {
        self.lose(pages);
        self.watched.clear(pages);
        for (part, piece) in self.pieces.within(pages) {
            let offsets = piece.distance().map(|distance| shifted(&part, distance.wrapping_neg()));
            if let Some(offsets) = offsets.filter(|offsets| self.unused.overlaps(offsets)) {
                self.orphans = hull(&self.orphans, &offsets);
            }
        }
        self.pieces.clear(pages);
    }

    /// A shared mapping gets the same pages back, so its pins are not affected.
    pub fn discarded(&mut self, pages: &Range<usize>) {
        self.tell_watchers_if_private(pages);
        let mut rest = pages.clone();
        while let Some((part, watched)) = self.watched.step(&mut rest) {
            if watched.is_private {
                self.lose(&part);
            }
        }
    }

    pub fn moved(&mut self, from: &Range<usize>, to: usize) {
        let distance = to.wrapping_sub(from.start);
        self.lose(from);
        self.has_moved_pieces |= self.pieces.overlaps(from);
        self.watched.shift(from, distance, |watched| watched);
        self.pieces.shift(from, distance, |piece| piece.moved(distance));
    }

    /// The cold bytes of these pages are no longer the ones that were pinned.
    pub fn lose(&mut self, pages: &Range<usize>) {
        self.tell_watchers(pages);
        self.update_pins(pages, |_, entry| {
            let cold = without(pages, &entry.extent.shared);
            let lost = cold.filter_map(|part| common(&part, &entry.bytes));
            let lost = lost.reduce(|first, second| hull(&first, &second));
            Extent { lost: lost.unwrap_or(entry.extent.lost.clone()), ..entry.extent.clone() }
        });
    }

    /// Lets every pin of these pages use them in the file, where they now are.
    pub fn publish(&mut self, pages: &Range<usize>) {
        self.update_pins(pages, Self::widest_extent);
        self.unused.clear(pages);
        self.note_unused(pages);
    }

    /// Lets a new pin use whatever of its pages is in the file already.
    pub fn adopt(&mut self, id: Id) {
        self.update(id, self.widest_extent(&self.pins[id]));
        self.unused.clear(&self.pins[id].extent.shared.clone());
    }

    fn widest_extent(&self, entry: &Entry) -> Extent {
        if !entry.extent.lost.is_empty() {
            return entry.extent.clone();
        }
        let pages = os::pages_touching(entry.bytes.start, entry.bytes.len());
        let old = &entry.extent.shared;
        let mut shared = old.clone();
        let reachable = self.pieces.within(&pages).filter(|(_, piece)| piece.is_reachable());
        for (part, _) in reachable {
            if shared.is_empty() || part.start <= shared.end && shared.start <= part.end {
                shared = hull(&shared, &part);
            }
        }
        Extent { shared, lost: 0..0 }
    }

    fn update_pins(&mut self, pages: &Range<usize>, extent: impl Fn(&Self, &Entry) -> Extent) {
        let mut previous = None;
        while let Some(id) = self.pins.next(pages, previous) {
            self.update(id, extent(self, &self.pins[id]));
            previous = Some(id);
        }
    }

    fn update(&mut self, id: Id, extent: Extent) {
        let entry = &mut self.pins[id];
        if entry.extent != extent {
            entry.extent = extent;
            entry.observer.iter().for_each(|observer| observer.update(&entry.extent));
        }
    }

    /// Records which of these offsets no pin and no live buffer needs, and says whether there are any.
    pub fn note_unused(&mut self, offsets: &Range<usize>) -> bool {
        let (mut rest, mut found) = (offsets.clone(), false);
        while !rest.is_empty() {
            let needed = self.first_needed(&rest).unwrap_or(rest.end..rest.end);
            found |= needed.start > rest.start;
            self.unused.set(&(rest.start..needed.start), ());
            rest.start = needed.end;
        }
        found
    }

    /// A part of `offsets` that is needed, before which none is.
    fn first_needed(&self, offsets: &Range<usize>) -> Option<Range<usize>> {
        let live = self.pieces.within(offsets).find(|it| it.1 == Piece::Buffer { is_freed: false });
        let pinned = self.pins.overlapping(offsets).map(|id| &self.pins[id].extent.shared);
        let mut first: Option<Range<usize>> = None;
        for part in
            live.map(|it| it.0).into_iter().chain(pinned.filter_map(|it| common(it, offsets)))
        {
            if part.start == offsets.start {
                return Some(part);
            }
            first = first.filter(|first| first.start <= part.start).or(Some(part));
        }
        first
    }

    /// The pieces through which the program sees any of these offsets.
    pub fn pieces_showing(
        &self,
        offsets: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Piece)> {
        let addresses = if self.has_moved_pieces { &EVERYTHING } else { offsets };
        self.pieces.within(addresses).filter_map(|(pages, piece)| {
            Some((common(&pages, &shifted(offsets, piece.distance()?))?, piece))
        })
    }

    /// Whether new pages may take these offsets. Those of pages that the program has unmapped are in
    /// use for as long as they are pinned.
    pub fn are_free(&self, offsets: &Range<usize>) -> bool {
        self.first_needed(offsets).is_none() && self.pieces_showing(offsets).next().is_none()
    }
}
