//! Messages that arrive in their CQEs.
//!
//! That saves the adapter a write over the bus, and leaves it to the poll to copy the bytes to where the
//! WQE says. A WQE has the addresses of its keys, which need not be this process's.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Region, lock};
use ibvrs_uverbs::mmio;
use rustc_hash::FxHashMap;

/// The room in a CQE.
pub const MOST: u32 = 32;

/// The regions whose addresses are not those of this process.
#[derive(Default)]
pub struct Translations {
    any: AtomicBool,
    /// What to add to an address under each key. A dma-buf has nothing.
    offsets: Mutex<FxHashMap<u32, Option<u64>>>,
    any_unreachable: AtomicBool,
}

impl Translations {
    /// A key is new, or has been changed.
    pub fn record(&self, lkey: u32, region: &Region, is_dmabuf: bool) {
        let iova = if region.access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { region.iova };
        if !is_dmabuf && iova == region.start {
            return self.forget(lkey);
        }
        lock(&self.offsets).insert(lkey, (!is_dmabuf).then_some(region.start.wrapping_sub(iova)));
        self.any.store(true, Relaxed);
        self.any_unreachable.fetch_or(is_dmabuf, Relaxed);
    }

    /// Moves what is known of a key to its successor.
    pub fn rename(&self, old: u32, new: u32) {
        let mut offsets = lock(&self.offsets);
        offsets.remove(&old).map(|offset| offsets.insert(new, offset));
    }

    pub fn forget(&self, lkey: u32) {
        if self.any.load(Relaxed) {
            lock(&self.offsets).remove(&lkey);
        }
    }

    /// Whether the program has registered memory that the processor cannot write.
    pub fn has_unreachable(&self) -> bool {
        self.any_unreachable.load(Relaxed)
    }

    /// Copies a message to the buffers of its request, and returns the status of that.
    ///
    /// # Safety
    ///
    /// The message is readable, and the buffers are those of a request that is outstanding.
    #[inline(always)]
    pub unsafe fn scatter(
        &self,
        from: *const u8,
        length: u32,
        buffers: impl Iterator<Item = ibv_sge>,
    ) -> ibv_wc_status {
        // SAFETY: by this function's contract.
        unsafe {
            match self.any.load(Relaxed) {
                true => self.scatter_translated(from, length, buffers),
                false => copy(from, length, buffers, |buffer| Some(buffer.addr)),
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn scatter_translated(
        &self,
        from: *const u8,
        length: u32,
        buffers: impl Iterator<Item = ibv_sge>,
    ) -> ibv_wc_status {
        let offsets = lock(&self.offsets);
        let place = |buffer: &ibv_sge| {
            Some(buffer.addr.wrapping_add(offsets.get(&buffer.lkey).copied().unwrap_or(Some(0))?))
        };
        // SAFETY: the contract is that of `scatter`.
        unsafe { copy(from, length, buffers, place) }
    }
}

/// # Safety
///
/// As for [`Translations::scatter`], and `place` says where this process has each buffer.
#[inline(always)]
unsafe fn copy(
    mut from: *const u8,
    mut length: u32,
    mut buffers: impl Iterator<Item = ibv_sge>,
    place: impl Fn(&ibv_sge) -> Option<u64>,
) -> ibv_wc_status {
    while length != 0 {
        let Some(buffer) = buffers.next() else { return IBV_WC_LOC_LEN_ERR };
        let (Some(to), part) = (place(&buffer), length.min(buffer.length)) else {
            return IBV_WC_LOC_PROT_ERR;
        };
        // SAFETY: the program has lent the buffer until this completion, and `part` is within both.
        unsafe {
            mmio::copy_short(from, to as *mut u8, part as usize);
            from = from.add(part as usize);
        }
        length -= part;
    }
    IBV_WC_SUCCESS
}
