//! The file, in which a page's offset is its address.

use std::{fs::File, io, ops::Range, os::unix::fs::MetadataExt, process, sync::Arc};

use ibvrs_core::{Doing, Errno, Error, Result};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom},
    process::{Resource, getrlimit},
};

/// The file's length. Higher addresses are never shared.
pub const LENGTH: usize = 1 << 47;

#[derive(Clone)]
pub struct Memfd {
    pub file: Arc<File>,
    /// The device's major and minor numbers, and the inode.
    pub identity: (u32, u32, u64),
    owner: u32,
}

impl Memfd {
    pub fn new() -> Result<Self> {
        // Going over the limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < LENGTH as u64) {
            return Err(Error::new(Errno::EFBIG, "RLIMIT_FSIZE forbids shareable memory"));
        }
        Self::create().doing("create the file of shareable memory")
    }

    fn create() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(fs::memfd_create("ibvrs-shareable", flags)?);
        file.set_len(LENGTH as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let status = file.metadata()?;
        let identity = (fs::major(status.dev()), fs::minor(status.dev()), status.ino());
        Ok(Self { file: Arc::new(file), identity, owner: process::id() })
    }

    /// Whether this is a child that was cloned without the fork handlers.
    pub fn is_inherited(&self) -> bool {
        self.owner != process::id()
    }

    /// Frees these pages, which then read as zeros.
    pub fn punch(&self, offsets: &Range<usize>) -> io::Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fs::fallocate(&self.file, mode, offsets.start as u64, offsets.len() as u64)?)
    }

    /// Fills zeroed memory from `offset` on. Holes are stepped over, so they stay free on both sides.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let seek = |to| fs::seek(&self.file, to).map(|found| found as usize - offset);
        let mut at = 0;
        while at < into.len() {
            at = match seek(SeekFrom::Data((offset + at) as u64)) {
                Err(rustix::io::Errno::NXIO) => break,
                found => found?,
            };
            let end = seek(SeekFrom::Hole((offset + at) as u64))?.min(into.len());
            while at < end {
                at += rustix::io::pread(&self.file, &mut into[at..end], (offset + at) as u64)?;
            }
        }
        Ok(())
    }
}
