//! What an owner tells its peers while the extents that it has published may be out of date.
//!
//! The owner may be stopped at any instruction, so every state here lets a peer decide without it.

#![allow(unsafe_code)]

use std::{
    ops::{Deref, Range},
    sync::atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, SeqCst},
    },
};

use ibvrs_core::Errno;

use crate::{
    file::Span,
    os::{
        self, Descriptor, Mapping,
        userfault::{Event, Message},
    },
    ranges::common,
};

/// The monitor is about to read an event, which lets the thread that caused it go on.
const READING: u64 = 1;
/// The unit of the count of events that have been read, but are not yet in the extents.
const PENDING: u64 = 1 << 8;
const ALL_PENDING: u64 = 0xff * PENDING;
/// A [`Change`], and above it a number that tells one announcement from the next.
const CHANGE_SHIFT: u32 = 16;
const CHANGE: u64 = !0 << CHANGE_SHIFT;

const EVENTS: usize = 64;

/// What the owner is about to do to some pages.
#[derive(Clone, Copy)]
pub enum Change {
    /// The program is giving them up.
    Unmapping = 1,
    /// They will be exchanged for copies, unless a peer finds the owner stopped and calls that off.
    Preparing = 2,
    /// They are being exchanged, by a task that goes on even if the owner is stopped.
    Exchanging = 3,
}

/// The answer of [`Notices::check`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    /// The published extent decides.
    Clear,
    /// Some of the bytes are lost, though the extent may not say so yet.
    Unmapped,
    /// Withdraw the access, and try again shortly.
    Wait,
}

/// The last page of an owner's file.
///
/// A cold accessor announces itself, so that [`quiesce`](crate::Accessors::quiesce) sees it, and does a
/// `SeqCst` fence. Then it looks here, then reads the published [`Extent`](crate::Extent), and then
/// copies. The owner posts a notice, and then quiesces. So either the accessor sees the notice, or the
/// owner waits for the access. A notice is taken down only after the extents have been updated.
#[repr(C)]
pub struct Notices {
    state: AtomicU64,
    announcements: AtomicU64,
    changing: [[AtomicUsize; 2]; 2],
    /// A ring, into which the kernel writes directly. A free slot's first word is 0.
    events: [Message; EVENTS],
}

impl Notices {
    /// Whether the published extents are the whole truth.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.state.load(Acquire) == 0
    }

    /// Decides a cold access to `bytes` when it is not quiet. `is_stopped` says whether the owner is
    /// stopped now, and is called only if the answer would otherwise be to wait.
    pub fn check(&self, bytes: Range<usize>, is_stopped: impl Fn() -> bool) -> Notice {
        let state = self.state.load(SeqCst);
        let change = state & CHANGE;
        let is_changing = change != 0
            && (self.changing.iter()).any(|[start, end]| {
                common(&(start.load(SeqCst)..end.load(SeqCst)), &bytes).is_some()
            });
        let is = |kind: Change| is_changing && (change >> CHANGE_SHIFT) & 3 == kind as u64;
        if is(Change::Exchanging) || (is_changing || state & READING != 0) && !is_stopped() {
            return Notice::Wait;
        }
        // The ranges may have been those of a later announcement.
        if change != 0 && self.state.load(SeqCst) & CHANGE != change {
            return Notice::Wait;
        }
        let mut events = (0..EVENTS).filter_map(|slot| self.event(slot));
        match events.find(|event| common(event.pages(), &bytes).is_some()) {
            // Only the owner knows whether they are of a shared mapping, which loses nothing.
            Some(Event::Discarded(_)) if !is_stopped() => return Notice::Wait,
            event if event.is_some() || is(Change::Unmapping) => return Notice::Unmapped,
            _ => {}
        }
        if is(Change::Preparing) && !self.replace(change, 0) { Notice::Wait } else { Notice::Clear }
    }

    fn replace(&self, change: u64, by: u64) -> bool {
        let update = |state| (state & CHANGE == change).then_some(state & !CHANGE | by);
        self.state.fetch_update(SeqCst, SeqCst, update).is_ok()
    }

    /// Only the holder of the table's lock announces. It quiesces next.
    pub(crate) fn announce(&self, kind: Change, ranges: [&Range<usize>; 2]) -> Announcement<'_> {
        for ([start, end], range) in self.changing.iter().zip(ranges) {
            start.store(range.start, SeqCst);
            end.store(range.end, SeqCst);
        }
        let change = (self.announcements.fetch_add(4, Relaxed) | kind as u64) << CHANGE_SHIFT;
        self.state.fetch_or(change, SeqCst);
        Announcement { notices: self, change }
    }

    fn event(&self, index: usize) -> Option<Event> {
        Event::decode(self.events[index % EVENTS].each_ref().map(|word| word.load(SeqCst)))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.state.load(SeqCst) & ALL_PENDING >= EVENTS as u64 * PENDING
    }

    /// Lets the monitor's `read` fill the slot of the event with this index, if there is an event.
    pub(crate) fn receive(&self, index: usize, read: impl FnOnce(&Message) -> bool) -> bool {
        self.state.fetch_or(READING, SeqCst);
        let received = read(&self.events[index % EVENTS]);
        self.state.fetch_add((u64::from(received) * PENDING).wrapping_sub(READING), SeqCst);
        received
    }

    /// Lets `apply` bring the extents up to date with the event of this index, if it has come.
    pub(crate) fn consume(&self, index: usize, apply: impl FnOnce(Event)) -> bool {
        if self.state.load(SeqCst) & ALL_PENDING == 0 {
            return false;
        }
        self.event(index).map(apply);
        self.events[index % EVENTS][0].store(0, SeqCst);
        self.state.fetch_sub(PENDING, SeqCst);
        true
    }
}

/// A change that is announced until this is dropped.
pub struct Announcement<'a> {
    notices: &'a Notices,
    change: u64,
}

impl Announcement<'_> {
    /// Goes from preparing to exchanging, unless a peer has called the change off.
    pub fn commit(&self) -> bool {
        self.notices.replace(self.change, self.change | (Change::Exchanging as u64) << CHANGE_SHIFT)
    }

    pub fn end(&self) {
        self.notices.state.fetch_and(!CHANGE, SeqCst);
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

/// A mapping of some owner's [`Notices`].
pub struct NoticesPage(Mapping);

impl NoticesPage {
    pub fn map(file: &Descriptor, span: Span) -> Result<Self, Errno> {
        const { assert!(size_of::<Notices>() <= 4096) };
        Mapping::sparse(file, &span.notices()).map(Self)
    }
}

impl Deref for NoticesPage {
    type Target = Notices;

    #[inline]
    fn deref(&self) -> &Notices {
        // SAFETY: the page stays mapped, and any bytes are valid atomics.
        unsafe { &*os::pointer(self.0.range().start) }
    }
}
