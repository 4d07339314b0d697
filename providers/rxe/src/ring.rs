//! A ring shared with the kernel.
//!
//! Each side owns one index and only reads the other. An entry belongs to the producer until a
//! release store of its index passes it, then to the consumer until that one's does. One entry
//! always stays empty, so equal indices mean an empty ring.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem::MaybeUninit,
    ptr::NonNull,
    sync::atomic::{AtomicU32, Ordering::*},
};

use ibvrs_abi::{
    kernel::rxe::{mminfo, rxe_queue_buf},
    verbs::ibv_wc,
};
use ibvrs_core::{Errno, Error, Result, SpinGuard, WorkError};
use ibvrs_uverbs::{Mapping, Uverbs};

/// A ring whose entries start with a `T`.
#[derive(Debug)]
pub struct Ring<T> {
    mapping: Mapping,
    // Checked once and kept here, so that nothing in the mapping can move an access out of it.
    stride: usize,
    mask: u32,
    entries: PhantomData<fn(T) -> T>,
}

impl<T> Ring<T> {
    /// Maps the ring at `place`, and checks that each entry holds a `T` and `extra` more bytes.
    pub fn map(uverbs: &Uverbs, place: &mminfo, extra: usize) -> Result<Self> {
        Self::new(uverbs.map(place.offset, place.size as usize)?, extra)
    }

    fn new(mapping: Mapping, extra: usize) -> Result<Self> {
        let unexpected = || Error::new(Errno::EPROTO, "the kernel's ring has an unexpected layout");
        let room = mapping.len().checked_sub(size_of::<rxe_queue_buf>()).ok_or_else(unexpected)?;
        // SAFETY: the mapping is page-aligned and holds a header, whose first two words are fixed.
        let [shift, mask] = unsafe { mapping.as_ptr().cast::<[u32; 2]>().read() };
        let fits = shift < 32
            && 1 << shift >= size_of::<T>() + extra
            && (mask as usize + 1).is_power_of_two()
            && (mask as usize + 1) << shift <= room;
        fits.then(|| Self { mapping, stride: 1 << shift, mask, entries: PhantomData })
            .ok_or_else(unexpected)
    }

    #[inline(always)]
    fn header(&self) -> *mut rxe_queue_buf {
        self.mapping.as_mut_ptr().cast()
    }

    #[inline(always)]
    fn producer(&self) -> &AtomicU32 {
        // SAFETY: the field is in the mapping, and both sides access it atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header()).producer_index) }
    }

    #[inline(always)]
    fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer's index.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header()).consumer_index) }
    }

    /// The entry at `index`, which is at most `mask`.
    #[inline(always)]
    fn entry(&self, index: u32) -> *mut T {
        self.header().wrapping_add(1).wrapping_byte_add(index as usize * self.stride).cast()
    }
}

impl Ring<ibv_wc> {
    /// Moves completions to the start of `out`, shows each to `edit`, and returns how many.
    ///
    /// Keeping nothing from one to the next leaves a poll so few values that it saves no registers.
    #[inline(always)]
    pub fn consume(
        &mut self,
        out: &mut [MaybeUninit<ibv_wc>],
        edit: impl Fn(&mut ibv_wc),
    ) -> usize {
        let mut count = 0;
        while count < out.len() {
            let (consumer, mask) = (self.consumer(), self.mask);
            let index = consumer.load(Relaxed) & mask;
            let Some(entry) = self.filled(index) else { break };
            // SAFETY: the entry is in the mapping and is ours until the store below. The kernel's
            // completion has the layout of `ibv_wc`, for which any bytes are valid.
            edit(out[count].write(unsafe { entry.read() }));
            consumer.store(index.wrapping_add(1) & mask, Release);
            count += 1;
        }
        count
    }

    /// The same, but it reads and writes each index only once.
    #[inline(always)]
    pub fn consume_many(
        &mut self,
        out: &mut [MaybeUninit<ibv_wc>],
        edit: impl Fn(&mut ibv_wc),
    ) -> usize {
        let (consumer, mask, stride) = (self.consumer(), self.mask, self.stride);
        let start = consumer.load(Relaxed) & mask;
        let mut entry = self.entry(start);
        let waiting = (self.producer().load(Acquire).wrapping_sub(start) & mask) as usize;
        if waiting == 0 {
            return 0;
        }
        let count = waiting.min(out.len());
        let next = start + count as u32;
        // SAFETY: as in `consume`, for each entry before `next`. They are taken only as far as the ring's end.
        let mut take = |to: &mut MaybeUninit<ibv_wc>| unsafe {
            edit(to.write(entry.read()));
            entry = entry.wrapping_byte_add(stride);
        };
        if count == 1 {
            take(&mut out[0]);
        } else if next <= mask {
            out[..count].iter_mut().for_each(take);
        } else {
            std::hint::cold_path();
            return self.consume(out, edit);
        }
        consumer.store(next & mask, Release);
        count
    }

    /// The oldest completion, or the one after it if `skip` is 1 and there is an oldest.
    #[inline(always)]
    pub fn peek(&self, skip: u32) -> Option<NonNull<ibv_wc>> {
        self.filled(self.consumer().load(Relaxed).wrapping_add(skip) & self.mask)
    }

    /// Gives the entry of the oldest completion, which there is, back to the kernel.
    #[inline(always)]
    pub fn pop(&mut self) {
        let consumer = self.consumer();
        consumer.store(consumer.load(Relaxed).wrapping_add(1) & self.mask, Release);
    }

