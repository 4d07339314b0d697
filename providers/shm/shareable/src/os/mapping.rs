//! Mappings that are made aside, filled, and then put in place in one step.

use std::{
    ffi::c_int,
    mem,
    ops::Range,
    ptr, slice,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use ibvrs_core::Errno;

use super::{Descriptor, Result, page_size, syscall};

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

pub fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

/// `madvise`, of a kind that changes no contents.
pub fn advise(pages: &Range<usize>, advice: c_int) -> Result<()> {
    debug_assert!(![libc::MADV_DONTNEED, libc::MADV_FREE, libc::MADV_REMOVE].contains(&advice));
    // SAFETY: no byte changes.
    unsafe { syscall(libc::SYS_madvise, [pages.start, pages.len(), advice as usize]) }.map(drop)
}

/// Faults pages in as pinning them would, and so finds out whether they are mapped with these rights.
pub fn fault_in(pages: &Range<usize>, writable: bool) -> Result<()> {
    static LACKING: AtomicBool = AtomicBool::new(false);

    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    if !LACKING.load(Relaxed) {
        match advise(pages, advice) {
            Err(Errno::EINVAL) if advise(&(0..0), advice).is_err() => LACKING.store(true, Relaxed),
            outcome => return outcome,
        }
    }
    // Before Linux 5.14, only whether they are mapped can be asked.
    synchronize(pages, libc::MS_ASYNC)
}

pub fn is_locked(pages: &Range<usize>) -> bool {
    synchronize(pages, libc::MS_INVALIDATE) == Err(Errno::EBUSY)
}

fn synchronize(pages: &Range<usize>, flags: c_int) -> Result<()> {
    // SAFETY: without `MS_SYNC` it only inspects the mappings.
    unsafe { syscall(libc::SYS_msync, [pages.start, pages.len(), flags as usize]) }.map(drop)
}

/// A hint for a mapping of ours, far below the program's and with room to grow.
///
/// The kernel would choose the hole that the program has just made. But a program with one thread may
/// count on that staying free, and map over it.
fn out_of_the_way() -> usize {
    const STRIDE: usize = 128 << 20;
    const PLACES: usize = 512;
    static NEXT: AtomicUsize = AtomicUsize::new(0);

    let top = libc::munmap as *const () as usize / STRIDE * STRIDE;
    top.saturating_sub((PLACES / 2 + NEXT.fetch_add(1, Relaxed) % PLACES) * STRIDE)
}

/// A mapping of ours, which is unmapped when this is dropped.
pub struct Mapping(Range<usize>);

impl Mapping {
    /// Private zeros.
    pub fn anonymous(length: usize) -> Result<Self> {
        Self::new(out_of_the_way(), length, ANONYMOUS, usize::MAX, 0)
    }

    /// Private zeros, where the program's own `mmap` would have put them.
    pub fn for_the_program(length: usize) -> Result<Self> {
        Self::new(0, length, ANONYMOUS, usize::MAX, 0)
    }

    /// Private zeros in place of whatever is at these addresses.
    ///
    /// # Safety
    ///
    /// Whoever owns that memory expects this.
    pub unsafe fn replacing(pages: &Range<usize>, protection: c_int) -> Result<Self> {
        let flags = (ANONYMOUS | libc::MAP_FIXED) as usize;
        let arguments = [pages.start, pages.len(), protection as usize, flags, usize::MAX];
        // SAFETY: the caller answers for what was there.
        unsafe { syscall(libc::SYS_mmap, arguments) }.map(|_| Self(pages.clone()))
    }

    /// Private zeros at these addresses, if they are free.
    pub fn anonymous_at(pages: &Range<usize>) -> Result<Self> {
        let mapping = Self::new(pages.start, pages.len(), ANONYMOUS, usize::MAX, 0)?;
        if mapping.0 == *pages { Ok(mapping) } else { Err(Errno::ENOMEM) }
    }

    /// Part of a file, each page of which is copied when it is first written.
    pub fn copy_on_write(file: &Descriptor, offsets: &Range<usize>) -> Result<Self> {
        Self::new(out_of_the_way(), offsets.len(), libc::MAP_PRIVATE, file.number(), offsets.start)
    }

    /// Part of a file. Children do not inherit it.
    pub fn shared(file: &Descriptor, offsets: &Range<usize>) -> Result<Self> {
        let mapping = Self::new(
            out_of_the_way(),
            offsets.len(),
            libc::MAP_SHARED,
            file.number(),
            offsets.start,
        )?;
        advise(&mapping.0, libc::MADV_DONTFORK).map(|()| mapping)
    }

    /// Like [`shared`](Self::shared), but it is neither filled nor counted under `mlockall`, and is
    /// left out of core dumps.
    pub fn sparse(file: &Descriptor, offsets: &Range<usize>) -> Result<Self> {
        let mut mapping = Self::shared(file, &(offsets.start..offsets.start + page_size()))?;
        // SAFETY: it changes no byte.
        let _ = unsafe { syscall(libc::SYS_munlock, [mapping.0.start, page_size()]) };
        advise(&mapping.0, libc::MADV_DONTDUMP)?;
        mapping.resize(offsets.len()).map(|()| mapping)
    }

    fn new(hint: usize, length: usize, flags: c_int, file: usize, offset: usize) -> Result<Self> {
        let arguments = [hint, length, READ_WRITE as usize, flags as usize, file, offset];
        // SAFETY: without `MAP_FIXED` the kernel chooses free addresses.
        let start = unsafe { syscall(libc::SYS_mmap, arguments) }?;
        Ok(Self(start..start + length.next_multiple_of(page_size())))
    }

    /// # Safety
    ///
    /// Nothing else uses these pages, or unmaps them.
    pub unsafe fn adopt(pages: Range<usize>) -> Self {
        Self(pages)
    }

    pub fn range(&self) -> &Range<usize> {
        &self.0
    }

    /// Leaves it mapped, and returns where.
    pub fn leak(self) -> usize {
        mem::ManuallyDrop::new(self).0.start
    }

    /// It may move.
    pub fn resize(&mut self, length: usize) -> Result<()> {
        let arguments = [self.0.start, self.0.len(), length, libc::MREMAP_MAYMOVE as usize];
        // SAFETY: the mapping is ours, and nothing borrows from it.
        let start = unsafe { syscall(libc::SYS_mremap, arguments) }?;
        self.0 = start..start + length;
        Ok(())
    }

    pub fn protect(&mut self, protection: c_int) -> Result<()> {
        let arguments = [self.0.start, self.0.len(), protection as usize];
        // SAFETY: the mapping is ours, and nothing borrows from it.
        unsafe { syscall(libc::SYS_mprotect, arguments) }.map(drop)
    }

    /// # Safety
    ///
    /// It is still writable, and no other mapping changes its pages meanwhile.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and the caller rules out other writers.
        unsafe { slice::from_raw_parts_mut(pointer(self.0.start), self.0.len()) }
    }

    /// Copies as many bytes as it holds from `source`.
    ///
    /// # Safety
    ///
    /// Those are readable, and this is still writable.
    pub unsafe fn fill_from(&mut self, source: usize) {
        // SAFETY: by this function's contract the source is readable, and this mapping writable, for its length.
        unsafe { pointer::<u8>(self.0.start).copy_from(pointer(source), self.0.len()) };
    }

    /// Replaces what is at `target`. Another thread finds the old pages there, or the new.
    ///
    /// # Safety
    ///
    /// Whoever owns that memory expects what these pages hold, with this protection.
    pub unsafe fn place(mut self, target: usize, protection: c_int) -> Result<()> {
        if protection != READ_WRITE {
            self.protect(protection)?;
        }
        let (length, flags) = (self.0.len(), (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize);
        // SAFETY: these pages are ours, and the caller answers for the others.
        unsafe { syscall(libc::SYS_mremap, [self.0.start, length, length, flags, target]) }?;
        self.leak();
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours. If it cannot be split from its neighbours, it leaks.
        let _ = unsafe { syscall(libc::SYS_munmap, [self.0.start, self.0.len()]) };
    }
}
