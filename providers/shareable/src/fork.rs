//! Giving a forked child a private copy of everything that is in the file.
//!
//! The child inherits no shared mapping, so one that is cloned without these handlers faults
//! instead of writing to its parent's memory. The copies are made before the fork, because the
//! parent goes on writing as soon as that returns.

use std::{cell::UnsafeCell, io, ops::Range, sync::MutexGuard};

use ibvrs_core::{log, uncancellable};
use rustix::mm::MprotectFlags;

use crate::{
    freeze::BlockedSignals,
    memfd::Memfd,
    pages::{Pages, pointer},
    process::{Backing, Maps},
    table::{self, Table},
};

/// What [`prepare`] leaves for the other two handlers.
struct Fork {
    snapshots: Snapshots,
    /// The parent's file, if the child inherits leftovers of it.
    leftovers_of: Option<Memfd>,
    table: MutexGuard<'static, Table>,
    /// In the child, a signal's handler could find pages missing.
    _signals: Option<BlockedSignals>,
}

struct Handover(UnsafeCell<Option<Fork>>);

// SAFETY: only the thread that has locked the table uses it.
unsafe impl Sync for Handover {}

static HANDOVER: Handover = Handover(UnsafeCell::new(None));

pub fn install_handlers() {
    // SAFETY: the C library removes the handlers if this library is unloaded. The call fails only
    // for want of memory, and children then fault as cloned ones do.
    unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
}

extern "C" fn prepare() {
    let (mut table, mut snapshots) = (table::locked(), Snapshots::default());
    let memfd = table.existing_memfd();
    let signals = memfd.as_ref().and_then(|_| BlockedSignals::new().ok());
    if let Some(memfd) = &memfd {
        for (pages, protection) in uncancellable(|| shared_pages(&mut table, memfd)) {
            if let Err(error) = snapshots.take(memfd, &pages, protection) {
                log::warn(format_args!("a forked child will lack the pages {pages:x?}: {error}"));
            }
        }
    }
    let leftovers_of = memfd.filter(|_| table.has_leftovers);
    // SAFETY: the table is locked.
    unsafe { *HANDOVER.0.get() = Some(Fork { snapshots, leftovers_of, table, _signals: signals }) };
}

extern "C" fn parent() {
    // SAFETY: `prepare` locked the table on this thread.
    drop(unsafe { (*HANDOVER.0.get()).take() });
}

extern "C" fn child() {
    // SAFETY: there is no other thread.
    let Some(mut fork) = (unsafe { (*HANDOVER.0.get()).take() }) else { return };
    while let Some(Snapshot { copy, target, protection, .. }) = fork.snapshots.pop() {
        // SAFETY: the fork left a gap there. If this fails, touching the gap faults.
        let _ = unsafe { copy.place(target, protection) };
    }
    uncancellable(|| {
        if let Some(memfd) = fork.leftovers_of.take() {
            // If this fails they remain private, and hold the right bytes.
            let _ = replace_leftovers(&memfd);
        }
        fork.table.disown();
    });
}

fn shared_pages(table: &mut Table, memfd: &Memfd) -> Vec<(Range<usize>, MprotectFlags)> {
    table.restore_unused();
    if let Some(Ok(maps)) = (!table.remapped.is_empty()).then(|| Maps::read(memfd)) {
        return maps.all(Backing::Shared).map(|(pages, found)| (pages, found.protection)).collect();
    }
    let protection = MprotectFlags::READ | MprotectFlags::WRITE;
    table.buffers.iter().map(|(&start, &(end, _))| (start..end, protection)).collect()
}

/// After `MADV_DONTNEED`, a leftover in a child would show whatever its parent shares there next.
fn replace_leftovers(memfd: &Memfd) -> io::Result<()> {
    for (pages, mapping) in Maps::read(memfd)?.all(Backing::Leftover) {
        if mapping.protection.contains(MprotectFlags::READ) && !mapping.is_our_stack {
            let copy = Pages::anonymous(pages.len())?;
            // SAFETY: the copy is exact, since there is one thread and its signals are blocked.
            unsafe {
                copy.fill_from(pages.start);
                copy.place(pages.start, mapping.protection)?;
            }
        }
    }
    Ok(())
}

/// A list that is kept off the heap, part of which the child may lack until it has been through it.
/// Each link is a page that holds a [`Snapshot`].
#[derive(Default)]
struct Snapshots(Option<Pages>);

struct Snapshot {
    copy: Pages,
    target: usize,
    protection: MprotectFlags,
    next: Option<Pages>,
}

impl Snapshots {
    fn take(
        &mut self,
        memfd: &Memfd,
        pages: &Range<usize>,
        protection: MprotectFlags,
    ) -> io::Result<()> {
        let (link, copy) =
            (Pages::anonymous(size_of::<Snapshot>())?, Pages::copy_of(memfd, pages)?);
        let snapshot = Snapshot { copy, target: pages.start, protection, next: self.0.take() };
        // SAFETY: the link is large enough, aligned to a page, and ours.
        unsafe { pointer::<Snapshot>(link.range().start).write(snapshot) };
        self.0 = Some(link);
        Ok(())
    }

    fn pop(&mut self) -> Option<Snapshot> {
        let link = self.0.take()?;
        // SAFETY: `take` wrote one there, and the link goes with this reading of it.
        let mut snapshot = unsafe { pointer::<Snapshot>(link.range().start).read() };
        self.0 = snapshot.next.take();
        Some(snapshot)
    }
}

impl Drop for Snapshots {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
