//! Children, memory, and what a peer would do with the file.

use std::{
    ffi::c_int,
    fs,
    io::Write,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    panic::{self, AssertUnwindSafe},
    ptr,
};

use ibvrs_shareable::{Extent, Share, file};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, Pid},
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub fn pages(count: usize) -> usize {
    count * rustix::param::page_size()
}

pub fn start_child(body: impl FnOnce()) -> Pid {
    // SAFETY: the harness's other threads hold no lock that the child takes.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }.unwrap() {
        return child;
    }
    // SAFETY: it only sets a timer, which ends a child that hangs.
    unsafe { libc::alarm(120) };
    let failed = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: it does not return.
    unsafe { libc::_exit(failed.into()) }
}

pub fn succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

/// Runs a test with `IBVRS_SHM_DIRECT=0`.
pub fn indirect(body: impl FnOnce()) {
    isolated(c"0", body);
}

/// Runs a test with `IBVRS_SHM_DIRECT=1`.
pub fn direct(body: impl FnOnce()) {
    isolated(c"1", body);
}

fn isolated(setting: &std::ffi::CStr, body: impl FnOnce()) {
    static HOOK: std::sync::Once = std::sync::Once::new();
    // What the harness captures in a child is lost.
    HOOK.call_once(|| panic::set_hook(Box::new(|why| _ = writeln!(std::io::stderr(), "{why}"))));
    succeeds(start_child(|| {
        // SAFETY: there is one thread.
        unsafe { libc::setenv(c"IBVRS_SHM_DIRECT".as_ptr(), setting.as_ptr(), 1) };
        body();
    }));
}

/// Filters this thread's system calls: `listed` decides these, and `others` the rest.
pub fn filter(calls: &[i64], listed: SeccompAction, others: SeccompAction) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, others, listed, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

pub fn deny_userfaultfd() {
    filter(&[libc::SYS_userfaultfd], SeccompAction::Errno(libc::EPERM as _), SeccompAction::Allow);
}

/// Starts a thread that is not the library's, and does nothing.
pub fn start_bystander() {
    std::thread::spawn(|| {
        loop {
            std::thread::park();
        }
    });
}

/// How many bytes of memory the file holds.
pub fn file_usage() -> usize {
    file().unwrap().metadata().unwrap().blocks() as usize * 512
}

/// Bytes that stay mapped until a test says otherwise.
#[derive(Clone, Copy)]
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

    /// Private pages full of `byte`, between two that keep them from merging with a stack.
    pub fn new(count: usize, byte: u8) -> Self {
        let fenced = Self::map(0, pages(count + 2), libc::PROT_NONE, libc::MAP_PRIVATE);
        fenced.pages(1..count + 1).map_anew(byte)
    }

    pub fn map_anew(self, byte: u8) -> Self {
        Self::map(self.start, self.length, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
        self.fill(byte);
        self
    }

    pub fn bytes(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, length: range.len() }
    }

    pub fn pages(self, range: Range<usize>) -> Self {
        self.bytes(pages(range.start)..pages(range.end))
    }

    pub fn try_share(self) -> Share {
        // SAFETY: no other thread changes the mapping.
        unsafe { Share::new(self.start, self.length, true) }
    }

    #[track_caller]
    pub fn share(self, expected: Extent) -> Share {
        let share = self.try_share();
        assert_eq!(share.extent(), expected);
        share
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: it is mapped.
        unsafe { ptr::write_bytes(self.start as *mut u8, byte, self.length) };
    }

    pub fn holds(self, byte: u8) -> bool {
        // SAFETY: it is mapped.
        (0..self.length)
            .all(|at| unsafe { ((self.start + at) as *const u8).read_volatile() } == byte)
    }

    pub fn peer_fills(self, byte: u8) {
        file().unwrap().write_all_at(&vec![byte; self.length], self.start as u64).unwrap();
    }

    pub fn peer_sees(self, byte: u8) -> bool {
        let mut bytes = vec![!byte; self.length];
        file().unwrap().read_exact_at(&mut bytes, self.start as u64).unwrap();
        bytes.iter().all(|&found| found == byte)
    }

    pub fn discard(self) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::madvise(self.start as _, self.length, libc::MADV_DONTNEED) }, 0);
    }

    pub fn protect(self, protection: c_int) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::mprotect(self.start as _, self.length, protection) }, 0);
    }

    pub fn unmap(self) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::munmap(self.start as _, self.length) }, 0);
    }

    /// The first page's permissions in `/proc/self/maps`, and whether it is of the file.
    pub fn mapping(self) -> Option<(String, bool)> {
        fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
            let mut words = line.split([' ', '-']).map(|word| usize::from_str_radix(word, 16));
            let range = words.next()?.ok()?..words.next()?.ok()?;
            let permissions = line.split(' ').nth(1)?.to_owned();
            range.contains(&self.start).then(|| (permissions, line.contains("ibvrs-shareable")))
        })
    }

    pub fn is_shared(self) -> bool {
        self.mapping() == Some(("rw-s".into(), true))
    }

    pub fn is_anonymous(self) -> bool {
        self.mapping() == Some(("rw-p".into(), false))
    }
}
