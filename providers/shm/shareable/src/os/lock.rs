//! A lock that knows its holder, so that a hook can tell when a signal's handler has re-entered it.

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::atomic::{
        AtomicU32, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use super::{address_of, syscall};

#[derive(Default)]
pub struct Lock<T> {
    /// The holder's `pthread_self`, or 0. Thread-local storage would allocate on first use.
    holder: AtomicUsize,
    /// The futex: 1 if a thread may be asleep.
    contended: AtomicU32,
    waiters: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

fn this_thread() -> usize {
    // SAFETY: it only reads the thread's own handle.
    unsafe { libc::pthread_self() as usize }
}

impl<T> Lock<T> {
    pub fn is_held_by_caller(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let taken = self.holder.compare_exchange(0, this_thread(), SeqCst, SeqCst);
        taken.ok().map(|_| Guard(self, PhantomData))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        if let Some(guard) = self.try_lock() {
            return guard;
        }
        self.waiters.fetch_add(1, Relaxed);
        let guard = loop {
            // A thread that was woken sets this again, on behalf of those that still sleep.
            self.contended.store(1, SeqCst);
            match self.try_lock() {
                Some(guard) => break guard,
                None => sleep_while(&self.contended, 1),
            }
        };
        self.waiters.fetch_sub(1, Relaxed);
        guard
    }
}

/// It may return early.
pub fn sleep_while(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value);
}

pub fn wake_one(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1);
}

fn futex(word: &AtomicU32, operation: i32, value: u32) {
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as usize;
    // SAFETY: the word outlives the call.
    let _ = unsafe { syscall(libc::SYS_futex, [address_of(word), operation, value as usize]) };
}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.holder.store(0, SeqCst);
        if self.0.contended.load(SeqCst) != 0 && self.0.contended.swap(0, SeqCst) != 0 {
            wake_one(&self.0.contended);
        }
    }
}
