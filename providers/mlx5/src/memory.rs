//! The memory that the kernel pins for the adapter: rings, and doorbell records.

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use ibvrs_core::{Doing, Result, lock};
use ibvrs_uverbs::{mmio, page_size};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::mman::{MmapAdvise, madvise};

/// Two records must not share a cache line, and some processors have lines this long.
const RECORD: usize = 128;

/// Zeroed pages.
pub struct Buffer(MmapRaw);

impl Buffer {
    pub fn new(length: usize) -> Result<Self> {
        let doing = format_args!("allocate a queue of {length} bytes");
        let pages = Self(MmapOptions::new().len(length.max(1)).map_anon().doing(doing)?.into());
        let start = pages.start();
        // Before Linux 5.12, a store after `fork` would move this process off the pages that the adapter
        // has. A child gets zeros instead, and can still close the device.
        // SAFETY: it changes nothing in this process.
        unsafe { madvise(start.cast(), pages.0.len(), MmapAdvise::MADV_WIPEONFORK) }
            .doing(doing)?;
        Ok(pages)
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: no mapping is at address 0.
        unsafe { NonNull::new_unchecked(self.0.as_mut_ptr()) }
    }

    /// As the kernel wants it.
    pub fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }
}

/// The two words by which the adapter learns how far this process has come in a queue.
pub struct Record {
    words: NonNull<u8>,
    pool: Records,
}

// SAFETY: the words are only stored to, atomically, and the pool keeps them mapped.
unsafe impl Send for Record {}
// SAFETY: likewise.
unsafe impl Sync for Record {}

/// Each page is pinned once, however many records it holds.
#[derive(Clone, Default)]
pub struct Records(Arc<Mutex<Pages>>);

#[derive(Default)]
struct Pages {
    all: Vec<Buffer>,
    free: Vec<usize>,
}

impl Records {
    /// Both words are 0.
    pub fn take(&self) -> Result<Record> {
        let mut pages = lock(&self.0);
        if pages.free.is_empty() {
            let page = Buffer::new(page_size())?;
            pages.free.extend(
                (0..page_size()).step_by(RECORD).rev().map(|at| page.address() as usize + at),
            );
            pages.all.push(page);
        }
        let words =
            pages.free.pop().and_then(|it| NonNull::new(std::ptr::with_exposed_provenance_mut(it)));
        let record = Record { words: words.expect("a new page has records"), pool: self.clone() };
        record.set_first(0);
        record.set_second(0);
        Ok(record)
    }
}

impl Record {
    pub fn address(&self) -> u64 {
        self.words.addr().get() as u64
    }

    /// The receives posted, or the CQEs read.
    #[inline(always)]
    pub fn set_first(&self, value: u32) {
        // SAFETY: the record is aligned, and its pool keeps it mapped.
        unsafe { mmio::write_u32(self.words, value.to_be_bytes()) }
    }

    /// The send blocks posted, or the request to arm.
    #[inline(always)]
    pub fn set_second(&self, value: u32) {
        // SAFETY: likewise, and it has two words.
        unsafe { mmio::write_u32(self.words.add(4), value.to_be_bytes()) }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        lock(&self.pool.0).free.push(self.words.addr().get());
    }
}
