//! How each page of a region is reached.
//!
//! Its record has the range that is shared, and a word for the pages that are lost. That is 0 while
//! there are none. Then it is a bit for each page if those are [`FEW`], and otherwise the place of such
//! a bitmap.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::*},
};

use super::{KeyRecord, PIECE, Segment};

/// Pages are this large, or a multiple of it.
pub const PAGE: usize = 4096;
pub const FEW: usize = u64::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    /// Through a mapping of the owner's file.
    Shared,
    /// At the owner's address, through the kernel.
    Cold,
    /// Not at all: the program has unmapped them, and the address may be another's by now.
    Lost,
}

/// The numbers of the pages that hold these bytes, in a region that starts at `start`.
pub fn page_numbers(start: usize, bytes: &Range<usize>) -> Range<usize> {
    let number = |page: usize| page.saturating_sub(start / PAGE);
    if bytes.is_empty() {
        0..0
    } else {
        number(bytes.start / PAGE)..number(bytes.end.div_ceil(PAGE))
    }
}

impl KeyRecord {
    /// Says which pages are shared. Those past 16 TiB never are.
    pub fn set_shared(&self, pages: Range<usize>) {
        let [start, end] = [pages.start, pages.end].map(|page| page.min(u32::MAX as usize) as u64);
        self.shared.store(end << 32 | start, SeqCst);
    }

    pub fn set_lost(&self, word: u64) {
        self.lost.store(word, SeqCst);
    }

    /// The addresses that are shared.
    #[inline(always)]
    pub fn shared_range(&self) -> Range<usize> {
        let (pages, first) = (self.shared.load(SeqCst), self.bytes().start / PAGE * PAGE);
        let address = |page: u32| first.saturating_add(page as usize * PAGE);
        address(pages as u32)..address((pages >> 32) as u32)
    }
}

impl Segment {
    /// How the page at an address of a region is reached, and addresses around it that are like it.
    #[inline(always)]
    pub fn backing(&self, region: &KeyRecord, address: usize) -> (Backing, Range<usize>) {
        let (shared, lost) = (region.shared_range(), region.lost.load(SeqCst));
        let end = if address < shared.start { shared.start } else { usize::MAX };
        match lost {
            _ if shared.contains(&address) => (Backing::Shared, shared),
            0 => (Backing::Cold, address..end),
            _ => self.backing_after_losses(region, lost, address..end),
        }
    }

    #[cold]
    fn backing_after_losses(
        &self,
        region: &KeyRecord,
        word: u64,
        bytes: Range<usize>,
    ) -> (Backing, Range<usize>) {
        let start = region.bytes().start;
        let count = page_numbers(start, &region.bytes()).end;
        let bitmap =
            (count > FEW).then(|| self.slice::<AtomicU64>(word as u32, count.div_ceil(FEW) as u32));
        let is_lost = |page: usize| {
            let bits =
                bitmap.map_or(Some(word), |words| Some(words?.get(page / FEW)?.load(SeqCst)));
            bits.is_none_or(|bits| bits >> (page % FEW) & 1 != 0)
        };
        let pages = page_numbers(start, &bytes).take(PIECE as usize / PAGE + 1);
        match pages.take_while(|&page| !is_lost(page)).count() {
            0 => (Backing::Lost, bytes.start..bytes.start + 1),
            intact => (Backing::Cold, bytes.start..(bytes.start / PAGE + intact) * PAGE),
        }
    }
}
