//! What a registered region holds.

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

use ibvrs_core::{env_flag, log};
use rustix::param::page_size;

use crate::{
    buffer::Allocation,
    table::{self, Table},
};

/// Whether the program's own pages may be remapped.
static DIRECT: LazyLock<bool> = LazyLock::new(|| env_flag("IBVRS_SHM_DIRECT"));

/// Which bytes of a range are in the [`file`](crate::file).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// None of them.
    Nothing,
    /// The pages that lie wholly inside it.
    WholePages,
    /// All of them.
    Everything,
}

/// A region's use of a range of memory. While it lasts, no page that the range touches is moved.
///
/// Drop it once peers have stopped using the region. That restores the pages that no other share
/// touches.
pub struct Share {
    extent: Extent,
    _user: Option<User>,
    _buffers: Vec<Arc<Allocation>>,
}

impl Share {
    /// Shares what can be shared of these bytes, which peers may write to if `writable`.
    ///
    /// Without `IBVRS_SHM_DIRECT=1` that is only a [`Buffer`](crate::Buffer), and this makes no
    /// system call.
    ///
    /// # Safety
    ///
    /// No other thread unmaps the range or changes its protection during this call, nor during a
    /// drop that restores it.
    #[allow(unsafe_code)]
    pub unsafe fn new(start: usize, length: usize, writable: bool) -> Self {
        let bytes = start..start.saturating_add(length);
        table::with(|table| {
            let buffers = table.buffers_in(&bytes);
            let extent = match &buffers[..] {
                [one] if one.range().start <= start && bytes.end <= one.range().end => {
                    return Self { extent: Extent::Everything, _user: None, _buffers: buffers };
                }
                // SAFETY: the caller's promise.
                [] if *DIRECT => unsafe { remap_whole_pages(table, &bytes, writable) },
                _ => Extent::Nothing,
            };
            Self { extent, _user: User::new(table, &bytes), _buffers: buffers }
        })
    }

    /// Which of the bytes are in the file.
    pub fn extent(&self) -> Extent {
        self.extent
    }
}

/// A share of [`Extent::Nothing`], for an on-demand region: it only keeps pages from being moved
/// under that region's peers. The range may be the whole address space.
pub fn hold(start: usize, length: usize) -> Share {
    let user = table::with(|table| User::new(table, &(start..start.saturating_add(length))));
    Share { extent: Extent::Nothing, _user: user, _buffers: Vec::new() }
}

/// # Safety
///
/// As for [`Share::new`].
#[allow(unsafe_code)]
unsafe fn remap_whole_pages(table: &mut Table, bytes: &Range<usize>, writable: bool) -> Extent {
    let page = page_size();
    let pages = bytes.start.div_ceil(page).saturating_mul(page)..bytes.end / page * page;
    if pages.is_empty() {
        return Extent::Nothing;
    }
    // SAFETY: the caller's promise.
    let Err(reason) = (unsafe { table.remap(&pages, writable) }) else { return Extent::WholePages };
    log::warn(format_args!("direct mode leaves the pages {pages:x?} alone, because {reason}"));
    Extent::Nothing
}

/// One count in [`Table::users`].
struct User {
    pages: Range<usize>,
    generation: u32,
}

impl User {
    fn new(table: &mut Table, bytes: &Range<usize>) -> Option<Self> {
        (*DIRECT && !bytes.is_empty()).then(|| {
            let page = page_size();
            let pages = bytes.start / page * page..bytes.end.div_ceil(page).saturating_mul(page);
            table.users.add(pages.clone());
            Self { pages, generation: table.generation }
        })
    }
}

impl Drop for User {
    fn drop(&mut self) {
        table::with(|table| {
            if table.generation == self.generation {
                table.users.remove(self.pages.clone());
                table.restore_unused();
            }
        });
    }
}
