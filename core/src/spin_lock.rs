//! The lock of a queue.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU16, Ordering::*};

use lock_api::{GuardSend, Mutex, MutexGuard, RawMutex};
use syscalls::{Sysno, syscall};

/// It is seldom contended, so taking it is one atomic instruction and a branch. A waiter yields the
/// processor, since the holder may have lost its own or be in a long copy.
pub type SpinLock<T> = Mutex<RawSpinLock, T>;
/// A held [`SpinLock`].
pub type SpinGuard<'a, T> = MutexGuard<'a, RawSpinLock, T>;

/// 1 while it is held. x86 cannot test and set a bit of a narrower word.
pub struct RawSpinLock(AtomicU16);

// SAFETY: only the thread whose `fetch_or` found the bit clear has the lock, and it acquires what the
// last holder released.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self(AtomicU16::new(0));

    type GuardMarker = GuardSend;

    #[inline(always)]
    fn lock(&self) {
        if self.try_lock() {
            return;
        }
        std::hint::cold_path();
        while self.is_locked() || !self.try_lock() {
            // In line, since a call would make every function that takes a lock save its registers.
            // SAFETY: it takes no argument, and changes nothing that the program can see.
            let _ = unsafe { syscall!(Sysno::sched_yield) };
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.0.fetch_or(1, Acquire) & 1 == 0
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.0.store(0, Release);
    }

    #[inline(always)]
    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != 0
    }
}

/// A [`SpinLock`] that is left out where the program has promised to use one thread.
pub type QueueLock<T> = Mutex<RawQueueLock, T>;
/// A held [`QueueLock`].
pub type QueueGuard<'a, T> = MutexGuard<'a, RawQueueLock, T>;

pub struct RawQueueLock {
    lock: RawSpinLock,
    is_needed: bool,
}

/// Makes a [`QueueLock`].
///
/// # Safety
///
/// Unless it `is_needed`, something else keeps it from being held twice at once.
pub unsafe fn queue_lock<T>(value: T, is_needed: bool) -> QueueLock<T> {
    Mutex::from_raw(RawQueueLock { lock: RawSpinLock::INIT, is_needed }, value)
}

impl RawQueueLock {
    /// Whether taking it is an atomic instruction.
    #[inline(always)]
    pub fn is_needed(&self) -> bool {
        self.is_needed
    }
}

// SAFETY: it is the spin lock, or else the caller of `queue_lock` excludes a second holder.
unsafe impl RawMutex for RawQueueLock {
    const INIT: Self = Self { lock: RawSpinLock::INIT, is_needed: true };

    type GuardMarker = GuardSend;

    #[inline(always)]
    fn lock(&self) {
        if self.is_needed {
            self.lock.lock();
        }
    }

    fn try_lock(&self) -> bool {
        !self.is_needed || self.lock.try_lock()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        // SAFETY: it is held, or else nothing looks at the word. The store is cheaper than a test.
        unsafe { self.lock.unlock() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_under_it_is_lost() {
        let count = SpinLock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(count.into_inner(), 200_000);
    }
}
