//! A hash table of records, which any thread or process reads without a lock.
//!
//! Records never move, and are never unmapped. That of an object which is gone stays, behind any newer one
//! with its key, so that a stale use can be named. It is used again only after [`REMEMBERED`] others have gone.

use std::{
    collections::VecDeque,
    sync::atomic::{Ordering::*, fence},
};

use super::Board;
use crate::shared::{U32, U64, Words, records};

pub(super) const TABLES: usize = 4;
/// The buckets, and then chunks of records, each twice as long as the last.
pub(super) const AREAS: usize = 20;
const FIRST_CHUNK: u32 = 64;
/// How many objects of a kind are remembered after their end.
pub const REMEMBERED: usize = 4096;

records! {
    /// What the header has of a table.
    pub(super) struct Directory {
        pub offsets: [U64; AREAS],
        /// How many records have ever been used.
        length: U32,
        /// How many have been taken out of their chains. A reader that was on one may have been led astray.
        removals: U32,
    }

    /// The start of each record.
    pub struct Entry {
        key: U64,
        /// One more than the index of the next in its chain, or 0.
        next: U32,
        is_live: U32,
        index: U32,
    }
}

impl Entry {
    /// What it is found by.
    #[inline(always)]
    pub fn key(&self) -> u64 {
        self.key.get()
    }

    /// Its own place in the table.
    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.index.get()
    }

    /// Whether its object exists.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        self.is_live.0.load(Acquire) != 0
    }
}

/// What a table holds.
pub trait Record: Words + 'static {
    /// Which of a board's tables has it.
    const TABLE: usize;
    /// The logarithm of the number of buckets.
    const BUCKET_BITS: u32;

    /// Its place in the table.
    fn entry(&self) -> &Entry;
}

/// The indices of the records whose objects are gone, oldest first.
pub(super) type Spares = VecDeque<u32>;

/// The chunk that has the record with this index, the record's place there, and the chunk's length.
#[inline(always)]
pub(crate) fn locate(index: u32) -> (usize, usize, usize) {
    let chunk = (index / FIRST_CHUNK + 1).ilog2();
    let length = (FIRST_CHUNK as usize) << chunk;
    (chunk as usize, index as usize + FIRST_CHUNK as usize - length, length)
}

impl Board {
    /// The record with this index.
    #[inline(always)]
    pub fn at<T: Record>(&self, index: u32) -> Option<&T> {
        let (chunk, place, length) = locate(index);
        self.area(T::TABLE, chunk + 1, length * size_of::<T>())?.records().get(place)
    }

