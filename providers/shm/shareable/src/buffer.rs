//! Memory that is in the file from birth.

#![allow(unsafe_code)]

use std::ops::Range;

use ibvrs_core::{Doing, Errno, Error, Result};

use crate::{
    kernel::Kernel,
    os::{self, Mapping, READ_WRITE},
    process::Locked,
    ranges::{EVERYTHING, RangeMap},
    session::SessionRef,
    table::Piece,
};

/// Zeroed, page-aligned memory that peers can map.
///
/// Dropping it unmaps and frees each page, as soon as no [`Pin`](crate::Pin) has that. Until then the
/// address is not used again, so a peer's late stores harm nothing.
pub struct Buffer {
    pages: Range<usize>,
    /// Without one it is plain private memory.
    session: Option<SessionRef>,
}

impl Buffer {
    /// Allocates `size` bytes. They are private where limits leave no room in the file.
    pub fn new(size: usize) -> Result<Self> {
        let length = size.max(1).checked_next_multiple_of(os::page_size());
        let length = length.ok_or(Error::new(Errno::ENOMEM, "the buffer is too large"))?;
        let session = SessionRef::get().ok().filter(|session| session.holds_pages);
        let in_file =
            |session: &SessionRef| session.with(|table, kernel| allocate(table, kernel, length));
        let (mapping, session) = match session.as_ref().map(in_file) {
            Some(Ok(mapping)) => (Ok(mapping), session),
            _ => (Mapping::for_the_program(length), None),
        };
        let start = mapping.doing(format_args!("allocate a buffer of {size} bytes"))?.leak();
        Ok(Self { pages: start..start + length, session })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        os::pointer(self.pages.start)
    }
}

fn allocate(table: &mut Locked<'_>, kernel: &Kernel, length: usize) -> os::Result<Mapping> {
    table.pieces.reserve()?;
    let room = find_room(table, kernel, length)?;
    let pages = room.range().clone();
    kernel.file.punch(&pages)?;
    // SAFETY: it replaces our own mapping.
    unsafe { kernel.file.map(&pages)?.place(pages.start, READ_WRITE) }?;
    table.unused.clear(&pages);
    table.pieces.set(&pages, Piece::Buffer { is_freed: false });
    Ok(room)
}

/// Where the program has unmapped a pin's pages, peers may still be storing into the file.
fn find_room(table: &mut Locked<'_>, kernel: &Kernel, length: usize) -> os::Result<Mapping> {
    let mut passed_over = RangeMap::default();
    let found = loop {
        match passed_over.reserve().and_then(|()| Mapping::for_the_program(length)) {
            Ok(room) if !table.are_free(room.range()) => {
                passed_over.set(room.range(), ());
                room.leak();
            }
            found => {
                break found.and_then(|room| kernel.reserve(table, room.range()).map(|()| room));
            }
        }
    };
    // SAFETY: they were mapped above.
    passed_over.within(&EVERYTHING).for_each(|(pages, ())| drop(unsafe { Mapping::adopt(pages) }));
    found
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A forked child has a private copy.
        let Some(session) = self.session.as_ref().filter(|session| !session.is_inherited()) else {
            // SAFETY: the mapping is ours. Pins learn that it has gone from the C library's hook.
            unsafe { libc::munmap(self.as_ptr().cast(), self.pages.len()) };
            return;
        };
        session.with_mover(|mover| {
            let mut rest = self.pages.clone();
            while let Some((part, piece)) = mover.table.pieces.step(&mut rest) {
                if piece == (Piece::Buffer { is_freed: false }) {
                    mover.table.pieces.set(&part, Piece::Buffer { is_freed: true });
                }
            }
            mover.table.note_unused(&self.pages);
            mover.free_unused(&self.pages);
        });
    }
}
