//! What `/proc` says about this process: its mappings, its threads and its pinned memory.

use std::{fs, io, ops::Range, path::PathBuf};

use procfs_core::{
    FromBufRead,
    process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, VmFlags},
};
use rangemap::RangeMap;
use rustix::{
    fs::{Mode, OFlags},
    mm::MprotectFlags,
};

use crate::memfd::Memfd;

/// What is behind a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Private memory, apart from the main thread's stack and hugetlb pages.
    Anonymous,
    /// Our file, each page at its own offset.
    Shared,
    /// Our file, copied on write: what is left of pages that were restored without a freeze.
    Leftover,
    /// Anything else.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub backing: Backing,
    pub protection: MprotectFlags,
    /// Whether the calling thread's stack is in it. No thread can copy that without changing it.
    pub is_our_stack: bool,
}

impl Mapping {
    fn new(map: &MemoryMap, memfd: &Memfd) -> Self {
        let anonymous = match &map.pathname {
            MMapPath::Anonymous | MMapPath::Heap => true,
            MMapPath::Other(name) => name.starts_with("[anon:"),
            _ => false,
        };
        let backing = match (is_of(map, memfd), map.perms.contains(MMPermissions::SHARED)) {
            (true, true) if map.offset == map.address.0 => Backing::Shared,
            (true, false) => Backing::Leftover,
            (false, false) if anonymous => Backing::Anonymous,
            _ => Backing::Other,
        };
        let mut protection = MprotectFlags::empty();
        protection.set(MprotectFlags::READ, map.perms.contains(MMPermissions::READ));
        protection.set(MprotectFlags::WRITE, map.perms.contains(MMPermissions::WRITE));
        protection.set(MprotectFlags::EXEC, map.perms.contains(MMPermissions::EXECUTE));
        let is_our_stack = addresses(map).contains(&(&raw const backing).addr());
        Self { backing, protection, is_our_stack }
    }
}

fn addresses(map: &MemoryMap) -> Range<usize> {
    map.address.0 as usize..map.address.1 as usize
}

fn is_of(map: &MemoryMap, memfd: &Memfd) -> bool {
    (map.dev.0 as u32, map.dev.1 as u32, map.inode) == memfd.identity
}

fn read_maps(path: &str) -> io::Result<Vec<MemoryMap>> {
    // The parser refuses a file's name that is not UTF-8.
    let text = fs::read(path)?;
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&text).as_bytes());
    Ok(maps.map_err(io::Error::other)?.0)
}

/// The address space, as it was a moment ago.
pub struct Maps {
    mappings: RangeMap<usize, Mapping>,
    /// How many mappings the kernel keeps, which is more than can be told apart here.
    pub count: usize,
}

impl Maps {
    pub fn read(memfd: &Memfd) -> io::Result<Self> {
        let maps = read_maps("/proc/self/maps")?;
        let mappings = maps.iter().map(|map| (addresses(map), Mapping::new(map, memfd))).collect();
        Ok(Self { mappings, count: maps.len() })
    }

    /// The mapped parts of `range`.
    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = (Range<usize>, Mapping)> {
        let clip = |part: &Range<usize>| part.start.max(range.start)..part.end.min(range.end);
        self.mappings.overlapping(range).map(move |(part, &mapping)| (clip(part), mapping))
    }

    pub fn all(&self, backing: Backing) -> impl Iterator<Item = (Range<usize>, Mapping)> {
        let found = self.mappings.iter().filter(move |(_, mapping)| mapping.backing == backing);
        found.map(|(range, &mapping)| (range.clone(), mapping))
    }
}

/// Remapped pages that the program has since moved with `mremap`: their addresses, their offset in
/// the file, and their mapping. This is slow, since the kernel walks every page table for it.
pub fn strays(memfd: &Memfd) -> io::Result<Vec<(Range<usize>, usize, Mapping)>> {
    let maps = read_maps("/proc/self/smaps")?;
    let marked = maps.iter().filter(|map| map.extension.vm_flags.contains(VmFlags::RR));
    let moved = marked.filter(|map| is_of(map, memfd) && map.offset != map.address.0);
    Ok(moved.map(|map| (addresses(map), map.offset as usize, Mapping::new(map, memfd))).collect())
}

/// A number from `/proc/self/status`. This allocates nothing, so it can be called during a freeze.
fn status(field: &[u8]) -> Option<usize> {
    let file = rustix::fs::open(c"/proc/self/status", OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut text = [0; 4096];
    let length = rustix::io::read(file, &mut text).ok()?;
    let lines = text[..length].split_inclusive(|&byte| byte == b'\n');
    let value = lines.filter_map(|line| line.strip_prefix(field)?.strip_suffix(b"\n")).next()?;
    str::from_utf8(value).ok()?.split_whitespace().next()?.parse().ok()
}

/// Whether a device may hold some of our pages, and would go on using them after a move.
pub fn may_have_pins() -> bool {
    status(b"VmPin:") != Some(0)
}

/// Whether every other thread is one of shm0's.
///
/// They are known by name, because librdmacm starts some, and shares no variable with libibverbs.
pub fn is_alone() -> bool {
    let is_ours = |name: &PathBuf| fs::read(name).is_ok_and(|name| name.starts_with(b"shm0-"));
    let Ok(tasks) = fs::read_dir("/proc/self/task") else { return false };
    let Ok(caller) = fs::read_link("/proc/thread-self") else { return false };
    let mut ours = Vec::new();
    for task in tasks.flatten().filter(|task| Some(&*task.file_name()) != caller.file_name()) {
        let name = task.path().join("comm");
        if !is_ours(&name) {
            return false;
        }
        ours.push(name);
    }
    // A listing can miss a thread, but the count cannot. Ours were alive before it and after it.
    status(b"Threads:") == Some(1 + ours.len()) && ours.iter().all(is_ours)
}