    #[inline(always)]
    fn bucket<T: Record>(&self, key: u64) -> Option<&U32> {
        let buckets = self.area(T::TABLE, 0, size_of::<U32>() << T::BUCKET_BITS)?.records();
        buckets.get((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - T::BUCKET_BITS)) as usize)
    }

    /// The newest record with this key that is `wanted`, and its index.
    #[inline(always)]
    pub fn find<T: Record>(&self, key: u64, wanted: impl Fn(&T) -> bool) -> Option<(u32, &T)> {
        let index = self.bucket::<T>(key)?.0.load(Acquire).checked_sub(1)?;
        match self.at::<T>(index) {
            Some(first) if first.entry().key() == key && wanted(first) => Some((index, first)),
            _ => self.search(key, &wanted),
        }
    }

    /// The same, out of line.
    #[inline(never)]
    pub(crate) fn search<T: Record>(
        &self,
        key: u64,
        wanted: &dyn Fn(&T) -> bool,
    ) -> Option<(u32, &T)> {
        let Directory { length, removals, .. } = &self.header.tables[T::TABLE];
        loop {
            let before = removals.0.load(Acquire);
            let follow = |link: &U32| {
                let index = link.0.load(Acquire).checked_sub(1)?;
                Some((index, self.at::<T>(index)?))
            };
            let chain = std::iter::successors(follow(self.bucket::<T>(key)?), |it| {
                follow(&it.1.entry().next)
            });
            let mut chain = chain.take(length.0.load(Acquire) as usize);
            let found = chain.find(|(_, it)| it.entry().key() == key && wanted(it));
            fence(Acquire);
            if found.is_some() || removals.get() == before {
                return found;
            }
        }
    }

    /// The records of the objects that exist, with their indices.
    pub fn live<T: Record>(&self) -> impl Iterator<Item = (u32, &T)> {
        let all = (0..self.header.tables[T::TABLE].length.0.load(Acquire))
            .map_while(|index| Some((index, self.at::<T>(index)?)));
        all.filter(|(_, record)| record.entry().is_live())
    }

    /// Adds a record of zeros, once `fill` has been at it. `None` if there is no memory.
    pub(crate) fn insert<T: Record>(
        &self,
        key: u64,
        fill: impl FnOnce(u32, &T),
    ) -> Option<(u32, &T)> {
        let directory = &self.header.tables[T::TABLE];
        self.writing(T::TABLE, |end, spares| {
            self.grow(end, T::TABLE, 0, size_of::<U32>() << T::BUCKET_BITS)?;
            let index = if spares.len() > REMEMBERED {
                spares.pop_front().inspect(|&index| _ = self.unlink::<T>(index))?
            } else {
                let index = directory.length.get();
                let (chunk, _, length) = locate(index);
                self.grow(end, T::TABLE, chunk + 1, length * size_of::<T>())?;
                directory.length.0.store(index + 1, Release);
                index
            };
            let (record, bucket) = (self.at::<T>(index)?, self.bucket::<T>(key)?);
            record.clear();
            fill(index, record);
            let entry = record.entry();
            entry.key.set(key);
            entry.index.set(index);
            entry.next.set(bucket.get());
            entry.is_live.0.store(1, Release);
            bucket.0.store(index + 1, Release);
            Some((index, record))
        })
    }

    fn unlink<T: Record>(&self, index: u32) -> Option<()> {
        let entry = self.at::<T>(index)?.entry();
        let mut link = self.bucket::<T>(entry.key())?;
        while link.get() != index + 1 {
            link = &self.at::<T>(link.get().checked_sub(1)?)?.entry().next;
        }
        link.0.store(entry.next.get(), Release);
        self.header.tables[T::TABLE].removals.add(1);
        fence(SeqCst);
        Some(())
    }

    /// Records that an object is gone.
    pub(crate) fn retire<T: Record>(&self, index: u32) {
        if self.at::<T>(index).is_some_and(|it| it.entry().is_live.0.swap(0, AcqRel) != 0) {
            self.writing(T::TABLE, |_, spares| spares.push_back(index));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::board::Key;

    /// Another process's view agrees with a map, through growth and the reuse of records.
    #[test]
    fn a_reader_finds_what_the_owner_has() {
        let (board, mut random) = (Board::create().unwrap(), fastrand::Rng::with_seed(17));
        let reader = Board::open(board.path().unwrap()).unwrap().unwrap();
        let mut model = HashMap::new();
        for step in 0..40_000_u64 {
            let key = random.u64(..3000);
            match model.remove(&key) {
                Some((index, _)) => board.retire::<Key>(index),
                None => {
                    _ = model.insert(
                        key,
                        (board.insert(key, |_, it: &Key| it.length.set(step)).unwrap().0, step),
                    )
                }
            }
            let key = random.u64(..3000);
            let found = reader.find(key, |_: &Key| true).filter(|it| it.1.entry().is_live());
            assert_eq!(found.map(|(index, it)| (index, it.length.get())), model.get(&key).copied());
        }
        assert_eq!(reader.live::<Key>().count(), model.len());
        assert!(reader.header.tables[Key::TABLE].length.get() as usize <= 3000 + REMEMBERED);

        let path = board.path().unwrap().to_owned();
        assert!(reader.is_alive());
        drop(board);
        assert!(!reader.is_alive() && Board::open(&path).unwrap().is_none() && !path.exists());
    }
}
