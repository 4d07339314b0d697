//! A ring shared with the kernel.
//!
//! There are no shared indices. The producer sets `SIW_WQE_VALID` in an entry's flags once the rest
//! is written, and the consumer clears the flags when it is done with the entry.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem::offset_of,
    ptr::NonNull,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, Ordering::*, fence},
};

use ibvrs_abi::kernel::siw::*;
use ibvrs_core::{Errno, Error, Result, SpinGuard, SpinLock, WorkError};
use ibvrs_uverbs::{Mapping, Uverbs};

/// Where the flags are, in all three kinds of entry.
const FLAGS: usize = offset_of!(siw_sqe, flags);
const _: () = assert!(FLAGS == offset_of!(siw_rqe, flags) && FLAGS == offset_of!(siw_cqe, flags));

/// A ring of `T`s.
#[derive(Debug)]
pub struct Ring<T> {
    /// `None` for a ring of no entries.
    mapping: Option<Mapping>,
    /// Zero or a power of two.
    count: u32,
    cursor: SpinLock<Cursor>,
    entries: PhantomData<fn(T) -> T>,
}

#[derive(Debug)]
struct Cursor {
    /// The next entry that this side uses, before it is reduced modulo `count`.
    next: u32,
    /// The flags of the entries written since `next`. They are stored on commit, since the kernel
    /// takes any flags at all to mean that an entry is there.
    staged: Vec<u16>,
}

impl<T> Ring<T> {
    /// Maps `count` entries and `trailer` more bytes.
    pub fn map(uverbs: &Uverbs, key: u64, count: u32, trailer: usize) -> Result<Self> {
        if count != 0 && !count.is_power_of_two() {
            return Err(Error::new(Errno::EPROTO, "the kernel's ring has an unexpected size"));
        }
        let length = count as usize * size_of::<T>() + trailer;
        let mapping = (length != 0).then(|| uverbs.map(key, length)).transpose()?;
        let cursor = Cursor { next: 0, staged: Vec::with_capacity(count as usize) }.into();
        Ok(Self { mapping, count, cursor, entries: PhantomData })
    }

    #[inline(always)]
    fn start(&self) -> *mut T {
        self.mapping.as_ref().map_or(std::ptr::null_mut(), |mapping| mapping.as_mut_ptr().cast())
    }

    /// The entry at `position`, in a ring that has entries.
    #[inline(always)]
    fn entry(&self, position: u32) -> *mut T {
        self.start().wrapping_add((position & (self.count - 1)) as usize)
    }

    /// Locks a ring of work requests.
    #[inline(always)]
    pub fn producer(&self) -> Producer<'_, T> {
        let mut cursor = self.cursor.lock();
        cursor.staged.clear();
        Producer { ring: self, cursor }
    }
}

impl Ring<siw_cqe> {
    /// Locks the ring, unless it has no completion.
    #[inline(always)]
    pub fn consumer(&self) -> Option<Consumer<'_>> {
        let cursor = self.cursor.lock();
        (self.count != 0 && self.is_valid(cursor.next))
            .then(|| Consumer { ring: self, cursor: SpinGuard::leak(cursor).into() })
    }

    /// # Safety
    ///
    /// This thread has forgotten a [`consumer`](Self::consumer), and not yet dropped the result of this.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Consumer<'_> {
        // SAFETY: the consumer that was forgotten has left this thread the lock.
        Consumer { ring: self, cursor: unsafe { NonNull::new_unchecked(self.cursor.data_ptr()) } }
    }

    /// The flags of the entry at `position`, in a ring that has entries.
    #[inline(always)]
    fn flags(&self, position: u32) -> &AtomicU8 {
        // SAFETY: the flags are in the mapping, and both sides access them atomically.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.entry(position)).flags) }
    }

    #[inline(always)]
    fn is_valid(&self, position: u32) -> bool {
        u16::from(self.flags(position).load(Acquire)) & SIW_WQE_VALID != 0
    }

    /// The word after the entries, if the ring was mapped with that trailer.
    #[inline(always)]
    pub fn control(&self) -> &AtomicU32 {
        let entries = self.count as usize;
        let length = self.mapping.as_ref().map_or(0, Mapping::len);
        assert!(length >= entries * size_of::<siw_cqe>() + size_of::<siw_cq_ctrl>());
        // SAFETY: it is in the mapping, as just checked, and both sides access it atomically.
        unsafe { AtomicU32::from_ptr(self.start().add(entries).cast()) }
    }
}

