//! Keeping the memory of a destroyed object for a while.
//!
//! The inline functions of `verbs.h` read an object to find its context before any code of ours runs. So a use after
//! its destruction can be named only if that memory is still there, and is no other object's. Native objects are freed
//! through [`free`], and under `--check` so is all that a C provider frees.

use std::{cell::Cell, ffi::c_void, ptr::NonNull, sync::Mutex};

use ibvrs_core::lock;

use crate::hosted::redirect_import;

thread_local! {
    /// The object that this thread is destroying, and the block that held it, once that has been freed.
    static DYING: Cell<(usize, Option<NonNull<c_void>>)> = const { Cell::new((0, None)) };
}

/// A block of the C library's, which is freed when this is dropped.
pub(super) struct Block(NonNull<c_void>);

// SAFETY: it is only ever freed, which any thread may do.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: its owner has asked for that, and `free` has only put it off.
        unsafe { libc::free(self.0.as_ptr()) };
    }
}

/// Runs `destroy`, and keeps the block around `object` if that frees it.
pub(super) fn keeping<T>(object: u64, destroy: impl FnOnce() -> T) -> (T, Option<Block>) {
    let outer = DYING.replace((object as usize, None));
    let outcome = destroy();
    (outcome, DYING.replace(outer).1.map(Block))
}

/// # Safety
///
/// As for the C library's.
unsafe extern "C" fn free(block: *mut c_void) {
    let (object, kept) = DYING.get();
    // SAFETY: the block is NULL, whose size is 0, or is one of the C library's that its owner gives up.
    unsafe {
        match kept.is_none()
            && object != 0
            && object.wrapping_sub(block.addr()) < libc::malloc_usable_size(block)
        {
            true => DYING.set((object, NonNull::new(block))),
            false => libc::free(block),
        }
    }
}

/// Drops an object that C has had.
pub fn release<T>(object: Box<T>) {
    let object = Box::into_raw(object);
    // SAFETY: the library's allocator is the C library's, and an object is never empty.
    unsafe {
        object.drop_in_place();
        free(object.cast());
    }
}

/// Has the C provider that holds this address free through [`free`].
pub(super) fn intercept_free(provider: *const c_void) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    let _alone = lock(&ONE_AT_A_TIME);
    // SAFETY: a provider is never unloaded, and the function does what the one it replaces does.
    unsafe { redirect_import(provider, c"free", free as *const c_void) };
}
