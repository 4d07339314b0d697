//! `madvise`, which means different things to the file's pages and to the private ones that the program
//! takes them for.

use std::{ffi::c_int, ops::Range};

use ibvrs_core::Errno;

use super::calls::{Call, NOTHING, give_up, pass_on};
use crate::{
    advice::{Advice, Placement},
    os::{self, Mapping, Maps, READ_WRITE, Result},
    process::{Locked, Process},
    table::Piece,
};

const MADV_GUARD_INSTALL: c_int = 102;

pub fn madvise(process: &'static Process, call: &Call) -> Result<usize> {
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
            let outcome = table.silently(&[&pages], |_| call.make());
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

/// Since Linux 6.13 a process can give itself any advice this way.
pub fn process_madvise(process: &'static Process, call: &Call) -> Result<usize> {
    const FOR_OTHERS: [c_int; 4] =
        [libc::MADV_COLD, libc::MADV_PAGEOUT, libc::MADV_WILLNEED, libc::MADV_COLLAPSE];

    let [pidfd, vector, count, advice, ..] = call.arguments;
    let is_readable = (1..=libc::UIO_MAXIOV as usize).contains(&count)
        && os::fault_in(&os::pages_touching(vector, count * size_of::<libc::iovec>()), false)
            .is_ok();
    if FOR_OTHERS.contains(&(advice as c_int)) || !is_readable {
        return call.make();
    }
    // With no ranges, the kernel only checks that the descriptor is for this process.
    call.with([pidfd, vector, 0]).make()?;
    let mut done = 0;
    for index in 0..count {
        // SAFETY: the vector is readable, and an `iovec` is two words.
        let [start, length] =
            unsafe { os::pointer::<[usize; 2]>(vector).add(index).read_unaligned() };
        match madvise(process, &Call::madvise(start, length, advice)) {
            Ok(_) => done += length,
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => break,
        }
    }
    Ok(done)
}

/// What a child gets of the file's pages is up to [`Fork`](crate::fork::Fork), so the kernel must not hear of it.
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
    while let Some((part, _)) = { table.pieces.within(pages).find(is_in_file) } {
        let found = Maps::with(|maps| Ok(maps.within(&part).next())).ok().flatten();
        let (part, protection) =
            found.map_or((part, READ_WRITE), |(part, vma)| (part, vma.protection));
        let placement = Placement::of(&part);
        table.pieces.reserve()?;
        table.silently(&[&part], |table| {
            // SAFETY: the program has asked for zeros there.
            unsafe { Mapping::replacing(&part, protection) }
                .map(Mapping::leak)
                .inspect(|_| table.unmapped(&part))
        })?;
        table.pieces.set(&part, Piece::Restored);
        table.advice.replay(&part, protection);
        placement.apply(&part);
    }
    Ok(())
}
