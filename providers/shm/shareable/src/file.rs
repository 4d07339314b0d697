//! The sparse file that holds a process's shared pages. A page's offset is the address that it had when
//! it came in, so regions need no descriptor or index each, and overlapping ones share their pages.
//!
//! Where `RLIMIT_FSIZE` makes the file shorter than the address space, offsets wrap round to *positions*.
//! The page of notices comes last.

#![allow(unsafe_code)]

use std::ops::Range;

use ibvrs_core::Errno;

use crate::os::{self, Descriptor, Mapping, Result, address_of, syscall, threads};

/// Higher addresses are never shared.
pub const CAPACITY: usize = 1 << if cfg!(target_arch = "x86_64") { 47 } else { 48 };

/// Peers map the file in aligned parts of this size.
pub const WINDOW: usize = 64 << 20;

/// How much of the file is for pages: a power of two that is at least a window, or nothing.
#[derive(Clone, Copy)]
pub struct Span(usize);

impl Span {
    pub fn of(file: &Descriptor) -> Result<Self> {
        file.seek(0, libc::SEEK_END)?.checked_sub(os::page_size()).map(Self).ok_or(Errno::EPROTO)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether different offsets can have one position.
    pub fn wraps(self) -> bool {
        self.0 < CAPACITY
    }

    /// Of as many of these offsets as are contiguous with the first.
    pub fn positions(self, offsets: &Range<usize>) -> Range<usize> {
        let start = offsets.start % self.0;
        start..(start + offsets.len()).min(self.0)
    }

    pub fn notices(self) -> Range<usize> {
        self.0..self.0 + os::page_size()
    }
}

/// What another process needs to open an owner's file: the thread whose table has it, the descriptor,
/// the device and the inode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Locator(pub [u64; 4]);

impl Locator {
    pub(crate) fn identity(&self) -> [u64; 2] {
        [self.0[2], self.0[3]]
    }

    /// It needs no help from the owner.
    pub(crate) fn open(&self) -> Result<Descriptor> {
        // In another PID namespace, or after the owner's death, the path names something else, which
        // must not even be opened.
        let [thread, number, ..] = self.0;
        let path = Descriptor::open(format_args!("/proc/{thread}/fd/{number}"), libc::O_PATH)?;
        if path.identity()? != self.identity() {
            return Err(Errno::ESRCH);
        }
        // It may get the number of a closed standard descriptor. What the program then prints is an
        // append, which the seals refuse.
        let flags = libc::O_RDWR | libc::O_APPEND;
        let file = Descriptor::open(format_args!("/proc/thread-self/fd/{}", path.number()), flags)?;
        if file.identity()? == self.identity() { Ok(file) } else { Err(Errno::ESRCH) }
    }
}

/// It lives in the worker's table.
pub struct File {
    pub descriptor: Descriptor,
    pub locator: Locator,
    pub span: Span,
}

impl File {
    pub fn create() -> Result<Self> {
        let flags = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) as usize;
        let name = address_of(c"ibvrs-shareable".as_ptr());
        // SAFETY: the name ends with a NUL.
        let descriptor = unsafe { Descriptor::from_call(libc::SYS_memfd_create, [name, flags]) }?;
        let (number, [device, inode]) = (descriptor.number(), descriptor.identity()?);
        let thread = threads::id_in_proc().unwrap_or(0);
        let locator = Locator([thread as u64, number as u64, device, inode]);

        // Going over the limit would raise SIGXFSZ.
        let limit = os::limit(libc::RLIMIT_FSIZE as _).unwrap_or(u64::MAX);
        let room = limit.checked_sub(os::page_size() as u64).ok_or(Errno::EFBIG)? as usize;
        let has_pages = room >= WINDOW && locator.open().is_ok();
        let span = Span(if has_pages { CAPACITY.min(1 << room.ilog2()) } else { 0 });
        let seals = (libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL) as usize;
        // SAFETY: neither takes a pointer.
        unsafe {
            syscall(libc::SYS_ftruncate, [number, span.notices().end])?;
            syscall(libc::SYS_fcntl, [number, libc::F_ADD_SEALS as usize, seals])?;
        }
        Ok(Self { descriptor, locator, span })
    }

    /// Frees these pages, which then read as zeros.
    pub fn punch(&self, offsets: &Range<usize>) -> Result<()> {
        let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as usize;
        let mut rest = offsets.clone();
        while !rest.is_empty() {
            let positions = self.span.positions(&rest);
            let arguments = [self.descriptor.number(), mode, positions.start, positions.len()];
            // SAFETY: it takes no pointer, and no reference is ever made to the file's pages.
            unsafe { syscall(libc::SYS_fallocate, arguments) }?;
            rest.start += positions.len();
        }
        Ok(())
    }

    /// A shared mapping of contiguous offsets.
    pub fn map(&self, offsets: &Range<usize>) -> Result<Mapping> {
        Mapping::shared(&self.descriptor, &self.span.positions(offsets))
    }
}

/// A private copy of contiguous offsets of a file. Holes are stepped over, so they stay free on both sides.
pub fn copy(file: &Descriptor, offsets: &Range<usize>) -> Result<Mapping> {
    let Range { start, end } = Span::of(file)?.positions(offsets);
    let mut copy = Mapping::anonymous(offsets.len())?;
    // SAFETY: it is new.
    let bytes = unsafe { copy.bytes() };
    let mut at = start;
    while at < end {
        at = match file.seek(at, libc::SEEK_DATA) {
            Ok(data) if data < end => data,
            Ok(_) | Err(Errno::ENXIO) => break,
            Err(errno) => return Err(errno),
        };
        let hole = file.seek(at, libc::SEEK_HOLE)?.min(end);
        while at < hole {
            at += file.read_at(&mut bytes[at - start..hole - start], at)?;
        }
    }
    Ok(copy)
}
