//! What a provider keeps beside each entry of a ring.

#![allow(unsafe_code)]

use std::sync::Arc;

/// An array whose index wraps. Its clones share the values, so that the thread that posts and the one
/// that polls each reach them in one step.
pub struct Slots<T> {
    all: Arc<[T]>,
    mask: u32,
}

impl<T> Slots<T> {
    /// Makes a slot for each index, up to the next power of two from `count`.
    pub fn new(count: u32, slot: impl FnMut(u32) -> T) -> Self {
        let count = count.next_power_of_two();
        Self { all: (0..count).map(slot).collect(), mask: count - 1 }
    }

    /// The place of the slot with this index.
    #[inline(always)]
    pub fn wrap(&self, index: u32) -> u32 {
        index & self.mask
    }

    /// The slot with this index.
    #[inline(always)]
    pub fn at(&self, index: u32) -> &T {
        // SAFETY: the mask is less than the length.
        unsafe { self.all.get_unchecked(self.wrap(index) as usize) }
    }
}

impl<T> Clone for Slots<T> {
    fn clone(&self) -> Self {
        Self { all: self.all.clone(), mask: self.mask }
    }
}
