//! Mappings that are made aside, filled, and then put in place in one step.
//!
//! The system calls bypass the C library, where UCX and others hook them to learn that the program
//! has given memory up.

use std::{io, mem::ManuallyDrop, ops::Range, ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::memfd::Memfd;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

/// A mapping, which is unmapped when this is dropped.
pub struct Pages(Range<usize>);

impl Pages {
    /// Private zeros.
    pub fn anonymous(length: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses a free address.
        let at = unsafe { mm::mmap_anonymous(pointer(0), length, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self(at.expose_provenance()..at.addr() + length))
    }

    /// A private copy of part of the file.
    pub fn copy_of(memfd: &Memfd, offsets: &Range<usize>) -> io::Result<Self> {
        let copy = Self::anonymous(offsets.len())?;
        // SAFETY: nothing else knows of this memory.
        let bytes = unsafe { slice::from_raw_parts_mut(pointer(copy.0.start), offsets.len()) };
        memfd.read(offsets.start, bytes)?;
        Ok(copy)
    }

    /// Part of the file, emptied. Children do not inherit the mapping.
    pub fn shared(memfd: &Memfd, offsets: &Range<usize>) -> io::Result<Self> {
        memfd.punch(offsets)?;
        let pages = Self::of_file(memfd, offsets, MapFlags::SHARED)?;
        pages.advise(Advice::LinuxDontFork)?;
        Ok(pages)
    }

    /// Part of the file, each page of which is copied when it is first written.
    pub fn copy_on_write(memfd: &Memfd, offsets: &Range<usize>) -> io::Result<Self> {
        Self::of_file(memfd, offsets, MapFlags::PRIVATE)
    }

    fn of_file(memfd: &Memfd, offsets: &Range<usize>, flags: MapFlags) -> io::Result<Self> {
        let (offset, length) = (offsets.start as u64, offsets.len());
        // SAFETY: the kernel chooses a free address.
        let at = unsafe { mm::mmap(pointer(0), length, READ_WRITE, flags, &memfd.file, offset) }?;
        Ok(Self(at.expose_provenance()..at.addr() + length))
    }

    pub fn range(&self) -> &Range<usize> {
        &self.0
    }

    /// Sets the flag that tells these pages from a peer's view of them, should the program move
    /// them: see [`process::strays`](crate::process::strays).
    pub fn mark(&self) -> io::Result<()> {
        self.advise(Advice::Random)
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: no advice that this module gives changes the contents.
        Ok(unsafe { mm::madvise(pointer(self.0.start), self.0.len(), advice) }?)
    }

    /// Copies as many bytes as it holds from `source`.
    ///
    /// # Safety
    ///
    /// Those are readable, and nothing writes to them or uses these pages meanwhile.
    pub unsafe fn fill_from(&self, source: usize) {
        // One call is faster than a fault for each page, but either will do.
        let _ = self.advise(Advice::LinuxPopulateWrite);
        // SAFETY: the caller's promise.
        unsafe { pointer::<u8>(self.0.start).copy_from(pointer(source), self.0.len()) };
    }

    /// Replaces what is at `target`. Another thread finds the old pages there, or the new.
    ///
    /// # Safety
    ///
    /// Whoever owns that memory expects what these pages hold, with this protection.
    pub unsafe fn place(self, target: usize, protection: MprotectFlags) -> io::Result<()> {
        let (from, length) = (pointer(self.0.start), self.0.len());
        // SAFETY: these pages are ours, and the caller answers for the others.
        unsafe {
            mm::mprotect(from, length, protection)?;
            mm::mremap_fixed(from, length, length, MremapFlags::MAYMOVE, pointer(target))?;
        }
        let _moved = ManuallyDrop::new(self);
        Ok(())
    }

    /// Exchanges the pages for empty ones of the file, at the same address.
    pub fn share(&mut self, memfd: &Memfd) -> io::Result<()> {
        let protection = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the memory is ours.
        unsafe { Self::shared(memfd, &self.0)?.place(self.0.start, protection) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours. If it cannot be split from its neighbours, it leaks.
        let _ = unsafe { mm::munmap(pointer(self.0.start), self.0.len()) };
    }
}
