//! Memory that a kernel driver shares through the command descriptor.

use ibvrs_core::{Doing, Result};
use memmap2::{MmapOptions, MmapRaw};
use nix::unistd::{SysconfVar, sysconf};

use crate::Uverbs;

/// A driver's ring, mapped until this is dropped. The kernel may write it at any time.
pub type Mapping = MmapRaw;

impl Uverbs {
    /// Maps `length` bytes at the offset that a driver's reply named.
    pub fn map(&self, offset: u64, length: usize) -> Result<Mapping> {
        MmapOptions::new()
            .offset(offset)
            .len(length)
            .map_raw(&self.file)
            .doing(format_args!("map a queue of {length} bytes"))
    }

    /// The same for memory that the driver lets nobody write.
    pub fn map_read_only(&self, offset: u64, length: usize) -> Result<Mapping> {
        let mapping = MmapOptions::new().offset(offset).len(length).map_raw_read_only(&self.file);
        mapping.doing(format_args!("map a queue of {length} bytes"))
    }
}

/// The size of the pages that drivers map.
pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize)
}
