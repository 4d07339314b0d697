//! What each intercepted call does.
//!
//! They run inside `malloc`, in signals' handlers and in children, with the arguments of a system call
//! that the program was about to make. So making that call is as safe as it would have been.

use std::{
    ffi::{c_int, c_long},
    mem,
    ops::Range,
    sync::atomic::Ordering::SeqCst,
};

use ibvrs_core::Errno;

use super::mremap;
use crate::{
    advice::{Advice, Placement},
    fork::Fork,
    notices::Change,
    os::{self, Mapping, Maps, READ_WRITE, Result, address_of, syscall},
    process::{Locked, Process},
    table::Piece,
};

const MADV_GUARD_INSTALL: c_int = 102;
pub const NOTHING: Range<usize> = 0..0;

/// A system call's registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    /// The result takes its place.
    number: c_long,
    pub arguments: [usize; 6],
}

impl Call {
    pub fn make(&self) -> Result<usize> {
        // SAFETY: the program asked for it.
        unsafe { syscall(self.number, self.arguments) }
    }

    /// The same call, with other leading arguments.
    pub fn with<const N: usize>(mut self, arguments: [usize; N]) -> Self {
        self.arguments[..N].copy_from_slice(&arguments);
        self
    }

    /// What most of the calls name first.
    fn pages(&self) -> Range<usize> {
        os::pages_touching(self.arguments[0], self.arguments[1])
    }

    fn has_flag(&self, argument: usize, flag: c_int) -> bool {
        self.arguments[argument] & flag as usize != 0
    }
}

/// Makes the call and returns true, or leaves it to the C library.
pub extern "C" fn intercept(call: &mut Call) -> bool {
    let handler: fn(&'static Process, &Call) -> Result<usize> = match call.number {
        libc::SYS_munmap => |process, call| unmap(process, call, &call.pages()),
        libc::SYS_mmap
            if call.has_flag(3, libc::MAP_FIXED)
                && !call.has_flag(3, libc::MAP_FIXED_NOREPLACE) =>
        {
            |process, call| unmap(process, call, &call.pages())
        }
        libc::SYS_mremap => mremap::mremap,
        libc::SYS_madvise => madvise,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => mprotect,
        libc::SYS_brk if call.arguments[0] != 0 => brk,
        libc::SYS_shmat if call.has_flag(2, libc::SHM_REMAP) => shmat,
        libc::SYS_shmdt => shmdt,
        _ if is_fork(call) => fork,
        _ => return false,
    };
    let Some(process) = Process::current().filter(|it| !it.is_reentered()) else { return false };
    call.number = handler(process, call).map_or_else(|errno| -(errno as c_long), |it| it as c_long);
    true
}

/// Makes a call that concerns no pin or piece. The lock is not held for it, but a pin that is made in
/// the same mappings meanwhile waits.
pub fn pass_on(table: Locked<'_>, call: &Call) -> Result<usize> {
    let calls = &table.process.unlocked_calls;
    calls.fetch_add(1, SeqCst);
    drop(table);
    let outcome = call.make();
    calls.fetch_sub(1, SeqCst);
    outcome
}