/// Reads a ring's oldest completion in place. The kernel gets its entry back when this is dropped.
pub struct Consumer<'a> {
    ring: &'a Ring<siw_cqe>,
    /// Its lock is held, without a guard.
    cursor: NonNull<Cursor>,
}

impl Consumer<'_> {
    #[inline(always)]
    fn position(&self) -> u32 {
        // SAFETY: a consumer has the lock.
        unsafe { self.cursor.as_ref() }.next
    }

    /// The entry is ours until its flags are cleared.
    #[inline(always)]
    pub fn entry(&self) -> NonNull<siw_cqe> {
        // SAFETY: a ring that has a completion is mapped, and not at zero.
        unsafe { NonNull::new_unchecked(self.ring.entry(self.position())) }
    }

    /// Goes on to the next completion, if there is one. In a ring of one entry, that would be this one.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        let is_there = self.ring.count > 1 && self.ring.is_valid(self.position().wrapping_add(1));
        if is_there {
            self.release();
        }
        is_there
    }

    #[inline(always)]
    fn release(&mut self) {
        self.ring.flags(self.position()).store(0, Release);
        // SAFETY: a consumer has the lock.
        unsafe { self.cursor.as_mut() }.next = self.position().wrapping_add(1);
    }
}

impl Drop for Consumer<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
        // SAFETY: a consumer has the lock, and the cursor is not used again.
        unsafe { self.ring.cursor.force_unlock() };
    }
}

/// Writes work requests that the kernel does not see until they are published.
pub struct Producer<'a, T> {
    ring: &'a Ring<T>,
    cursor: SpinGuard<'a, Cursor>,
}

impl<T> Producer<'_, T> {
    /// The flags of the entry `offset` past the cursor, in a ring that has entries.
    #[inline(always)]
    fn flags(&self, offset: u32) -> &AtomicU16 {
        let entry = self.ring.entry(self.cursor.next.wrapping_add(offset));
        // SAFETY: the flags are in the mapping, and both sides access them atomically.
        unsafe { AtomicU16::from_ptr(entry.byte_add(FLAGS).cast()) }
    }

    /// Takes the next entry, which is to have `flags`. The caller writes all its other fields.
    #[inline(always)]
    pub fn reserve(&mut self, flags: u16) -> Result<*mut T, WorkError> {
        let offset = self.cursor.staged.len() as u32;
        if offset == self.ring.count || self.flags(offset).load(Acquire) != 0 {
            return Err(WorkError::QueueFull(self.ring.count));
        }
        self.cursor.staged.push(flags | SIW_WQE_VALID);
        Ok(self.ring.entry(self.cursor.next.wrapping_add(offset)))
    }

    /// The entry that was reserved last, and the flags that it is to have.
    #[inline(always)]
    pub fn last(&mut self) -> Option<(*mut T, &mut u16)> {
        let offset = self.cursor.staged.len().checked_sub(1)?;
        let entry = self.ring.entry(self.cursor.next.wrapping_add(offset as u32));
        Some((entry, &mut self.cursor.staged[offset]))
    }

    /// How many entries have been reserved.
    #[inline(always)]
    pub fn staged(&self) -> usize {
        self.cursor.staged.len()
    }

    /// Hands the entries to the kernel, and unlocks.
    ///
    /// Returns whether the kernel may miss them: it will not while it still has the entry before.
    #[inline(always)]
    pub fn publish(mut self) -> bool {
        let count = self.cursor.staged.len() as u32;
        if count == 0 {
            return false;
        }
        for (offset, &flags) in (0..).zip(&self.cursor.staged) {
            self.flags(offset).store(flags, Release);
        }
        // Pairs with the kernel's barrier between clearing an entry and looking at the next.
        fence(SeqCst);
        let idle = count == self.ring.count || self.flags(u32::MAX).load(Relaxed) == 0;
        self.cursor.next = self.cursor.next.wrapping_add(count);
        idle
    }
}
