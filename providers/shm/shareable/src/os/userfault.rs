//! The two uses of a userfaultfd: hearing of unmappings, and holding threads off some pages.

use std::{ops::Range, ptr, sync::atomic::AtomicU64};

use ibvrs_core::Errno;
use linux_raw_sys::{general::*, ioctl::*};

use super::{Descriptor, Result, address_of, syscall};

const API: u64 = 0xaa;
const UFFDIO_MOVE: u32 = libc::_IOWR::<uffdio_move>(API as u32, _UFFDIO_MOVE) as u32;
const MODE_MISSING: u64 = 1 << 0;
const MODE_WP: u64 = 1 << 1;

/// Room for a `uffd_msg`: the kind of event in the first byte, and then its three arguments.
pub type Message = [AtomicU64; 4];

/// What has happened to watched pages.
pub enum Event {
    Unmapped(Range<usize>),
    /// They are about to be discarded by `madvise`.
    Discarded(Range<usize>),
    Moved {
        from: Range<usize>,
        to: usize,
    },
}

impl Event {
    pub fn decode([header, first, second, third]: [u64; 4]) -> Option<Self> {
        let [first, second, third] = [first, second, third].map(|word| word as usize);
        match header.to_ne_bytes()[0].into() {
            UFFD_EVENT_UNMAP => Some(Self::Unmapped(first..second)),
            UFFD_EVENT_REMOVE => Some(Self::Discarded(first..second)),
            UFFD_EVENT_REMAP => {
                Some(Self::Moved { from: first..first.saturating_add(third), to: second })
            }
            _ => None,
        }
    }

    pub fn pages(&self) -> &Range<usize> {
        let (Self::Unmapped(pages) | Self::Discarded(pages) | Self::Moved { from: pages, .. }) =
            self;
        pages
    }
}

struct Userfault(Descriptor);

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

impl Userfault {
    fn open(flags: u32) -> Result<Self> {
        let flags = (flags | O_CLOEXEC | O_NONBLOCK) as usize;
        // SAFETY: it takes no pointer.
        unsafe { Descriptor::from_call(libc::SYS_userfaultfd, [flags]) }.map(Self)
    }

    /// It may be tried again with fewer.
    fn enable(&self, features: u32) -> Result<()> {
        let mut api = uffdio_api { api: API, features: features.into(), ioctls: 0 };
        // SAFETY: the request takes this struct.
        unsafe { self.0.ioctl(UFFDIO_API, &raw mut api) }
    }

    fn register(&self, pages: &Range<usize>, mode: u64) -> Result<()> {
        let mut request = uffdio_register { range: range(pages), mode, ioctls: 0 };
        // SAFETY: the request takes this struct, and changes no byte.
        unsafe { self.0.ioctl(UFFDIO_REGISTER, &raw mut request) }
    }

    fn ask(&self, request: u32, pages: &Range<usize>) {
        // SAFETY: unregistering and waking take a range, and change no byte. They fail only where
        // there is nothing left to do.
        let _ = unsafe { self.0.ioctl(request, &mut range(pages)) };
    }
}

/// Reports what happens to the watched mappings. Whoever causes an event sleeps until it is read.
pub struct Watcher(Userfault);

impl Watcher {
    pub fn open() -> Result<Self> {
        // No page is ever protected, so there is no fault to handle, and no privilege is needed.
        let fd = Userfault::open(UFFD_USER_MODE_ONLY).or_else(|_| Userfault::open(0))?;
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        // The asynchronous mode of Linux 6.7 admits mappings of any kind.
        fd.enable(events | UFFD_FEATURE_WP_ASYNC).or_else(|_| fd.enable(events))?;
        Ok(Self(fd))
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.0.0
    }

    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        self.0.register(pages, MODE_WP)
    }

    pub fn unwatch(&self, pages: &Range<usize>) {
        self.0.ask(UFFDIO_UNREGISTER, pages);
    }

    /// Whether there was an event.
    pub fn read(&self, into: &Message) -> bool {
        let arguments = [self.0.0.number(), address_of(into), size_of::<Message>()];
        // SAFETY: the buffer has that length, and may be written through a shared reference.
        unsafe { syscall(libc::SYS_read, arguments) }.is_ok()
    }

    /// Whether a mapping has changed whose event has not yet been read.
    pub fn is_behind(&self) -> bool {
        // SAFETY: the kernel refuses for that reason first, and otherwise for the null pointer.
        unsafe { self.0.0.ioctl(UFFDIO_WRITEPROTECT, ptr::null_mut::<()>()) == Err(Errno::EAGAIN) }
    }
}

