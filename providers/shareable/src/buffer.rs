//! Memory that is shareable from birth.

use std::{io, ops::Range, sync::Arc};

use ibvrs_core::{Doing, Errno, Error, Result};
use rustix::param::page_size;

use crate::{
    memfd,
    pages::{Pages, pointer},
    table::{self, Table},
};

/// Zeroed, page-aligned memory that peers can map.
///
/// Dropping it unmaps and frees the pages, as soon as no [`Share`](crate::Share) covers any of
/// them. Until then the address is not used again, so a peer's late stores harm nothing.
pub struct Buffer(Arc<Allocation>);

impl Buffer {
    /// Allocates `size` bytes. They are plain private memory if there is no [`file`](crate::file).
    pub fn new(size: usize) -> Result<Self> {
        let length = size.max(1).checked_next_multiple_of(page_size());
        let length = length.ok_or(Error::new(Errno::ENOMEM, "the buffer is too large"))?;
        let allocation = table::with(|table| table.allocate(length));
        allocation.map(Self).doing(format_args!("allocate a buffer of {size} bytes"))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        pointer(self.0.range().start)
    }
}

pub struct Allocation(Pages);

impl Allocation {
    pub fn range(&self) -> &Range<usize> {
        self.0.range()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        table::with(|table| {
            // A forked child's table lists none of the buffers that it inherits.
            if let Some(memfd) = table.existing_memfd()
                && table.buffers.remove(&self.range().start).is_some()
            {
                // If this fails, the pages are freed when their offsets are next used.
                let _ = memfd.punch(self.range());
            }
        });
    }
}

impl Table {
    fn allocate(&mut self, length: usize) -> io::Result<Arc<Allocation>> {
        let memfd = self.memfd();
        let mut pages = Pages::anonymous(length)?;
        // Where the program unmapped a region's pages, peers may still be storing into the file.
        let mut passed_over = Vec::new();
        while self.remapped.overlaps(pages.range()) {
            passed_over.push(std::mem::replace(&mut pages, Pages::anonymous(length)?));
        }
        let Range { start, end } = *pages.range();
        let Some(memfd) = memfd.ok().filter(|_| end <= memfd::LENGTH) else {
            return Ok(Arc::new(Allocation(pages)));
        };
        pages.share(&memfd)?;
        let allocation = Arc::new(Allocation(pages));
        self.buffers.insert(start, (end, Arc::downgrade(&allocation)));
        Ok(allocation)
    }
}
