//! What a registered region holds.

use std::{ops::Range, sync::Arc};

use ibvrs_core::{Doing, Errno, Error, Result, log};

use crate::{
    hooks,
    intervals::Id,
    moving::Refusal,
    os,
    process::{Locked, Process},
    session::{Policy, SessionRef},
    table::{Entry, Piece},
};

/// How a pin's bytes are reached, by their addresses in the owner. An empty range means none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extent {
    /// The whole pages that are in the file, which may stick out beyond the pin's bytes. It only grows.
    /// They are never lost: as on an adapter, peers go on reaching the old pages.
    pub shared: Range<usize>,
    /// The latest cold bytes whose pages have been unmapped, replaced, discarded or moved. Earlier ones
    /// stay lost, and the observer keeps track of them. It does not apply to `shared`.
    pub lost: Range<usize>,
}

/// Publishes a pin's extent.
pub trait Observer: Send + Sync {
    /// It is called on any thread, perhaps inside `free`, and never after the pin is dropped. It only
    /// stores to memory: it allocates nothing, and takes no lock that is held around an allocation.
    fn update(&self, extent: &Extent);
}

/// What came of [`Pin::share`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// A step was made. Call again.
    Done,
    /// Nothing more will ever be shared.
    Finished,
    /// Try again after more use.
    Later,
    /// It is safe only on the program's one thread. Call again from inside a verb.
    NeedsProgramThread,
}

/// A region's hold on its pages. Drop it once peers have stopped using the region, which makes the
/// pages that no other pin needs private again.
pub struct Pin {
    id: Id,
    /// An on-demand pin has none. This reference keeps the table's from being the last.
    observer: Option<Arc<dyn Observer>>,
    is_private: bool,
    session: SessionRef,
}

impl Pin {
    /// Takes hold of pages that the caller has just [populated](populate), and from then on tells
    /// `observer` of each change to their extent. That may be called once before this returns.
    pub fn new(start: usize, length: usize, observer: Box<dyn Observer>) -> Result<Self> {
        let (session, observer) = (SessionRef::get()?, Arc::<dyn Observer>::from(observer));
        let (pages, stack) = (os::pages_touching(start, length), (&raw const start).addr());
        let enter = |table: &mut Locked<'_>| {
            let (bytes, observer) = (start..start + length, Some(observer.clone()));
            let entry = Entry { bytes, extent: Extent::default(), observer, stack };
            let id = table.pins.insert(pages.clone(), entry)?;
            table.adopt(id);
            Ok((id, is_in_buffer(table, &pages) || table.watched.all(&pages, |it| it.is_private)))
        };
        let entered = {
            let mut table = session.process.table();
            is_watched(&table, &pages).then(|| enter(&mut table))
        };
        let entered = entered.unwrap_or_else(|| {
            session.with(|table, kernel| kernel.watch(table, &pages).and_then(|()| enter(table)))
        });
        let (id, is_private) = match entered {
            Err(Errno::EOPNOTSUPP) => return Err(Error::new(Errno::EOPNOTSUPP, CANNOT_WATCH)),
            entered => entered.doing("record the region")?,
        };
        let pin = Self { id, observer: Some(observer), is_private, session };
        if pin.session.policy == Policy::Always {
            pin.share_all(&pages);
        }
        Ok(pin)
    }

    /// For an on-demand region, which may be the whole address space. It follows addresses, so it is
    /// never shared or lost, and [`Notice::Unmapped`](crate::Notice::Unmapped) does not apply to it.
    pub fn on_demand(start: usize, length: usize) -> Result<Self> {
        let session = SessionRef::get()?;
        let id = session.process.table().on_demand.insert(os::pages_touching(start, length), ());
        Ok(Self { id: id.doing("record the region")?, observer: None, is_private: false, session })
    }

    /// Moves a few more megabytes into the file. The caller has no cold access announced.
    pub fn share(&self) -> Sharing {
        let session = &self.session;
        if self.observer.is_none() || session.policy == Policy::Never || session.is_inherited() {
            return Sharing::Finished;
        }
        self.step(true).unwrap_or_else(Refusal::prospect)
    }

    fn step(&self, is_published: bool) -> Result<Sharing, Refusal> {
        if self.session.process.table().pins[self.id].is_finished() {
            return Ok(Sharing::Finished);
        }
        self.session.with_mover(|mover| mover.share(self.id, is_published))
    }

    fn share_all(&self, pages: &Range<usize>) {
        let mut outcome = Ok(Sharing::Done);
        while outcome == Ok(Sharing::Done) {
            outcome = self.step(false);
        }
        if let Err(reason) = outcome {
            log::warn(format_args!(
                "direct mode leaves pages of {pages:x?} cold, because {reason}"
            ));
        }
    }

    /// False if the memory may be a shared mapping, which another process may have registered too.
    pub fn is_private(&self) -> bool {
        self.is_private
    }
}

const CANNOT_WATCH: &str = "shm0 would not notice if this memory were unmapped: the host refuses it a \
    userfaultfd, and the C library's calls cannot be intercepted";

impl Entry {
    pub fn is_finished(&self) -> bool {
        let (whole, shared) = (os::pages_inside(&self.bytes), &self.extent.shared);
        whole.is_empty()
            || shared.start <= whole.start && whole.end <= shared.end
            || !self.extent.lost.is_empty()
    }
}

fn is_in_buffer(table: &Locked<'_>, pages: &Range<usize>) -> bool {
    table.pieces.all(pages, |piece| matches!(piece, Piece::Buffer { .. }))
}

/// If the program bypasses the hooks, another of its threads may have unmapped these addresses and be
/// waiting to report it. Then only the kernel knows whether the record is of the present mapping.
fn is_watched(table: &Locked<'_>, pages: &Range<usize>) -> bool {
    hooks::are_installed() && !table.bypasses_hooks && table.watched.all(pages, |_| true)
        || is_in_buffer(table, pages)
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.session.is_inherited() {
            return;
        }
        let mut table = self.session.process.table();
        if self.observer.is_none() {
            return table.on_demand.remove(self.id);
        }
        let shared = table.pins[self.id].extent.shared.clone();
        table.pins[self.id].observer = None;
        table.pins.remove(self.id);
        if table.note_unused(&shared) {
            drop(table);
            self.session.with_mover(|mover| mover.free_unused(&shared));
        }
    }
}

/// Faults in a range as pinning it would. It fails with `EFAULT` unless all is mapped with these rights.
pub fn populate(start: usize, length: usize, writable: bool) -> Result<()> {
    let pages = os::pages_touching(start, length);
    if start.checked_add(length).is_some_and(|end| end <= pages.end)
        && os::fault_in(&pages, writable).is_ok()
    {
        return Ok(());
    }
    let rights = if writable { "writable" } else { "readable" };
    let cause = format!("the {length} bytes at {start:#x} are not all mapped and {rights}");
    Err(Error::new(Errno::EFAULT, cause))
}

/// Whether [`Pin::share`] can work on a thread of the library's while the program's threads run.
pub fn can_share_in_background() -> bool {
    let session = Process::current().and_then(Process::session);
    session.is_some_and(|session| session.can_freeze_threads)
}

/// Returns once every unmapping that has returned to the program has been reported to the observers.
/// The caller has no cold access announced.
#[inline]
pub fn catch_up() {
    if let Some(process) = Process::current().filter(|process| process.has_events()) {
        drop(process.table());
    }
}
