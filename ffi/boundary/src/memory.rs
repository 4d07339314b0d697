//! Running out of memory without ending the process.
//!
//! Rust aborts when an ordinary allocation fails, and under `RLIMIT_AS` or `RLIMIT_DATA` any of them
//! can. So each library holds a reserve. An allocation that fails frees it and tries again, which lets
//! the call in progress finish. Calls that make an object then fail with `ENOMEM`, until the reserve can
//! be had again. The calls that use and destroy objects live on what it left.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr::null_mut,
    sync::atomic::{
        AtomicPtr,
        Ordering::{AcqRel, Relaxed},
    },
};

use ibvrs_core::{Errno, Error, Result};

/// It is never touched. glibc grows its heap by 128 KiB more than it was asked for.
const SIZE: Layout = Layout::new::<[u8; 512 << 10]>();

static RESERVE: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// For a call that is about to make an object.
pub fn check_room() -> Result<()> {
    if RESERVE.load(Relaxed).is_null() {
        // SAFETY: the size is not zero.
        let block = unsafe { System.alloc(SIZE) };
        if block.is_null() {
            return Err(Error::new(Errno::ENOMEM, "the process is out of memory"));
        }
        // Another thread may have been as quick.
        replace_reserve(block);
    }
    Ok(())
}

fn replace_reserve(block: *mut u8) {
    let old = RESERVE.swap(block, AcqRel);
    if !old.is_null() {
        // SAFETY: `check_room` allocated it with this layout, and the swap made it this thread's alone.
        unsafe { System.dealloc(old, SIZE) };
    }
}

/// The C library's allocator, with the reserve behind it.
pub struct Allocator;

#[inline]
fn with_reserve(attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let block = attempt();
    if !block.is_null() {
        return block;
    }
    replace_reserve(null_mut());
    attempt()
}

// SAFETY: every block is `System`'s, and a call of that which fails has changed nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `System` asks what this trait asks of our caller.
        with_reserve(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        with_reserve(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`, and after a failure the block is still there for the second attempt.
        with_reserve(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
