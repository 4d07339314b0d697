//! Keeping a region's record up to date with what becomes of its pages.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use ibvrs_core::{Errno, Error, Result, SpinLock};
use ibvrs_shareable::{Extent, Observer};

use crate::{
    fabric::{Block, Heap},
    os::Part,
    shared::{FEW, KeyRecord, page_numbers},
};

#[derive(Clone)]
pub struct Publisher(Arc<SpinLock<State>>);

struct State {
    start: usize,
    shared: Range<usize>,
    /// As in the record. An observer cannot allocate, so the bitmap is there from the start.
    lost: u64,
    bitmap: Option<Block<AtomicU64>>,
    record: Option<Part<KeyRecord>>,
}

impl State {
    fn publish(&self) {
        if let Some(record) = &self.record {
            record.set_shared(self.shared.clone());
            record.set_lost(self.lost);
        }
    }
}

impl Publisher {
    /// For a region that starts with these bytes, which are those that can be lost.
    pub fn new(heap: &Arc<Heap>, bytes: Range<usize>) -> Result<Self> {
        let pages = page_numbers(bytes.start, &bytes).end;
        let too_long = |_| Error::new(Errno::ENOMEM, "the region is longer than a petabyte");
        let words = u32::try_from(pages.div_ceil(FEW)).map_err(too_long)?;
        let bitmap = (pages > FEW).then(|| heap.block(words)).transpose()?;
        let state = State { start: bytes.start, shared: 0..0, lost: 0, bitmap, record: None };
        Ok(Self(Arc::new(state.into())))
    }

    /// From now on the record says how the pages are reached.
    pub fn publish_in(&self, record: Part<KeyRecord>) {
        let mut state = self.0.lock();
        state.record = Some(record);
        state.publish();
    }

    pub fn with_record(&self, body: impl FnOnce(&KeyRecord)) {
        self.0.lock().record.as_deref().map(body);
    }
}

impl Observer for Publisher {
    fn update(&self, Extent { shared, lost }: &Extent) {
        let state = &mut *self.0.lock();
        state.shared = page_numbers(state.start, shared);
        for page in page_numbers(state.start, lost) {
            state.lost = match &state.bitmap {
                None => state.lost | 1 << page,
                Some(bitmap) => {
                    bitmap[page / FEW].fetch_or(1 << (page % FEW), SeqCst);
                    bitmap.place().into()
                }
            };
        }
        state.publish();
    }
}

#[cfg(test)]
mod tests {
    use ibvrs_core::Region;

    use super::*;
    use crate::{
        fabric::heap_for_tests,
        shared::{Backing, Grant},
    };

    #[test]
    fn each_page_is_backed_as_was_said_and_so_is_its_whole_run() {
        const PAGE: usize = 4096;

        let (heap, mut random) = (heap_for_tests(), fastrand::Rng::with_seed(2));
        for _ in 0..500 {
            let bytes = 0x5010..0x5011 + random.usize(..130 * PAGE);
            let (record, publisher) =
                (heap.key_record(0).unwrap(), Publisher::new(&heap, bytes.clone()).unwrap());
            let (start, length) = (bytes.start as u64, bytes.len() as u64);
            let region = Region { start, length, iova: start, access: Default::default() };
            record.publish(9, &Grant { pd: 0, qp: 0, region_index: 0, region });
            publisher.publish_in(record.clone());
            let [shared, lost @ ..] = [(); 4].map(|()| {
                let start = random.usize(bytes.clone()) / PAGE * PAGE;
                start..bytes.end.next_multiple_of(PAGE).min(start + random.usize(..9) * PAGE)
            });
            for lost in lost.clone() {
                publisher.update(&Extent { shared: shared.clone(), lost });
            }
            let expected = |at| match at {
                _ if shared.contains(&at) => Backing::Shared,
                _ if lost.iter().any(|lost| lost.contains(&at)) => Backing::Lost,
                _ => Backing::Cold,
            };
            for address in bytes.clone().step_by(3000) {
                let (backing, run) = heap.segment().backing(&record, address);
                assert!(run.contains(&address));
                assert!(
                    (address..run.end.min(bytes.end))
                        .step_by(512)
                        .all(|at| expected(at) == backing)
                );
            }
        }
    }
}
