//! The adapter's registers, and its other mappings.

use std::ptr::NonNull;

use ibvrs_core::{Errno, Error, Result};
use ibvrs_uverbs::{Mapping, Uverbs, mmio, page_size};

/// A place in a mapping.
pub struct Mapped {
    start: NonNull<u8>,
    _mapping: Mapping,
}

// SAFETY: it is an address and its owner. Those who use it say why the bytes are theirs.
unsafe impl Send for Mapped {}
// SAFETY: likewise.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// Checks what the kernel has said: that `length` bytes lie at `offset`, aligned to `alignment`.
    pub fn new(mapping: Mapping, offset: usize, length: usize, alignment: usize) -> Result<Self> {
        let fits = offset + length <= mapping.len() && offset.is_multiple_of(alignment);
        let start = NonNull::new(mapping.as_mut_ptr().wrapping_add(offset)).filter(|_| fits);
        let cause = || {
            format!(
                "the kernel has put {length} bytes at {offset} in a mapping of {}",
                mapping.len()
            )
        };
        Ok(Self {
            start: start.ok_or_else(|| Error::new(Errno::EPROTO, cause()))?,
            _mapping: mapping,
        })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

/// An uncached register of 32 bits.
pub struct Doorbell(pub Mapped);

impl Doorbell {
    pub fn map(uverbs: &Uverbs, key: u64, offset: u32) -> Result<Self> {
        Mapped::new(uverbs.map(key, page_size())?, offset as usize, 4, 4).map(Self)
    }

    #[inline(always)]
    pub fn ring(&self, value: u32) {
        // SAFETY: it is aligned and mapped.
        unsafe { mmio::write_u32(self.0.start, value.to_le_bytes()) }
    }
}
