//! Memory that a kernel driver shares through the command descriptor.

use ibvrs_core::{Doing, Result};
use memmap2::{MmapOptions, MmapRaw};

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
}
