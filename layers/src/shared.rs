//! Words and mappings that several processes share. Nothing that is read from them is trusted as an index.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    marker::PhantomData,
    ops::Deref,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::*},
};

use memmap2::{MmapOptions, MmapRaw};
use nix::{
    fcntl::posix_fallocate,
    sys::resource::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};
use zerocopy::FromBytes;

/// The nanoseconds of `CLOCK_MONOTONIC`, which all processes agree on.
pub fn now() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| (time.tv_sec() * 1_000_000_000 + time.tv_nsec()).cast_unsigned())
}

macro_rules! words {
    ($($name:ident $atomic:ident $type:ident,)*) => {$(
        /// A number that orders nothing else.
        #[derive(FromBytes)]
        #[repr(transparent)]
        pub struct $name(pub(crate) $atomic);

        impl $name {
            /// Its value.
            #[inline(always)]
            pub fn get(&self) -> $type {
                self.0.load(Relaxed)
            }

            #[inline(always)]
            pub(crate) fn set(&self, value: impl Into<$type>) {
                self.0.store(value.into(), Relaxed);
            }

            /// Adds, beside any other thread, and returns the sum.
            #[inline(always)]
            pub(crate) fn add(&self, more: $type) -> $type {
                self.0.fetch_add(more, Relaxed).wrapping_add(more)
            }
        }
    )*};
}

words! { U32 AtomicU32 u32, U64 AtomicU64 u64, }

/// Text of up to eight bytes for each word.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Text<const WORDS: usize>([U64; WORDS]);

impl<const WORDS: usize> Text<WORDS> {
    /// Its value, with `?` for each control character.
    pub fn get(&self) -> String {
        let bytes = self.0.iter().flat_map(|word| word.get().to_ne_bytes());
        let bytes = Vec::from_iter(bytes.take_while(|&byte| byte != 0));
        String::from_utf8_lossy(&bytes).replace(char::is_control, "?")
    }

    pub(crate) fn set(&self, text: &str) {
        let mut bytes = text.bytes();
        for word in &self.0 {
            word.set(u64::from_ne_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))));
        }
    }
}

/// A struct that is made of this module's words alone.
///
/// # Safety
///
/// All of its bytes are in atomics or padding, so that any process may change them at any time.
pub unsafe trait Words: FromBytes + Sync + Sized {
    /// Sets all to zero.
    fn clear(&self) {
        let start = std::ptr::from_ref(self).cast::<AtomicU64>();
        const { assert!(align_of::<Self>() >= 8) };
        // SAFETY: the struct is aligned to words, and nobody reads a record while it is cleared.
        unsafe { start.cast_mut().write_bytes(0, size_of::<Self>() / 8) };
    }
}

// SAFETY: it is one atomic.
unsafe impl Words for U32 {}
// SAFETY: likewise.
unsafe impl Words for U64 {}

/// Declares [`Words`].
macro_rules! records {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($fields:tt)* })*) => {$(
        #[derive(zerocopy::FromBytes)]
        #[repr(C)]
        $(#[$meta])*
        $vis struct $name { $($fields)* }

        // SAFETY: its fields are words, and arrays and records of them.
        #[allow(unsafe_code)]
        unsafe impl $crate::shared::Words for $name {}
    )*};
}
pub(crate) use records;

/// A part of a file, or anonymous memory.
pub struct Area(MmapRaw);

impl Area {
    /// Gives the file this part, in memory that cannot run out later.
    pub fn create(file: &File, offset: u64, length: usize) -> io::Result<Self> {
        // Going past the limit would raise a signal.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < offset + length as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        posix_fallocate(file, offset.cast_signed(), length as i64)?;
        Self::open(file, offset, length)
    }

    pub fn open(file: &File, offset: u64, length: usize) -> io::Result<Self> {
        let is_there = offset.checked_add(length as u64).is_some_and(|end| {
            offset.is_multiple_of(64) && file.metadata().is_ok_and(|found| end <= found.len())
        });
        if !is_there {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        MmapOptions::new().offset(offset).len(length).map_raw(file).map(Self)
    }

    pub fn anonymous(length: usize) -> io::Result<Self> {
        MmapOptions::new().len(length).map_anon().map(|memory| Self(memory.into()))
    }

    /// Keeps it from forked children.
    pub fn keep_from_children(&self) -> io::Result<()> {
        self.0.advise(memmap2::Advice::DontFork)
    }

    #[inline(always)]
    pub fn records<T: Words>(&self) -> &[T] {
        const { assert!(align_of::<T>() <= 64) };
        // SAFETY: the mapping starts at a multiple of 64 and lasts as long as `self`, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<T>()) }
    }
}

/// Opens one of these files. A link is not followed.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Makes one, for this user alone.
pub fn create(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    // The umask may have taken even the owner's rights.
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600)).map(|()| file)
}

/// A file that is one `T`.
pub struct Mapped<T>(Area, PhantomData<T>);

impl<T: Words> Mapped<T> {
    pub fn create(file: &File) -> io::Result<Self> {
        Area::create(file, 0, size_of::<T>()).map(|area| Self(area, PhantomData))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        Area::open(file, 0, size_of::<T>()).map(|area| Self(area, PhantomData))
    }

    pub fn anonymous() -> io::Result<Self> {
        Area::anonymous(size_of::<T>()).map(|area| Self(area, PhantomData))
    }
}

impl<T: Words> Deref for Mapped<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0.records()[0]
    }
}

/// A number that no other running thread of the process has.
#[inline(always)]
pub fn this_thread() -> u64 {
    let pointer;
    // SAFETY: it only reads the thread pointer, as `pthread_self` would after a call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, pure, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem));
    }
    pointer
}

/// The latest records of their keys' hashes, which saves the data path a search of the board.
pub struct Shortcuts<T: 'static>([AtomicPtr<T>; 256]);

impl<T> Default for Shortcuts<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicPtr::default()))
    }
}

impl<T: Sync> Shortcuts<T> {
    #[inline(always)]
    fn place(&self, key: u64) -> &AtomicPtr<T> {
        &self.0[(key as u32).wrapping_mul(0x9e37_79b1) as usize >> 24]
    }

    pub fn set(&self, key: u64, record: &'static T) {
        self.place(key).store(std::ptr::from_ref(record).cast_mut(), Release);
    }

    /// It may be the record of another key by now.
    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<&'static T> {
        // SAFETY: it is NULL, or a reference that lasts for ever.
        unsafe { self.place(key).load(Acquire).as_ref() }
    }
}

/// Whether a read of `fd` would return at once. It may be any number.
pub fn is_readable(fd: i32) -> bool {
    let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the array has one element, and a descriptor that is not open is only reported.
    unsafe { libc::poll(&raw mut wanted, 1, 0) != 0 }
}

/// Whether a read of `fd` can wait. It may be any number.
pub fn blocks(fd: i32) -> bool {
    // SAFETY: the command takes no pointer, and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFL) & libc::O_NONBLOCK == 0 }
}
