//! `mremap`, which the kernel refuses across several mappings, and which would grow a mapping of the
//! file over other pages' offsets. Where the program takes our pieces for one mapping, it is done for
//! them one by one.

use std::ops::Range;

use ibvrs_core::Errno;

use super::calls::{Call, NOTHING, give_up, pass_on, unmap_with};
use crate::{
    advice::Placement,
    os::{self, Mapping, Maps, Result, Vma, syscall},
    process::{Locked, Process},
    ranges::{common, shifted},
    table::Piece,
};

const MAY_MOVE: usize = libc::MREMAP_MAYMOVE as usize;
const FIXED: usize = libc::MREMAP_FIXED as usize;
const DONT_UNMAP: usize = libc::MREMAP_DONTUNMAP as usize;

pub fn mremap(process: &'static Process, call: &Call) -> Result<usize> {
    let [start, old_length, new_length, flags, target, _] = call.arguments;
    let old = os::pages_touching(start, old_length);
    let length = os::pages_touching(0, new_length).len();
    let target = if flags & FIXED != 0 { os::pages_touching(target, length) } else { NOTHING };
    let mut table = process.table();
    let concerns = |pages| table.knows(pages) || table.advice.overlaps(pages);
    let is_valid = old.start == start
        && (target.is_empty()
            || target.start == call.arguments[4] && common(&old, &target).is_none())
        && length != 0
        && start.checked_add(length).is_some()
        && (flags == 0 || flags & !(FIXED | DONT_UNMAP) == MAY_MOVE)
        && (flags & DONT_UNMAP == 0 || length == old.len());
    if !is_valid || !concerns(&old) && !concerns(&target) {
        return pass_on(table, call);
    }
    // Watching a mapping also keeps the kernel from joining a later neighbour to it.
    let is_divided =
        table.pieces.overlaps(&old) || table.armed(&old).next().is_some_and(|it| it != old);
    if flags & (FIXED | DONT_UNMAP) == 0 && !old.is_empty() {
        if length <= old.len() {
            return unmap_with(&mut table, &(start + length..old.end), || call.make());
        }
        // If it stays where it is, its pins are not disturbed.
        let tail = old.end..start + length;
        let grown = match is_divided {
            true => grow(&mut table, &old, &tail),
            false => call.with([start, old_length, new_length, 0]).make().map(|_| {
                let last = table.watched.first(&(old.end - 1..old.end));
                last.into_iter().for_each(|(_, watched)| table.watched.set(&tail, watched));
            }),
        };
        if grown.is_ok() {
            table.advice.extend(old.end - 1, &tail);
        }
        if grown != Err(Errno::ENOMEM) || flags == 0 {
            return grown.map(|()| start);
        }
    }
    let to = table.silently(&[&old, &target], |table| {
        give_up(table, [&old, &target], |table| {
            let kept = start..old.end.min(start + length);
            let to = match is_divided {
                true => Maps::with(|maps| {
                    move_pieces(table, maps, &old, length, &target, flags & DONT_UNMAP)
                })?,
                false => call.make().inspect(|_| table.unmapped(&target))?,
            };
            table.unmapped(&old);
            table.watched.clear(&(to..to + length));
            table.advice.unmapped(&(to..to + length));
            table.advice.moved(&kept, to);
            table.advice.unmapped(&old);
            table.advice.extend(to + kept.len() - 1, &(to + kept.len()..to + length));
            Ok(to)
        })
    })?;
    if is_divided {
        table.with_kernel(|table, kernel| kernel.watch(table, &(to..to + length)));
    }
    Ok(to)
}

/// The last of the mappings that make up `pages`, if the kernel would have had only one there.
fn last_of_one(maps: &Maps, table: &Locked<'_>, pages: &Range<usize>) -> Result<Vma> {
    let (mut last, mut end) = (None::<Vma>, pages.start);
    for (part, vma) in maps.within(pages) {
        if part.start != end
            || !vma.is_anonymous && !table.pieces.all(&part, |_| true)
            || last.is_some_and(|last| last.protection != vma.protection)
        {
            return Err(Errno::EFAULT);
        }
        (last, end) = (Some(vma), part.end);
    }
    last.filter(|_| end == pages.end).ok_or(Errno::EFAULT)
}

fn grow(table: &mut Locked<'_>, old: &Range<usize>, tail: &Range<usize>) -> Result<()> {
    let last = Maps::with(|maps| last_of_one(maps, table, old))?;
    table.pieces.reserve()?;
    let mut zeros = Mapping::anonymous_at(tail)?;
    zeros.protect(last.protection)?;
    zeros.leak();
    continue_mapping(table, old.end, tail);
    Ok(())
}

/// Makes new zeros a part of the mapping that ended at `old_end`, and now ends just before them.
fn continue_mapping(table: &mut Locked<'_>, old_end: usize, tail: &Range<usize>) {
    let page = os::page_size();
    table.pieces.set(tail, Piece::Restored);
    Placement::of(&(tail.start - page..tail.start)).apply(tail);
    table.advice.repeat(old_end - page, tail);
}

fn move_pieces(
    table: &mut Locked<'_>,
    maps: &Maps,
    old: &Range<usize>,
    length: usize,
    target: &Range<usize>,
    dont_unmap: usize,
) -> Result<usize> {
    let last = last_of_one(maps, table, old)?;
    let room = if target.is_empty() {
        let mut room = Mapping::for_the_program(length)?;
        room.protect(last.protection).map(|()| room)?
    } else {
        // SAFETY: the program has asked for what is there to be replaced.
        unsafe { Mapping::replacing(target, last.protection) }
            .inspect(|_| table.unmapped(target))?
    };
    let (to, kept) = (room.range().start, old.start..old.end.min(old.start + length));
    let distance = to.wrapping_sub(old.start);
    if let Err((errno, moved)) = move_each(table, maps, &kept, distance, dont_unmap) {
        let _ = move_each(table, maps, &shifted(&moved, distance), distance.wrapping_neg(), 0);
        return Err(errno);
    }
    room.leak();
    if length > old.len() {
        continue_mapping(table, old.end, &(to + old.len()..to + length));
    } else if length < old.len() {
        // SAFETY: the program has asked for the mapping to be cut short.
        drop(unsafe { Mapping::adopt(kept.end..old.end) });
    } else if dont_unmap != 0 {
        // SAFETY: the program expects zeros there, and what is left would still show the file.
        unsafe { Mapping::replacing(old, last.protection) }?.leak();
    }
    Ok(to)
}

/// On failure, says which pages have moved.
fn move_each(
    table: &mut Locked<'_>,
    maps: &Maps,
    pages: &Range<usize>,
    distance: usize,
    flags: usize,
) -> Result<(), (Errno, Range<usize>)> {
    for (part, _) in maps.within(pages) {
        let to = shifted(&part, distance).start;
        let arguments = [part.start, part.len(), part.len(), MAY_MOVE | FIXED | flags, to];
        // SAFETY: the program has asked for the pages to move, and the room for them is ours.
        let moved =
            table.pieces.reserve().and_then(|()| unsafe { syscall(libc::SYS_mremap, arguments) });
        moved.map_err(|errno| (errno, pages.start..part.start))?;
        table.moved(&part, to);
    }
    Ok(())
}