/// A userfaultfd that nobody reads: a thread that faults sleeps until the pages are released.
pub struct Freezer {
    fd: Userfault,
    /// Whether a system call that touches the pages sleeps too. Otherwise it fails with `EFAULT`.
    pub holds_system_calls: bool,
    /// Whether [`take`](Self::take) works, which needs Linux 6.8.
    pub can_take: bool,
}

impl Freezer {
    pub fn open() -> Result<Self> {
        let privileged = Userfault::open(0);
        let holds_system_calls = privileged.is_ok();
        let fd = privileged.or_else(|_| Userfault::open(UFFD_USER_MODE_ONLY))?;
        let can_take = fd.enable(UFFD_FEATURE_MOVE).is_ok();
        if !can_take {
            fd.enable(0)?;
        }
        Ok(Self { fd, holds_system_calls, can_take })
    }

    /// Takes charge of the pages, which no other userfaultfd may have. With `missing`, touching an
    /// absent one sleeps.
    pub fn register(&self, pages: &Range<usize>, missing: bool) -> Result<()> {
        self.fd.register(pages, if missing { MODE_WP | MODE_MISSING } else { MODE_WP })
    }

    /// Makes writers of the pages that are present sleep. It fails unless all are still registered.
    pub fn protect(&self, pages: &Range<usize>) -> Result<()> {
        let mut request = uffdio_writeprotect { range: range(pages), mode: 1 };
        // SAFETY: the request takes this struct, and changes no byte.
        unsafe { self.fd.0.ioctl(UFFDIO_WRITEPROTECT, &raw mut request) }
    }

    pub fn release(&self, pages: &Range<usize>) {
        self.fd.ask(UFFDIO_UNREGISTER, pages);
        self.fd.ask(UFFDIO_WAKE, pages);
    }

    /// Moves pages to the empty, registered mapping at `to`, and returns how many bytes it moved. It
    /// stops at a page that anything has pinned, which no other interface reveals.
    ///
    /// # Safety
    ///
    /// The pages are registered as `missing`, and are given back or replaced before their release.
    pub unsafe fn take(&self, pages: &Range<usize>, to: usize) -> usize {
        // SAFETY: nobody sees that the pages are absent.
        unsafe { self.transfer(UFFDIO_MOVE, pages, to) }
    }

    /// Fills the absent pages at `to` with copies of these.
    ///
    /// # Safety
    ///
    /// They were [taken](Self::take) from there.
    pub unsafe fn give_back(&self, pages: &Range<usize>, to: usize) {
        // SAFETY: the owner gets the bytes that it had. Moving needs no memory, so it is tried first.
        unsafe {
            let moved = self.transfer(UFFDIO_MOVE, pages, to);
            self.transfer(UFFDIO_COPY, &(pages.start + moved..pages.end), to + moved);
        }
    }

    /// # Safety
    ///
    /// `request` is to move or to copy, and the owners of both ranges expect that.
    unsafe fn transfer(&self, request: u32, from: &Range<usize>, to: usize) -> usize {
        let mut done = 0;
        while done < from.len() {
            let [dst, src, len] =
                [to + done, from.start + done, from.len() - done].map(|it| it as _);
            let mut argument = uffdio_move { dst, src, len, mode: 0, move_: 0 };
            // SAFETY: the two requests' structs are laid out alike.
            let outcome = unsafe { self.fd.0.ioctl(request, &raw mut argument) };
            done += argument.move_.max(0) as usize;
            if outcome != Err(Errno::EAGAIN) {
                break;
            }
        }
        done
    }
}
