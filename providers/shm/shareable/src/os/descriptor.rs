//! Descriptors, and reading `/proc` through them.

use std::{
    ffi::{CStr, c_int, c_long},
    fmt::{Arguments, Write},
    mem,
};

use arrayvec::{ArrayString, ArrayVec};
use ibvrs_core::Errno;

use super::{Result, address_of, syscall};

/// A descriptor in the table of the thread that made it, which is where it must be used and dropped.
pub struct Descriptor(usize);

impl Descriptor {
    /// # Safety
    ///
    /// The call's own conditions hold, and it returns a new descriptor.
    pub unsafe fn from_call<const N: usize>(number: c_long, arguments: [usize; N]) -> Result<Self> {
        // SAFETY: this function's contract has the call's own conditions hold.
        unsafe { syscall(number, arguments) }.map(Self)
    }

    pub fn open(path: Arguments<'_>, flags: c_int) -> Result<Self> {
        Self::open_in(libc::AT_FDCWD as usize, path, flags)
    }

    /// Opens a file of this directory for reading.
    pub fn open_entry(&self, path: Arguments<'_>) -> Result<Self> {
        Self::open_in(self.0, path, libc::O_RDONLY)
    }

    fn open_in(directory: usize, path: Arguments<'_>, flags: c_int) -> Result<Self> {
        let mut text = ArrayString::<64>::new();
        write!(text, "{path}\0").map_err(|_| Errno::ENAMETOOLONG)?;
        let arguments = [directory, address_of(text.as_ptr()), (flags | libc::O_CLOEXEC) as usize];
        // SAFETY: the path ends with a NUL.
        unsafe { Self::from_call(libc::SYS_openat, arguments) }
    }

    /// A counter that is readable once it has been [signalled](Self::signal).
    pub fn event() -> Result<Self> {
        // SAFETY: it takes no pointer.
        unsafe { Self::from_call(libc::SYS_eventfd2, [0, libc::EFD_CLOEXEC as usize]) }
    }

    pub fn signal(&self) {
        // SAFETY: the kernel reads eight bytes. An event counter that is not full takes them.
        let _ = unsafe { syscall(libc::SYS_write, [self.0, address_of(&1u64), 8]) };
    }

    pub fn number(&self) -> usize {
        self.0
    }

    /// Makes a function that sleeps until one of them is readable, and says which are. It allocates nothing.
    ///
    /// `poll` would refuse more descriptors than `RLIMIT_NOFILE`, which a sandbox may lower to 0 later.
    pub fn waiter<const N: usize>(all: [&Self; N]) -> impl FnMut() -> [bool; N] + use<N> {
        let numbers = all.map(Self::number);
        let count = numbers.into_iter().max().map_or(0, |last| last + 1);
        let mut set = vec![0u64; count.div_ceil(64)];
        move || {
            numbers.iter().for_each(|fd| set[fd / 64] |= 1 << (fd % 64));
            // SAFETY: the set has that many bits.
            let waited =
                unsafe { syscall(libc::SYS_pselect6, [count, address_of(set.as_mut_ptr())]) };
            numbers.map(|fd| waited.is_ok() && set[fd / 64] >> (fd % 64) & 1 != 0)
        }
    }

    /// The file's device and inode.
    pub fn identity(&self) -> Result<[u64; 2]> {
        // SAFETY: zeros are a `stat`, which is what the kernel fills.
        unsafe {
            let mut status: libc::stat = mem::zeroed();
            syscall(libc::SYS_fstat, [self.0, address_of(&raw mut status)])?;
            Ok([status.st_dev, status.st_ino])
        }
    }

    pub fn seek(&self, offset: usize, whence: c_int) -> Result<usize> {
        // SAFETY: it takes no pointer.
        unsafe { syscall(libc::SYS_lseek, [self.0, offset, whence as usize]) }
    }

    pub fn read_at(&self, into: &mut [u8], offset: usize) -> Result<usize> {
        let arguments = [self.0, address_of(into.as_mut_ptr()), into.len(), offset];
        // SAFETY: the buffer has that length.
        unsafe { syscall(libc::SYS_pread64, arguments) }
    }

    /// # Safety
    ///
    /// `argument` is what `request` takes, and the request's own conditions hold.
    pub unsafe fn ioctl<T>(&self, request: u32, argument: *mut T) -> Result<()> {
        // SAFETY: the descriptor is open, and by this function's contract the argument suits the request.
        unsafe { syscall(libc::SYS_ioctl, [self.0, request as usize, address_of(argument)]) }
            .map(drop)
    }

    /// Shows `find` the first 256 bytes of each line, until it has an answer.
    pub fn find_line<T>(&self, mut find: impl FnMut(&[u8]) -> Option<T>) -> Result<Option<T>> {
        let (mut buffer, mut line, mut offset) = ([0; 1024], ArrayVec::<u8, 256>::new(), 0);
        loop {
            let length = self.read_at(&mut buffer, offset)?;
            if length == 0 {
                return Ok(None);
            }
            offset += length;
            for &byte in &buffer[..length] {
                if byte != b'\n' {
                    let _ = line.try_push(byte);
                } else if let Some(found) = find(&line.take()) {
                    return Ok(Some(found));
                }
            }
        }
    }

    /// Shows `find` each entry of this directory whose name is a number, until it has an answer.
    pub fn find_entry<T>(&self, mut find: impl FnMut(u32) -> Option<T>) -> Result<Option<T>> {
        const LENGTH: usize = mem::offset_of!(libc::dirent64, d_reclen);
        const NAME: usize = mem::offset_of!(libc::dirent64, d_name);

        let mut buffer = [0u8; 1024];
        self.seek(0, libc::SEEK_SET)?;
        loop {
            let arguments = [self.0, address_of(&raw mut buffer), buffer.len()];
            // SAFETY: the buffer has that length.
            let length = unsafe { syscall(libc::SYS_getdents64, arguments) }?;
            if length == 0 {
                return Ok(None);
            }
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let name = CStr::from_bytes_until_nul(&rest[NAME..]).unwrap_or_default();
                let number = name.to_str().ok().and_then(|name| name.parse().ok());
                if let Some(found) = number.and_then(&mut find) {
                    return Ok(Some(found));
                }
                rest = &rest[u16::from_ne_bytes([rest[LENGTH], rest[LENGTH + 1]]).into()..];
            }
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { syscall(libc::SYS_close, [self.0]) };
    }
}

/// The words of a line, up to the first that is not text.
pub fn words(line: &[u8]) -> impl Iterator<Item = &str> {
    let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.map_while(|word| str::from_utf8(word).ok())
}

pub fn hexadecimal(word: &str) -> Option<usize> {
    usize::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}
