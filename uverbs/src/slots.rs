//! What a provider keeps beside each entry of a ring.

#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

/// An array whose index wraps. Its clones share the values, so that the thread that posts and the one
/// that polls each reach them in one step.
pub struct Slots<T> {
    first: NonNull<T>,
    mask: u32,
    all: Arc<[T]>,
}

// SAFETY: the pointer is to what the `Arc` shares.
unsafe impl<T: Send + Sync> Send for Slots<T> {}
// SAFETY: likewise.
unsafe impl<T: Send + Sync> Sync for Slots<T> {}

impl<T> Slots<T> {
    /// Makes a slot for each index, up to the next power of two from `count`.
    pub fn new(count: u32, slot: impl FnMut(u32) -> T) -> Self {
        let count = count.next_power_of_two();
        let all: Arc<[T]> = (0..count).map(slot).collect();
        Self { first: NonNull::from(&*all).cast(), mask: count - 1, all }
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
        unsafe { self.first.add(self.wrap(index) as usize).as_ref() }
    }
}

impl<T> Clone for Slots<T> {
    fn clone(&self) -> Self {
        Self { all: self.all.clone(), ..*self }
    }
}
