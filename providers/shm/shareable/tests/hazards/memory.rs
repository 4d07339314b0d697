//! The program's memory, and what it can do to it.

use std::{
    ffi::{c_int, c_long},
    fs,
    ops::Range,
    ptr,
    sync::atomic::AtomicUsize,
};

use nix::errno::Errno;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const REPLACING: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;

pub fn pages(count: usize) -> usize {
    // SAFETY: it only reads a constant.
    count * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize
}

/// A system call that bypasses the C library, as those of Go and of rustix do. The search of the
/// program's code misses it, as it does code that is loaded afterwards.
pub fn inline_call(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> usize {
    let result;
    // SAFETY: a test changes only its own mappings.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(ibvrs_shareable::own_system_call!(), inlateout("rax") number as usize => result, in("rdi") a,
            in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f, out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(ibvrs_shareable::own_system_call!(), in("x8") number, inlateout("x0") a => result, in("x1") b,
            in("x2") c, in("x3") d, in("x4") e, in("x5") f);
    }
    assert!(result as isize >= 0, "system call {number} gave {}", result as isize);
    result
}

/// Bytes that stay mapped until a test says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub start: usize,
    pub length: usize,
}

impl Memory {
    pub fn map(start: usize, length: usize, protection: c_int, flags: c_int) -> Self {
        let flags = flags | libc::MAP_ANONYMOUS;
        // SAFETY: a test replaces only its own mappings.
        let start = unsafe { libc::mmap(start as _, length, protection, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self { start: start as usize, length }
    }

    /// Private pages full of `byte`, between two that keep them from merging with their neighbours.
    pub fn new(count: usize, byte: u8) -> Self {
        let fenced = Self::map(0, pages(count + 2), libc::PROT_NONE, libc::MAP_PRIVATE);
        fenced.pages(1..count + 1).map_anew(byte)
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr() as usize, length: bytes.len() }
    }

    pub fn map_anew(self, byte: u8) -> Self {
        Self::map(self.start, self.length, READ_WRITE, REPLACING);
        self.fill(byte);
        self
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.length
    }

    pub fn bytes(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, length: range.len() }
    }

    pub fn pages(self, range: Range<usize>) -> Self {
        self.bytes(pages(range.start)..pages(range.end))
    }

    pub fn page(self, index: usize) -> Self {
        self.pages(index..index + 1)
    }

    pub fn word(self) -> &'static AtomicUsize {
        // SAFETY: it is aligned, and stays mapped.
        unsafe { AtomicUsize::from_ptr(self.start as _) }
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: it is mapped.
        unsafe { ptr::write_bytes(self.start as *mut u8, byte, self.length) };
    }

    pub fn holds(self, byte: u8) -> bool {
        // SAFETY: it is mapped.
        *unsafe { std::slice::from_raw_parts(self.start as *const u8, self.length) }
            == *vec![byte; self.length]
    }

    pub fn advise(self, advice: c_int) {
        // SAFETY: nothing refers to it.
        Errno::result(unsafe { libc::madvise(self.start as _, self.length, advice) }).unwrap();
    }

    pub fn protect(self, protection: c_int) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::mprotect(self.start as _, self.length, protection) }, 0);
    }

    pub fn lock(self) {
        // SAFETY: it changes no byte.
        assert_eq!(unsafe { libc::mlock(self.start as _, self.length) }, 0);
    }

    pub fn unmap(self) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::munmap(self.start as _, self.length) }, 0);
    }

    pub fn remap(self, length: usize, flags: c_int, target: usize) -> Result<Self, Errno> {
        // SAFETY: nothing refers to it.
        let start = unsafe { libc::mremap(self.start as _, self.length, length, flags, target) };
        Errno::result(start).map(|start| Self { start: start as usize, length })
    }

    /// The first page's entry in `smaps`.
    fn entry(self) -> Option<String> {
        let text = fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = text.lines().skip_while(|line| {
            let mut words = line.split([' ', '-']).map(|word| usize::from_str_radix(word, 16));
            !matches!((words.next(), words.next()), (Some(Ok(start)), Some(Ok(end))) if (start..end).contains(&self.start))
        });
        Some(format!("{} {} ", lines.next()?, lines.find(|line| line.starts_with("VmFlags"))?))
    }

    pub fn is_mapped(self) -> bool {
        self.entry().is_some()
    }

    /// Whether the first page has these permissions, or this one of the `VmFlags`.
    pub fn has(self, word: &str) -> bool {
        self.entry().unwrap().contains(&format!(" {word} "))
    }

    pub fn is_shared(self) -> bool {
        self.has("rw-s") && self.has("/memfd:ibvrs-shareable")
    }

    pub fn is_anonymous(self) -> bool {
        self.has("rw-p") && self.has("00:00")
    }
}
