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

    /// Copies a message to the first buffer of its request, if that is all that it takes.
    ///
    /// # Safety
    ///
    /// The request is outstanding.
    #[inline(always)]
    pub unsafe fn scatter_to_one(&self, message: &[u8], buffer: ibv_sge) -> Option<()> {
        // SAFETY: the program has lent the buffer until this completion, and the message fits.
        (message.len() <= buffer.length as usize && !self.any.load(Relaxed)).then(|| unsafe {
            mmio::copy_short(message.as_ptr(), buffer.addr as *mut u8, message.len())
        })
    }

    /// Copies a message to the buffers of its request, and returns the status of that.
    ///
    /// # Safety
    ///
    /// The request is outstanding.
    pub unsafe fn scatter(
        &self,
        mut message: &[u8],
        mut buffers: impl Iterator<Item = ibv_sge>,
    ) -> ibv_wc_status {
        let offsets = self.any.load(Relaxed).then(|| lock(&self.offsets));
        while !message.is_empty() {
            let Some(buffer) = buffers.next() else { return IBV_WC_LOC_LEN_ERR };
            let offset = offsets.as_ref().and_then(|it| it.get(&buffer.lkey).copied());
            let Some(offset) = offset.unwrap_or(Some(0)) else { return IBV_WC_LOC_PROT_ERR };
            let (part, rest) = message.split_at(message.len().min(buffer.length as usize));
            // SAFETY: the program has lent the buffer until this completion, and `part` fits.
            unsafe {
                mmio::copy_short(
                    part.as_ptr(),
                    buffer.addr.wrapping_add(offset) as *mut u8,
                    part.len(),
                )
            };
            message = rest;
        }
        IBV_WC_SUCCESS
    }
}
