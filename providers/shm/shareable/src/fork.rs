//! Giving a child a private copy of everything that is in the file.
//!
//! A child inherits no shared mapping, so one that is cloned behind our back faults instead of writing
//! to its parent's memory. The copies are made before the fork, because the parent goes on writing as
//! soon as that returns.

#![allow(unsafe_code)]

use std::{cell::UnsafeCell, ffi::c_int, mem, ops::Range, sync::Once};

use ibvrs_core::Errno;

use crate::{
    file,
    os::{self, Descriptor, Mapping, Maps, READ_WRITE, Slab},
    process::{Locked, Process},
    ranges::{EVERYTHING, RangeMap, shifted},
    table::Piece,
};

/// A fork in progress. Dropping it is all that the parent does afterwards.
pub struct Fork {
    snapshots: Slab<Snapshot>,
    table: Locked<'static>,
}

struct Snapshot {
    copy: Option<Mapping>,
    target: usize,
    protection: c_int,
}

impl Fork {
    pub fn prepare(process: &'static Process) -> Self {
        Self { snapshots: Slab::default(), table: process.table() }
    }

    /// If it fails, the child would lack some pages.
    pub fn take_snapshots(&mut self) -> os::Result<()> {
        let table = &self.table;
        let mut pieces =
            table.pieces.within(&EVERYTHING).filter(|it| it.1 != Piece::Restored).peekable();
        if pieces.peek().is_none() {
            return Ok(());
        }
        // The program may have used up its descriptors.
        let (file, maps) = (table.locator.and_then(|it| it.open().ok()), Maps::open().ok());
        for (mut rest, piece) in pieces {
            while !rest.is_empty() {
                let vma = maps.as_ref().and_then(|maps| maps.at(rest.start));
                let (end, protection) =
                    vma.map_or((rest.end, READ_WRITE), |it| (it.range.end, it.protection));
                let advised = [libc::MADV_DONTFORK, libc::MADV_WIPEONFORK]
                    .map(|advice| table.advice.parts(&rest, advice).next());
                let edges = advised.iter().flatten().flat_map(|part| [part.start, part.end]);
                let pages = rest.start
                    ..edges.filter(|&it| it > rest.start).fold(end.min(rest.end), usize::min);
                rest.start = pages.end;
                let copy = match advised.map(|part| part.is_some_and(|it| it.start == pages.start))
                {
                    [true, _] => continue,
                    [_, true] => Mapping::anonymous(pages.len())?,
                    _ => match copy_of(&pages, piece, protection, file.as_ref())? {
                        Some(copy) => copy,
                        None => continue,
                    },
                };
                self.snapshots.reserve(1)?;
                self.snapshots.push(Snapshot {
                    copy: Some(copy),
                    target: pages.start,
                    protection,
                })?;
            }
        }
        Ok(())
    }

    /// The C library has not yet recovered from the fork, so this allocates nothing.
    pub fn finish_in_child(mut self) {
        self.table.process.disown();
        for Snapshot { copy, target, protection } in self.snapshots.iter_mut() {
            // SAFETY: the copy is of what was there. If this fails, touching the gap faults.
            copy.take().map(|copy| unsafe { copy.place(*target, *protection) });
        }
        // The child has no pins, but its mappings are as divided as its parent's.
        let pieces = mem::take(&mut self.table.pieces);
        if pieces.len() > 0
            && let Ok(process) = Process::create()
        {
            let restored: &mut RangeMap<Piece> = &mut process.table().pieces;
            pieces.within(&EVERYTHING).for_each(|(pages, _)| restored.set(&pages, Piece::Restored));
        }
        // The parent's events are none of the child's business, and their page is missing.
        self.table.process.unapplied_events.store(0, std::sync::atomic::Ordering::Relaxed);
    }
}

/// A private mapping of the file is copied too. After `MADV_DONTNEED` the child's would show whatever
/// its parent shares there next.
fn copy_of(
    pages: &Range<usize>,
    piece: Piece,
    protection: c_int,
    file: Option<&Descriptor>,
) -> os::Result<Option<Mapping>> {
    let is_inherited = matches!(piece, Piece::CopyOnWrite { .. });
    if let Some((file, distance)) = file.zip(piece.distance()).filter(|_| !is_inherited) {
        return file::copy(file, &shifted(pages, distance.wrapping_neg())).map(Some);
    }
    if protection & libc::PROT_READ == 0 || os::fault_in(pages, false).is_err() {
        return if is_inherited { Ok(None) } else { Err(Errno::ENOMEM) };
    }
    let mut copy = Mapping::anonymous(pages.len())?;
    // SAFETY: they are readable, and the lock keeps the hooks from changing that.
    unsafe { copy.fill_from(pages.start) };
    Ok(Some(copy))
}

impl Drop for Fork {
    fn drop(&mut self) {
        self.snapshots.iter_mut().for_each(|snapshot| snapshot.copy = None);
    }
}

/// For a process without hooks. With them, a thread inside `malloc` could wait for the table while the
/// forking one, which has it, waits for `malloc`'s locks.
pub fn install_handlers() {
    struct Handover(UnsafeCell<Option<Fork>>);

    // SAFETY: only the thread that has locked the table uses it.
    unsafe impl Sync for Handover {}

    static HANDOVER: Handover = Handover(UnsafeCell::new(None));

    extern "C" fn prepare() {
        let Some(mut fork) = Process::current().map(Fork::prepare) else { return };
        // A handler cannot fail the fork.
        let _ = fork.take_snapshots();
        // SAFETY: the table is locked.
        unsafe { *HANDOVER.0.get() = Some(fork) };
    }

    extern "C" fn parent() {
        if Process::current().is_some_and(Process::is_reentered) {
            // SAFETY: `prepare` locked the table on this thread.
            drop(unsafe { (*HANDOVER.0.get()).take() });
        }
    }

    extern "C" fn child() {
        // SAFETY: there is no other thread.
        if let Some(fork) = unsafe { (*HANDOVER.0.get()).take() } {
            fork.finish_in_child();
        }
    }

    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the C library removes the handlers if this library is unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    });
}
