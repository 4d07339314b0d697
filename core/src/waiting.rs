//! Calls that own things while they wait, and can be cancelled all the same.
//!
//! Such a call is a future. What it owns is then in the future, and not in frames that cancellation
//! would unwind. It hands each blocking system call to [`drive`], which makes it from a frame with
//! no destructor, and which has the C library drop the future if the thread is cancelled there.

#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    future::poll_fn,
    mem::{ManuallyDrop, MaybeUninit, transmute},
    pin::{Pin, pin},
    ptr::NonNull,
    task::{Context, Poll, Waker},
};

use crate::uncancellable;

type Wait<'a> = NonNull<dyn FnMut() + 'a>;
type Cleanup = unsafe extern "C" fn(*mut c_void);
/// glibc's `struct _pthread_cleanup_buffer`.
type CleanupBuffer = MaybeUninit<[usize; 4]>;

thread_local! {
    /// What the future that this thread has just polled is waiting for.
    static WAIT: Cell<Option<Wait<'static>>> = const { Cell::new(None) };
}

unsafe extern "C" {
    // What `pthread_cleanup_push` and `_pop` were before they became macros around `setjmp`.
    fn _pthread_cleanup_push(buffer: *mut CleanupBuffer, routine: Cleanup, argument: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

unsafe extern "C-unwind" {
    fn pthread_testcancel();
}

/// Runs `wait`, which blocks in a cancellable system call and owns nothing meanwhile.
///
/// Only [`drive`] and [`block_on`] can run a future that awaits this.
pub async fn cancellation_point<R>(mut wait: impl FnMut() -> R) -> R {
    /// Keeps the pointer from outliving a future that is dropped before it is driven on.
    struct Offer;

    impl Drop for Offer {
        fn drop(&mut self) {
            WAIT.set(None);
        }
    }

    let outcome = Cell::new(None);
    let mut run = || outcome.set(Some(wait()));
    let (run, _offer): (Wait<'_>, _) = (NonNull::from(&mut run), Offer);
    poll_fn(|_| {
        outcome.take().map_or_else(
            || {
                // SAFETY: only the lifetime changes. `run` is pinned here until `Offer` is dropped.
                WAIT.set(Some(unsafe { transmute::<Wait<'_>, Wait<'static>>(run) }));
                Poll::Pending
            },
            Poll::Ready,
        )
    })
    .await
}

/// Takes a future as far as it goes without waiting.
#[inline]
pub fn advance<F: Future>(future: Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

fn wait() {
    if let Some(mut wait) = WAIT.take() {
        // SAFETY: it is set only while its future is alive and suspended, on this thread.
        unsafe { wait.as_mut()() }
    }
}

/// Runs a future to its end, in a call that is no cancellation point.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    uncancellable(|| {
        loop {
            match advance(future.as_mut()) {
                Some(output) => return output,
                None => wait(),
            }
        }
    })
}

/// Runs the future from `start` to its end, in a call that is a cancellation point. `step` is to
/// [`advance`] it.
///
/// # Safety
///
/// No caller up to the C boundary holds a value with a destructor, or catches a panic.
#[inline]
pub unsafe fn drive<F: Future, T: Copy>(
    start: impl FnOnce() -> F,
    step: impl Fn(Pin<&mut F>) -> Option<T> + Copy,
) -> T {
    unsafe extern "C" fn abandon<F>(future: *mut c_void) {
        // SAFETY: this is the future below, and the handler runs once.
        unsafe { future.cast::<F>().drop_in_place() }
    }

    let (mut future, mut buffer) = (ManuallyDrop::new(start()), CleanupBuffer::uninit());
    let future: *mut F = &raw mut *future;
    // SAFETY: the future and the buffer stay in place until the handler has run, which it does when
    // it is popped or the thread is cancelled. A panic ends the process.
    unsafe {
        _pthread_cleanup_push(&raw mut buffer, abandon::<F>, future.cast());
        pthread_testcancel();
        let output = loop {
            match uncancellable(|| step(Pin::new_unchecked(&mut *future))) {
                Some(output) => break output,
                None => wait(),
            }
        };
        _pthread_cleanup_pop(&raw mut buffer, 1);
        output
    }
}
