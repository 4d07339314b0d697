//! A growing array that does not use `malloc`.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use super::{Mapping, Result, page_size, pointer};

/// Its items are never dropped.
pub struct Slab<T> {
    memory: Option<Mapping>,
    length: usize,
    items: PhantomData<T>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { memory: None, length: 0, items: PhantomData }
    }
}

impl<T> Slab<T> {
    /// Sees to it that this many pushes succeed.
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = (self.length + more) * size_of::<T>();
        let size = needed.next_power_of_two().max(page_size());
        match &mut self.memory {
            Some(memory) if memory.range().len() >= needed => Ok(()),
            Some(memory) => memory.resize(size),
            None => Mapping::anonymous(size).map(|memory| self.memory = Some(memory)),
        }
    }

    pub fn push(&mut self, item: T) -> Result<()> {
        self.reserve(1)?;
        // SAFETY: there is room.
        unsafe { self.first().add(self.length).write(item) };
        self.length += 1;
        Ok(())
    }

    fn first(&self) -> *mut T {
        self.memory.as_ref().map_or(NonNull::dangling().as_ptr(), |it| pointer(it.range().start))
    }
}

impl<T> Deref for Slab<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: so many items have been pushed.
        unsafe { slice::from_raw_parts(self.first(), self.length) }
    }
}

impl<T> DerefMut for Slab<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: so many items have been pushed.
        unsafe { slice::from_raw_parts_mut(self.first(), self.length) }
    }
}
