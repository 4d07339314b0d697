//! The memory that the kernel pins for the adapter: rings, and doorbell records.

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use ibvrs_abi::kernel::ioctl::RDMA_DRIVER_MLX5;
use ibvrs_core::{Doing, ParentDomain, Result, lock};
use ibvrs_uverbs::{mmio, page_size};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::mman::{MmapAdvise, madvise};

/// Two records must not share a cache line, and some processors have lines this long.
const RECORD: usize = 128;

/// What a ring is for, as `mlx5dv.h` numbers them for a program's allocator.
#[derive(Clone, Copy)]
pub enum Kind {
    Qp = 1,
    Srq = 4,
    Cq = 5,
}

/// Zeroed pages.
pub struct Buffer {
    start: NonNull<u8>,
    source: Source,
}

enum Source {
    Mapping { _pages: MmapRaw },
    Program { parent: Arc<ParentDomain>, kind: u64 },
}

// SAFETY: it is an address and its owner. Those who use it say why the bytes are theirs.
unsafe impl Send for Buffer {}
// SAFETY: likewise.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(length: usize) -> Result<Self> {
        let doing = format_args!("allocate a queue of {length} bytes");
        let pages = MmapRaw::from(MmapOptions::new().len(length.max(1)).map_anon().doing(doing)?);
        let start = NonNull::new(pages.as_mut_ptr()).expect("no mapping is at address 0");
        // Before Linux 5.12, a store after `fork` would move this process off the pages that the adapter
        // has. A child gets zeros instead, and can still close the device.
        // SAFETY: it changes nothing in this process.
        unsafe { madvise(start.cast(), pages.len(), MmapAdvise::MADV_WIPEONFORK) }.doing(doing)?;
        Ok(Self { start, source: Source::Mapping { _pages: pages } })
    }

    /// The same from the allocator of a parent domain, if that has one and wants to.
    pub fn for_ring(length: usize, kind: Kind, parent: Option<&Arc<ParentDomain>>) -> Result<Self> {
        let (size, kind) = (
            length.max(1).next_multiple_of(page_size()),
            u64::from(RDMA_DRIVER_MLX5.0) << 32 | kind as u64,
        );
        let allocator = parent.and_then(|parent| parent.allocator.as_ref());
        let start = allocator.map(|it| it.alloc(size, page_size(), kind)).transpose()?.flatten();
        let Some((start, parent)) = start.zip(parent.cloned()) else { return Self::new(length) };
        // SAFETY: an allocator gives that many bytes.
        unsafe { start.write_bytes(0, size) };
        Ok(Self { start, source: Source::Program { parent, kind } })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// As the kernel wants it.
    pub fn address(&self) -> u64 {
        self.start.expose_provenance().get() as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Source::Program { parent, kind } = &self.source {
            // SAFETY: the memory is from there, and this was its owner.
            parent.allocator.iter().for_each(|it| unsafe { it.free(self.start, *kind) });
        }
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
