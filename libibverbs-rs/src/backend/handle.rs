//! A shared object that is cheap to call.

use std::{ops::Deref, ptr::NonNull, sync::Arc};

/// An `Arc` that knows where its value is. That of a trait object works this out at every use, from
/// the alignment in the vtable.
pub struct Handle<T: ?Sized> {
    value: NonNull<T>,
    _owner: Arc<T>,
}

// SAFETY: it gives what its `Arc` gives.
unsafe impl<T: ?Sized + Send + Sync> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T: ?Sized + Send + Sync> Sync for Handle<T> {}

impl<T: ?Sized> From<Arc<T>> for Handle<T> {
    fn from(owner: Arc<T>) -> Self {
        Self { value: NonNull::from(&*owner), _owner: owner }
    }
}

impl<T: ?Sized> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the owner keeps the value alive, and shared.
        unsafe { self.value.as_ref() }
    }
}
