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

use corosensei::stack::DefaultStack;
use ibvrs_core::Errno;

use super::{
    madvise::{madvise, process_madvise},
    mlockall::mlockall,
    mremap::mremap,
};
use crate::{
    fork::Fork,
    notices::Change,
    os::{self, Maps, Result, address_of, syscall},
    process::{Locked, Process},
    table::Piece,
};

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

    pub fn madvise(start: usize, length: usize, advice: usize) -> Self {
        Self { number: libc::SYS_madvise, arguments: [start, length, advice, 0, 0, 0] }
    }

    /// What most of the calls name first.
    pub fn pages(&self) -> Range<usize> {
        os::pages_touching(self.arguments[0], self.arguments[1])
    }

    fn has_flag(&self, argument: usize, flag: c_int) -> bool {
        self.arguments[argument] & flag as usize != 0
    }
}

/// How the C library goes on.
#[repr(u64)]
pub enum Resume {
    /// It makes the call itself.
    Before = 0,
    /// The call has been made.
    After = 1,
    /// As `After`, in a new child, on the stack that the second argument gives.
    OnNewStack = 3,
}

pub extern "C" fn intercept(call: &mut Call) -> Resume {
    let handler: fn(&'static Process, &Call) -> Result<usize> = match call.number {
        libc::SYS_munmap => |process, call| unmap(process, call, &call.pages()),
        libc::SYS_mmap
            if call.has_flag(3, libc::MAP_FIXED)
                && !call.has_flag(3, libc::MAP_FIXED_NOREPLACE) =>
        {
            |process, call| unmap(process, call, &call.pages())
        }
        libc::SYS_mremap => mremap,
        libc::SYS_mlockall if call.has_flag(0, libc::MCL_CURRENT) => mlockall,
        libc::SYS_madvise => madvise,
        libc::SYS_process_madvise => process_madvise,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => mprotect,
        libc::SYS_brk if call.arguments[0] != 0 => brk,
        libc::SYS_shmat if call.has_flag(2, libc::SHM_REMAP) => shmat,
        libc::SYS_shmdt => shmdt,
        _ if is_fork(call) => fork,
        _ => return Resume::Before,
    };
    let Some(process) = Process::current().filter(|it| !it.is_reentered()) else {
        return Resume::Before;
    };
    let outcome = handler(process, call);
    let has_new_stack =
        call.number == libc::SYS_clone && call.arguments[1] != 0 && outcome == Ok(0);
    call.number = outcome.map_or_else(|errno| -(errno as c_long), |result| result as c_long);
    if has_new_stack { Resume::OnNewStack } else { Resume::After }
}

/// Makes a call that concerns no pin or piece. The lock is not held for it, but a pin that is made in
/// the same mappings meanwhile waits.
pub fn pass_on(table: Locked<'_>, call: &Call) -> Result<usize> {
    let calls = &table.process.unlocked_calls;
    calls.fetch_add(1, SeqCst);
    let _signals = table.unlock();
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

/// Whether the child has its own copy of the address space, and can return here.
fn is_fork(call: &Call) -> bool {
    let [first, second, ..] = call.arguments;
    let (flags, stack) = match call.number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => (0, 0),
        libc::SYS_clone => (first, 0),
        libc::SYS_clone3
            if second >= 64 && os::fault_in(&os::pages_touching(first, 64), false).is_ok() =>
        {
            // SAFETY: it is readable. These are the first words of a `clone_args`.
            let [flags, .., stack] = unsafe { os::pointer::<[usize; 6]>(first).read_unaligned() };
            (flags, stack)
        }
        _ => return false,
    };
    flags & (libc::CLONE_VM | libc::CLONE_SETTLS) as usize == 0 && stack == 0
}

/// The child lacks the shared pages at first, and a fiber's stack may be in those.
fn fork(process: &'static Process, call: &Call) -> Result<usize> {
    let (call, here) = (*call, os::pages_touching(address_of(&raw const process), 1));
    // SAFETY: it only reads the thread's register.
    let control_block = os::pages_touching(unsafe { libc::pthread_self() } as usize, 1);
    let is_missing = |(_, piece)| matches!(piece, Piece::Shared { .. } | Piece::Buffer { .. });
    // The kernel itself writes there before the child runs, and would kill it.
    if process.table().pieces.within(&control_block).any(is_missing) {
        return Err(Errno::ENOMEM);
    }
    if !process.table().pieces.overlaps(&here) {
        return make_child(process, &call);
    }
    let stack = DefaultStack::new(256 << 10).map_err(|_| Errno::ENOMEM)?;
    corosensei::on_stack(stack, move || make_child(process, &call))
}

fn make_child(process: &'static Process, call: &Call) -> Result<usize> {
    let mut fork = Fork::prepare(process);
    // As with pinned pages, there is no child unless there is memory for its copies.
    fork.take_snapshots().map_err(|_| Errno::ENOMEM)?;
    // The child stays on this stack until it has its pages.
    let call =
        if call.number == libc::SYS_clone { call.with([call.arguments[0], 0]) } else { *call };
    let child = call.make()?;
    if child == 0 {
        fork.finish_in_child();
    }
    Ok(child)
}
