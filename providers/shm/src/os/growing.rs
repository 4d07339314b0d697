//! A mapping of a shared file that only ever grows.

use std::{
    ops::Deref,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex,
        atomic::{AtomicPtr, AtomicUsize, Ordering::*},
    },
};

use ibvrs_core::{Doing, Errno, Error, Result, lock};

use super::{Area, Shared};

/// Places in the file are counted in cache lines.
pub const LINE: usize = 64;

/// The file has no holes and is never cut short, so no access to it can fault.
pub struct Growing {
    start: AtomicPtr<u8>,
    /// How much of the file is known to exist. It grows only after `start` covers as much.
    length: AtomicUsize,
    /// Each is at least twice as long as the one before, which stays for those who refer to it.
    areas: Mutex<Vec<Area>>,
}

impl Growing {
    pub fn new(file: BorrowedFd<'_>) -> Result<Self> {
        let (start, length, areas) = Default::default();
        let mapping = Self { start, length, areas };
        mapping.cover(file)?;
        match mapping.length.load(Relaxed) {
            0 => Err(Error::new(Errno::ENOENT, "the shared memory is still empty")),
            _ => Ok(mapping),
        }
    }

    /// Catches up with the file's length.
    pub fn cover(&self, file: BorrowedFd<'_>) -> Result<()> {
        let mut areas = lock(&self.areas);
        let length = super::inspect(file).doing("inspect shared memory")?.st_size as usize;
        if areas.last().map_or(0, Area::len) < length {
            let area = Area::map(file, length.next_power_of_two())?;
            self.start.store(area.start(), Release);
            areas.push(area);
        }
        self.length.fetch_max(length, Release);
        Ok(())
    }

    /// `count` values from a line on, if the file is known to be as long.
    #[inline(always)]
    pub fn slice<T: Shared>(&self, line: u32, count: u32) -> Option<&[T]> {
        const { assert!(align_of::<T>() <= LINE && size_of::<T>() < 1 << 30) };
        let offset = line as usize * LINE;
        (offset + count as usize * size_of::<T>() <= self.length.load(Acquire)).then(|| {
            // SAFETY: the range is mapped until `self` is dropped and is aligned, and any bytes are a `T`.
            unsafe {
                std::slice::from_raw_parts(self.start.load(Acquire).add(offset).cast(), count as _)
            }
        })
    }
}

/// Part of a [`Growing`], which it keeps mapped.
pub struct Part<T: ?Sized> {
    value: NonNull<T>,
    _mapping: Arc<Growing>,
}

// SAFETY: it is a shared reference.
unsafe impl<T: ?Sized + Sync> Send for Part<T> {}
// SAFETY: it is a shared reference.
unsafe impl<T: ?Sized + Sync> Sync for Part<T> {}

impl<T: ?Sized> Part<T> {
    pub fn of(mapping: &Arc<Growing>, find: impl FnOnce(&Growing) -> Option<&T>) -> Option<Self> {
        let value = NonNull::new(ptr::from_ref(find(mapping)?).cast_mut())?;
        Some(Self { value, _mapping: mapping.clone() })
    }
}

impl<T: ?Sized> Clone for Part<T> {
    fn clone(&self) -> Self {
        Self { value: self.value, _mapping: self._mapping.clone() }
    }
}

impl<T: ?Sized> Deref for Part<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the reference was good for as long as the mapping, which we keep.
        unsafe { self.value.as_ref() }
    }
}
