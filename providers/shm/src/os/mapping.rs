//! Views of memory that other processes change.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use ibvrs_core::{Doing, Result};
use memmap2::{MmapMut, MmapOptions, MmapRaw};

/// A type that can be referred to while another process writes anything to it.
///
/// # Safety
///
/// It consists of atomic integers and padding, and is aligned to no more
/// than a page. Declare structs with [`shared_struct!`](crate::shared_struct), which checks that.
pub unsafe trait Shared: Sync {}

// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU64 {}
// SAFETY: it consists of its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// Declares `repr(C)` structs whose fields are all [`Shared`], and which therefore are too.
#[macro_export]
#[doc(hidden)]
macro_rules! shared_struct {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$doc:meta])* $visibility:vis $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$meta])*
        #[repr(C)]
        pub struct $name { $($(#[$doc])* $visibility $field: $type,)* }

        #[allow(unsafe_code)]
        // SAFETY: the bounds require it of each field.
        unsafe impl $crate::os::Shared for $name where $($type: $crate::os::Shared),* {}
    )*};
}

/// A shared mapping of the start of a file.
pub struct Area(MmapRaw);

impl Area {
    pub fn map(file: BorrowedFd<'_>, length: usize) -> Result<Self> {
        let mapping = MmapOptions::new().len(length).map_raw(file.as_raw_fd());
        // After `mlockall`, each peer would use up more of the program's limit on locked memory.
        let mapping = mapping.inspect(|mapping| _ = mapping.unlock());
        mapping.map(Self).doing(format_args!("map {length} bytes of shared memory"))
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// A `T` that is all zeros, and not shared after all.
pub fn zeroed<T: Shared>() -> Box<T> {
    // SAFETY: any bytes are a `T`.
    unsafe { Box::new_zeroed().assume_init() }
}

/// Tells the process that made it from a forked child, without a system call.
pub struct Home(MmapRaw);

impl Home {
    pub fn new() -> Result<Self> {
        let mut page = MmapMut::map_anon(1).doing("map a page")?;
        page[0] = 1;
        // SAFETY: it changes only what a child sees, and nothing else is in this page.
        let status = unsafe { libc::madvise(page.as_mut_ptr().cast(), 1, libc::MADV_WIPEONFORK) };
        nix::Error::result(status).doing("mark a page to be wiped on fork")?;
        Ok(Self(page.into()))
    }

    #[inline(always)]
    pub fn is_here(&self) -> bool {
        // SAFETY: the byte is 1, or 0 in a child.
        unsafe { AtomicBool::from_ptr(self.0.as_mut_ptr().cast()) }.load(Relaxed)
    }
}

/// Starts to fetch a cache line that another processor has written.
#[inline(always)]
pub fn prefetch<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and cannot fault.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) at.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = at;
}

/// Starts to take a cache line from the processors that have read it.
#[inline(always)]
pub fn prefetch_to_write<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the same.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) at.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = at;
}
