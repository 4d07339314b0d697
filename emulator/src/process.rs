//! The programs' memory and descriptors, as `/proc` shows them.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    rc::Rc,
    sync::atomic::{Ordering::SeqCst, fence},
};

use zerocopy::{FromBytes, IntoBytes};

/// A thread that is waiting for the answer to a command.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Thread(pub u32);

impl Thread {
    fn file(self, name: impl std::fmt::Display) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// What one of its descriptors is open on.
    pub fn descriptor(self, fd: i32) -> Option<Metadata> {
        fs::metadata(self.file(format_args!("fd/{fd}"))).ok()
    }

    /// Whether one of its descriptors has `O_APPEND`.
    pub fn appends(self, fd: i32) -> bool {
        let text = fs::read_to_string(self.file(format_args!("fdinfo/{fd}"))).unwrap_or_default();
        let flags = text
            .lines()
            .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
        flags.is_some_and(|flags| flags & libc::O_APPEND != 0)
    }

    pub fn memory(self) -> io::Result<Memory> {
        Memory::open(self.file("mem"))
    }

    /// The contents of one of its files, which stands for a dma-buf.
    pub fn contents(self, fd: i32) -> io::Result<Memory> {
        Memory::open(self.file(format_args!("fd/{fd}")))
    }

    /// Whether all these bytes are mapped, and readable or writable.
    pub fn has_mapped(self, start: u64, length: u64, writable: bool) -> bool {
        let maps = fs::read(self.file("maps")).unwrap_or_default();
        let usable = String::from_utf8_lossy(&maps).into_owned();
        let usable = usable.lines().filter_map(|line| {
            let ((from, to), rest) =
                line.split_once(' ').and_then(|it| Some((it.0.split_once('-')?, it.1)))?;
            let has_right = rest.get(..2)?.contains(if writable { 'w' } else { 'r' });
            let [from, to] = [from, to].map(|it| u64::from_str_radix(it, 16).unwrap_or(0));
            has_right.then_some(from..to)
        });
        let reached =
            usable.fold(start, |at, range| if range.contains(&at) { range.end } else { at });
        reached - start >= length
    }
}

/// An address space. Unlike a process id, it never comes to mean another.
pub struct Memory(File);

impl Memory {
    fn open(path: PathBuf) -> io::Result<Self> {
        File::options().read(true).write(true).open(path).map(Self)
    }

    /// The size, if it is a file.
    pub fn size(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    #[must_use]
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.0.read_exact_at(into, address).is_ok()
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).then_some(value)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> bool {
        self.0.write_all_at(bytes, address).is_ok()
    }

    /// Programs spin on the last byte of a completion or of a message, so that one lands last.
    pub fn write_in_order(&self, address: u64, bytes: &[u8]) {
        if let Some((last, rest)) = bytes.split_last() {
            self.write(address, rest);
            fence(SeqCst);
            self.write(address + rest.len() as u64, &[*last]);
        }
    }

    /// Reading a hole fails, but reading an address space that has gone gives no bytes.
    pub fn is_gone(&self) -> bool {
        matches!(self.0.read_at(&mut [0], 0), Ok(0))
    }
}

/// A look at many doorbell records for the price of one system call a page. What it shows may be a little
/// old, so it only tells which records to read.
#[derive(Default)]
pub struct Samples(HashMap<(*const Memory, u64), Option<Box<[u8; Self::PAGE]>>>);

impl Samples {
    const PAGE: usize = 4096;

    /// `address` is aligned.
    pub fn word(&mut self, memory: &Rc<Memory>, address: u64) -> Option<[u8; 4]> {
        let offset = address as usize % Self::PAGE;
        let start = address - offset as u64;
        let page = self.0.entry((Rc::as_ptr(memory), start));
        page.or_insert_with(|| memory.get(start).map(Box::new)).as_ref()?[offset..]
            .first_chunk()
            .copied()
    }
}