    /// The entry at `index`, unless the kernel is still to fill that.
    #[inline(always)]
    fn filled(&self, index: u32) -> Option<NonNull<ibv_wc>> {
        // SAFETY: an entry is inside the mapping, which does not start at zero.
        let (entry, producer) =
            (unsafe { NonNull::new_unchecked(self.entry(index)) }, self.producer());
        (index != producer.load(Acquire)).then_some(entry)
    }
}

/// Writes entries that the kernel does not see until they are published.
pub struct Producer<'a, Q> {
    queue: SpinGuard<'a, Q>,
    /// The next entry to write.
    cursor: u32,
}

/// A queue built on a ring.
pub trait HasRing {
    /// What each entry starts with.
    type Entry;
    /// The ring.
    fn ring(&self) -> &Ring<Self::Entry>;
}

impl<T> HasRing for Ring<T> {
    type Entry = T;

    #[inline(always)]
    fn ring(&self) -> &Self {
        self
    }
}

impl<'a, Q: HasRing> Producer<'a, Q> {
    #[inline(always)]
    pub fn new(queue: SpinGuard<'a, Q>) -> Self {
        let ring = queue.ring();
        Self { cursor: ring.producer().load(Relaxed) & ring.mask, queue }
    }

    #[inline(always)]
    pub fn queue(&self) -> &Q {
        &self.queue
    }

    /// Takes the next entry. The caller may write all that [`Ring::map`] checked, and must.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<*mut Q::Entry, WorkError> {
        let ring = self.queue.ring();
        let next = self.cursor.wrapping_add(1) & ring.mask;
        if next == ring.consumer().load(Acquire) {
            return Err(WorkError::QueueFull(ring.mask));
        }
        Ok(ring.entry(std::mem::replace(&mut self.cursor, next)))
    }

    /// How many entries have been reserved.
    #[inline(always)]
    pub fn count(&self) -> usize {
        let ring = self.queue.ring();
        (self.cursor.wrapping_sub(ring.producer().load(Relaxed)) & ring.mask) as usize
    }

    /// Hands the entries to the kernel, and unlocks. Returns how many there were.
    #[inline(always)]
    pub fn publish(self) -> usize {
        let (producer, count) = (self.queue.ring().producer(), self.count());
        producer.store(self.cursor, Release);
        count
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use ibvrs_core::SpinLock;
    use memmap2::MmapMut;

    use super::*;

    fn ring(bytes: usize, shift: u32, mask: u32, extra: usize) -> Result<Ring<ibv_wc>> {
        let mut memory = MmapMut::map_anon(bytes).unwrap();
        memory[..8].copy_from_slice([shift, mask].map(u32::to_ne_bytes).as_flattened());
        Ring::new(memory.into(), extra)
    }

    #[test]
    fn a_header_that_leads_out_of_the_mapping_is_refused() {
        let exact = size_of::<rxe_queue_buf>() + 8 * 64;
        let spare = 64 - size_of::<ibv_wc>();
        assert!(ring(exact, 6, 7, spare).is_ok());
        for (bytes, shift, mask, extra) in [
            (exact - 1, 6, 7, 0),
            (exact, 6, 7, spare + 1),
            (exact, 6, 6, 0),
            (exact, 64, 0, 0),
            (exact, 31, u32::MAX, 0),
            (8, 6, 0, 0),
        ] {
            assert_eq!(ring(bytes, shift, mask, extra).unwrap_err().errno(), Errno::EPROTO);
        }
    }

    #[test]
    fn only_published_entries_come_out_and_in_order() {
        let mut random = fastrand::Rng::with_seed(7);
        for mask in [0, 1, 3, 15] {
            let (ring, mut model) =
                (SpinLock::new(ring(4096, 6, mask, 0).unwrap()), VecDeque::new());
            for _ in 0..2000 {
                let (mut producer, mut batch) = (Producer::new(ring.lock()), Vec::new());
                for _ in 0..random.u32(..mask + 3) {
                    let (reserved, wr_id) = (producer.reserve(), random.u64(..));
                    assert_eq!(reserved.is_err(), model.len() + batch.len() == mask as usize);
                    if let Ok(entry) = reserved {
                        // SAFETY: the entry is ours.
                        unsafe { entry.write(ibv_wc { wr_id, ..Default::default() }) };
                        batch.push(wr_id);
                    }
                }
                if random.bool() {
                    assert_eq!(producer.publish(), batch.len());
                    model.extend(batch);
                } else {
                    drop(producer);
                }

                // SAFETY: the entry is filled, and has not been popped.
                let peek = |skip| ring.lock().peek(skip).map(|entry| unsafe { entry.read() }.wr_id);
                assert_eq!(peek(0), model.front().copied());
                if random.bool() && model.pop_front().is_some() {
                    assert_eq!(peek(1), model.front().copied());
                    ring.lock().pop();
                }

                let mut out = vec![MaybeUninit::uninit(); random.usize(..mask as usize + 3)];
                let count = ring.lock().consume(&mut out, |_| ());
                assert_eq!(count, out.len().min(model.len()));
                for wc in &out[..count] {
                    // SAFETY: `consume` wrote that many.
                    assert_eq!(Some(unsafe { wc.assume_init() }.wr_id), model.pop_front());
                }
            }
        }
    }
}