/// Runs `body`, which takes these pages from the program and records that, while no cold access to
/// them is in progress.
pub fn give_up(
    table: &mut Locked<'_>,
    ranges: [&Range<usize>; 2],
    body: impl FnOnce(&mut Locked<'_>) -> Result<usize>,
) -> Result<usize> {
    table.pieces.reserve()?;
    let is_pinned = ranges.iter().any(|pages| table.pins.overlaps(pages));
    let notices = table.notices.clone().filter(|_| is_pinned);
    let _announcement = notices.as_ref().map(|notices| {
        let announcement = notices.announce(Change::Unmapping, ranges);
        table.process.quiesce();
        announcement
    });
    body(table)
}

fn unmap(process: &Process, call: &Call, pages: &Range<usize>) -> Result<usize> {
    let mut table = process.table();
    if !table.knows(pages) && !table.advice.overlaps(pages) {
        return pass_on(table, call);
    }
    unmap_with(&mut table, pages, || call.make())
}

/// Records that `make` has unmapped the pages, if it succeeds.
pub fn unmap_with(
    table: &mut Locked<'_>,
    pages: &Range<usize>,
    make: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    table.silently(&[pages], |table| {
        give_up(table, [pages, &NOTHING], |table| {
            make().inspect(|_| {
                table.unmapped(pages);
                table.advice.unmapped(pages);
            })
        })
    })
}

fn brk(process: &'static Process, call: &Call) -> Result<usize> {
    let (new, old) = (call.arguments[0], call.with([0]).make()?);
    let pages = os::pages_touching(new, 0).end..os::pages_touching(old, 0).end;
    if pages.is_empty() {
        return call.make();
    }
    // It fails by returning the old end.
    let make = || if call.make()? == new { Ok(new) } else { Err(Errno::ENOMEM) };
    unmap_with(&mut process.table(), &pages, make).or(Ok(old))
}

fn shmat(process: &'static Process, call: &Call) -> Result<usize> {
    let [id, address, ..] = call.arguments;
    // SAFETY: zeros are a `shmid_ds`, which is what the kernel fills.
    let size = unsafe {
        let mut status: libc::shmid_ds = mem::zeroed();
        syscall(libc::SYS_shmctl, [id, libc::IPC_STAT as usize, address_of(&raw mut status)])?;
        status.shm_segsz
    };
    unmap(process, call, &os::pages_touching(os::pages_touching(address, 0).start, size))
}

/// The call does not say how long the segment is, and the program may have split its mapping.
fn shmdt(process: &'static Process, call: &Call) -> Result<usize> {
    let start = call.arguments[0];
    let end = Maps::open().ok().and_then(|maps| {
        let first = maps.at(start)?;
        let next = |vma: &os::Vma| {
            maps.at(vma.range.end)
                .filter(|it| it.identity == vma.identity && it.offset > vma.offset)
        };
        Some(std::iter::successors(Some(first), next).last()?.range.end)
    });
    // With no descriptor to spare, the watched mapping there is the best guess.
    let end = end.or_else(|| {
        Some(
            process
                .table()
                .watched
                .first(&(start..usize::MAX))
                .filter(|it| it.0.start == start)?
                .0
                .end,
        )
    });
    unmap(process, call, &(start..end.unwrap_or(start)))
}

/// The lock keeps it from falling in the middle of a move, which would undo it.
fn mprotect(process: &'static Process, call: &Call) -> Result<usize> {
    let (mut table, pages, key) = (process.table(), call.pages(), call.arguments[3] as c_int);
    if call.number == libc::SYS_pkey_mprotect && key >= 0 {
        return call.make().inspect(|_| table.advice.record_key(&pages, key as usize));
    }
    if table.knows(&pages) { call.make() } else { pass_on(table, call) }
}

fn madvise(process: &'static Process, call: &Call) -> Result<usize> {
    let (pages, advice) = (call.pages(), call.arguments[2] as c_int);
    let discards =
        [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL].contains(&advice);
    let frees = [libc::MADV_FREE, libc::MADV_REMOVE].contains(&advice);
    if !(discards || frees || Advice::is_recorded(advice)) || pages.start != call.arguments[0] {
        return call.make();
    }
    let mut table = process.table();
    let maps_file = table.pieces.within(&pages).any(|(_, piece)| piece != Piece::Restored);
    match advice {
        _ if !discards && !frees => {
            advise_around_file(&table, call).inspect(|_| table.advice.record(&pages, advice))
        }
        _ if !table.knows(&pages) => pass_on(table, call),
        // It only permits the kernel to discard pages, and the kernel spares pinned ones.
        libc::MADV_FREE if maps_file || table.pins.overlaps(&pages) => Ok(0),
        // This is what private memory answers.
        libc::MADV_REMOVE if maps_file => Err(Errno::EINVAL),
        _ => give_up(&mut table, [&pages, &NOTHING], |table| {
            if advice == MADV_GUARD_INSTALL {
                replace_with_zeros(table, &pages)?;
            }
            let outcome = call.make();
            // After `ENOMEM`, which is for a gap, the rest has been done.
            if matches!(outcome, Ok(_) | Err(Errno::ENOMEM)) {
                if frees {
                    table.lose(&pages)
                } else {
                    table.discarded(&pages)
                }
                if advice != MADV_GUARD_INSTALL {
                    replace_with_zeros(table, &pages)?;
                }
            }
            outcome
        }),
    }
}

/// What a child gets of the file's pages is up to [`Fork`], so the kernel must not hear of it.
fn advise_around_file(table: &Locked<'_>, call: &Call) -> Result<usize> {
    let (mut rest, advice) = (call.pages(), call.arguments[2] as c_int);
    if [libc::MADV_DOFORK, libc::MADV_WIPEONFORK].contains(&advice) {
        for (part, piece) in table.pieces.within(&call.pages()) {
            let is_private = matches!(piece, Piece::CopyOnWrite { .. });
            if piece != Piece::Restored && !(is_private && advice == libc::MADV_DOFORK) {
                call.with([rest.start, part.start - rest.start]).make()?;
                rest.start = part.end;
            }
        }
    }
    if rest == call.pages() { call.make() } else { call.with([rest.start, rest.len()]).make() }
}

/// Discarding a mapping of the file would leave its contents. As on an adapter, the program gets new
/// pages, and peers keep the old.
fn replace_with_zeros(table: &mut Locked<'_>, pages: &Range<usize>) -> Result<()> {
    let is_in_file =
        |it: &(_, Piece)| matches!(it.1, Piece::Shared { .. } | Piece::CopyOnWrite { .. });
    let mut maps = None;
    while let Some((part, _)) = { table.pieces.within(pages).find(is_in_file) } {
        let maps = maps.get_or_insert_with(Maps::open).as_ref().ok();
        let found = maps.and_then(|maps| maps.within(&part).next());
        let (part, protection) =
            found.map_or((part, READ_WRITE), |(part, vma)| (part, vma.protection));
        let placement = Placement::of(&part);
        table.pieces.reserve()?;
        table.silently(&[&part], |table| {
            // SAFETY: the program has asked for zeros there.
            unsafe { Mapping::anonymous(part.len())?.place(part.start, protection) }
                .inspect(|()| table.unmapped(&part))
        })?;
        table.pieces.set(&part, Piece::Restored);
        table.advice.replay(&part, protection);
        placement.apply(&part);
    }
    Ok(())
}

/// Whether the child has its own copy of the address space, and returns here on the same stack.
fn is_fork(call: &Call) -> bool {
    let [first, second, ..] = call.arguments;
    let (flags, stack) = match call.number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => (0, 0),
        libc::SYS_clone => (first, second),
        libc::SYS_clone3
            if second >= 64 && os::fault_in(&os::pages_touching(first, 64), false).is_ok() =>
        {
            // SAFETY: it is readable. These are the first words of a `clone_args`.
            let [flags, .., stack] = unsafe { os::pointer::<[usize; 6]>(first).read_unaligned() };
            (flags, stack)
        }
        _ => return false,
    };
    flags & libc::CLONE_VM as usize == 0 && stack == 0
}

fn fork(process: &'static Process, call: &Call) -> Result<usize> {
    let mut fork = Fork::prepare(process);
    // As with pinned pages, there is no child unless there is memory for its copies.
    fork.take_snapshots().map_err(|_| Errno::ENOMEM)?;
    let child = call.make()?;
    if child == 0 {
        fork.finish_in_child();
    }
    Ok(child)
}
