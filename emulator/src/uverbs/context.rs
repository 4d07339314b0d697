//! One open of the device, and the adapter's memory that the program maps through it.
//!
//! At its first command, the program's descriptor is replaced by one of a memfd. So its mappings need to
//! be checked, but not emulated.

#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeMap,
    fs::File,
    io::{Seek, SeekFrom},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    rc::Rc,
    sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_core::{Doing, Errno};
use memmap2::{MmapOptions, MmapRaw};
use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
    unistd::{SysconfVar, sysconf},
};
use slab::Slab;

use super::{Result, events::EventFile};
use crate::{process::Memory, sandbox::Notification};

const FILE_SIZE: u64 = 1 << 40;
/// mlx5 has pages at fixed offsets below this.
const FIRST_OFFSET: u64 = 1 << 28;

pub fn page_size() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u64)
}

struct Pages {
    file: File,
    /// The length of each region, by its offset.
    lengths: RefCell<BTreeMap<u64, u64>>,
}

pub struct Context {
    pub number: u32,
    /// What the driver keeps. It is there once `GET_CONTEXT` has succeeded.
    pub driver: OnceCell<Box<dyn Any>>,
    pub(super) events: OnceCell<Rc<EventFile>>,
    objects: RefCell<Slab<Rc<dyn Any>>>,
    pages: Rc<Pages>,
    next_offset: Cell<u64>,
    /// This saves opening it for each command.
    _memory: Rc<Memory>,
}

impl Context {
    /// Returns the device and the inode of the program's new descriptor too.
    pub fn open(
        number: u32,
        call: &Notification<'_>,
        memory: Rc<Memory>,
    ) -> ibvrs_core::Result<((u64, u64), Self)> {
        let doing = "make the file of a context";
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"uverbs", flags).doing(doing)?);
        file.set_len(FILE_SIZE).doing(doing)?;
        // At the end of a file that cannot grow, a write that the filter lets through fails.
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK))
            .doing(doing)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut theirs = File::options().read(true).write(true).open(path).doing(doing)?;
        theirs.seek(SeekFrom::End(0)).and_then(|_| theirs.lock()).doing(doing)?;
        call.give(theirs.as_fd(), Some(call.fd)).doing("replace the program's descriptor")?;
        let identity = file.metadata().map(|it| (it.dev(), it.ino())).doing(doing)?;
        let context = Self {
            number,
            driver: OnceCell::new(),
            events: OnceCell::new(),
            objects: RefCell::default(),
            pages: Rc::new(Pages { file, lengths: RefCell::default() }),
            next_offset: FIRST_OFFSET.into(),
            _memory: memory,
        };
        Ok((identity, context))
    }

    /// The program's open file carries a lock. Like the kernel's context, it lasts until the last
    /// descriptor and the last mapping have gone, however their process ended.
    pub fn is_open(&self) -> bool {
        self.pages.file.try_lock().is_err()
    }

    /// Returns the object's handle.
    pub fn add(&self, object: Rc<impl Any>) -> u32 {
        self.objects.borrow_mut().insert(object) as u32
    }

    pub fn find<T: Any>(&self, handle: impl Into<u64>) -> Result<Rc<T>> {
        let object = self.objects.borrow().get(handle.into() as usize).cloned();
        object.and_then(|object| object.downcast().ok()).ok_or(Errno::EINVAL)
    }

    /// The kernel has another error for this.
    pub fn find_to_destroy<T: Any>(&self, handle: u64) -> Result<Rc<T>> {
        let is_known = self.objects.borrow().contains(handle as usize);
        if is_known { self.find(handle) } else { Err(Errno::ENOENT) }
    }

    /// Frees a handle, unless other objects depend on its object.
    pub fn remove<T: Any>(&self, handle: u64) -> Result<Rc<T>> {
        let object = self.find_to_destroy::<T>(handle)?;
        if Rc::strong_count(&object) > 2 {
            return Err(Errno::EBUSY);
        }
        self.objects.borrow_mut().remove(handle as usize);
        Ok(object)
    }

    /// New memory of the adapter's.
    pub fn region(&self, length: u64) -> Result<Region> {
        let (offset, length) = (self.next_offset.get(), length.next_multiple_of(page_size()));
        self.next_offset.set(offset + length);
        self.region_at(offset, length)
    }

    /// The same at a page number that the driver's interface fixes.
    pub fn fixed_page(&self, number: u64) -> Result<Region> {
        self.region_at(number * page_size(), page_size())
    }

    fn region_at(&self, offset: u64, length: u64) -> Result<Region> {
        let mapping =
            MmapOptions::new().offset(offset).len(length as usize).map_raw(&self.pages.file);
        let mapping = mapping.ok().filter(|_| offset + length <= FILE_SIZE).ok_or(Errno::ENOMEM)?;
        self.pages.lengths.borrow_mut().insert(offset, length);
        Ok(Region { pages: self.pages.clone(), offset, mapping })
    }

    pub fn check_mmap(&self, offset: u64, length: u64) -> Result<()> {
        let length = length.checked_next_multiple_of(page_size()).unwrap_or(0);
        trace!("context {} mmap offset={offset:#x} length={length:#x}\n", self.number);
        if self.pages.lengths.borrow().get(&offset) != Some(&length) {
            violation!(
                "mmap of {length:#x} bytes at offset {offset:#x}, which no command gave out"
            );
            return Err(Errno::EINVAL);
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        trace!("context {} closed with {} objects\n", self.number, self.objects.borrow().len());
    }
}

/// Memory of the adapter's, which the program may be using at any time.
pub struct Region {
    pages: Rc<Pages>,
    pub offset: u64,
    mapping: MmapRaw,
}

impl Region {
    pub fn length(&self) -> u64 {
        self.mapping.len() as u64
    }

    /// # Safety
    ///
    /// `T` is an atomic integer.
    unsafe fn atomics<T>(&self) -> &[T] {
        // SAFETY: the pages stay mapped, the file cannot shrink, and any bytes are valid atomics.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.as_ptr().cast(),
                self.mapping.len() / size_of::<T>(),
            )
        }
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: it is an atomic integer.
        unsafe { self.atomics() }
    }

    pub fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: it is an atomic integer.
        unsafe { &self.atomics()[offset / 4] }
    }

    pub fn double_word(&self, offset: usize) -> u64 {
        // SAFETY: it is an atomic integer.
        unsafe { self.atomics::<AtomicU64>()[offset / 8].load(Acquire) }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        std::iter::zip(into, &self.bytes()[offset..])
            .for_each(|(to, from)| *to = from.load(Relaxed));
    }

    /// Whoever sees one of the bytes sees all that was written before it.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        std::iter::zip(&self.bytes()[offset..], bytes)
            .for_each(|(to, from)| to.store(*from, Release));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.pages.lengths.borrow_mut().remove(&self.offset);
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.pages.file, flags, self.offset as i64, self.length() as i64);
    }
}
