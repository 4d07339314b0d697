//! Counts the calls that a thread makes to this program's allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.set(COUNT.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Runs `body`, which must allocate nothing.
#[track_caller]
pub fn without_allocating<T>(body: impl FnOnce() -> T) -> T {
    let before = COUNT.get();
    let result = body();
    assert_eq!(COUNT.get() - before, 0, "allocations");
    result
}

#[test]
#[should_panic(expected = "allocations")]
fn an_allocation_is_noticed() {
    without_allocating(|| std::hint::black_box(vec![1]));
}
