//! From the number in a completion to its queue.

#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

use rustc_hash::FxHashMap;

const NUMBER: u32 = 0xff_ffff;

/// The queues that complete on one CQ, under that CQ's lock. So whatever number a completion carries, it
/// reaches no queue that another thread is polling or destroying.
pub struct Directory<T> {
    /// Completions come in runs. The number is one that no queue has if the pointer dangles.
    latest: (u32, NonNull<T>),
    all: FxHashMap<u32, Arc<T>>,
}

// SAFETY: the pointer is to a value that the map shares.
unsafe impl<T: Send + Sync> Send for Directory<T> {}

impl<T> Default for Directory<T> {
    fn default() -> Self {
        Self { latest: Self::NONE, all: FxHashMap::default() }
    }
}

impl<T> Directory<T> {
    const NONE: (u32, NonNull<T>) = (u32::MAX, NonNull::dangling());

    /// Lists a queue, or with `None` takes it off the list.
    pub fn set(&mut self, number: u32, queue: Option<Arc<T>>) {
        self.latest = Self::NONE;
        match queue {
            Some(queue) => self.all.insert(number, queue),
            None => self.all.remove(&number),
        };
    }

    /// This is apart, since the map's code would take the registers of a poll's loop.
    #[inline(never)]
    fn look_up(&mut self, number: u32) -> Option<()> {
        self.latest = (number, NonNull::from(&**self.all.get(&number)?));
        Some(())
    }

    /// The same queue as [`get`](Self::get), but only if that returned it last.
    #[inline(always)]
    pub fn latest(&self, number: u32) -> Option<&T> {
        let queue = (self.latest.0 == number & NUMBER).then_some(self.latest.1)?;
        // SAFETY: the number is not that of `NONE`, so the map has the queue.
        Some(unsafe { queue.as_ref() })
    }

    /// The queue with the number in the low 24 bits.
    #[inline(always)]
    pub fn get(&mut self, number: u32) -> Option<&T> {
        let number = number & NUMBER;
        if self.latest.0 != number {
            std::hint::cold_path();
            self.look_up(number)?;
        }
        // SAFETY: the number is not that of `NONE`, so the map has the queue.
        Some(unsafe { self.latest.1.as_ref() })
    }
}
