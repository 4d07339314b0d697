//! Registered memory.
//!
//! A [`Registration`] owns the memory and frees it only once the device has let go. The public types
//! each have a range of one to themselves, or share one that nothing writes, and so can hand out
//! references to it while they are not in a queue.

#[allow(unsafe_code)]
mod buffer;
mod dmabuf;
#[allow(unsafe_code)]
mod exposed;
mod pool;
#[allow(unsafe_code)]
mod region;
#[allow(unsafe_code)]
pub(crate) mod registration;
mod remote;
#[allow(unsafe_code)]
mod shared;
pub(crate) mod slice;

use std::ops::{Bound, Range, RangeBounds};

pub use self::{
    buffer::Buffer,
    dmabuf::DmaBufRegion,
    exposed::ExposedRegion,
    pool::Pool,
    region::Region,
    remote::{Access, Remote},
    shared::SharedRegion,
    slice::{Slice, SliceMut},
};

/// `range` as a part of `length` bytes, if it is one.
fn part(range: impl RangeBounds<usize>, length: usize) -> Option<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&at) => at,
        Bound::Excluded(&at) => at.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at.checked_add(1)?,
        Bound::Excluded(&at) => at,
        Bound::Unbounded => length,
    };
    (start <= end && end <= length).then_some(start..end)
}

/// As [`part`], and panics as indexing does.
#[track_caller]
pub(crate) fn within(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    let Some(range) = part(range, length) else { panic!("the range is not within {length} bytes") };
    range
}
