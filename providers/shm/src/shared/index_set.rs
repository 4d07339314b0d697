//! A set of QPs or of slots, which any process adds to and one thread takes from.

use std::sync::atomic::{AtomicU64, Ordering::*};

use crate::limits::MAX_QP;

const WORDS: usize = MAX_QP / 64;
/// How many words a bit of the summary stands for.
const GROUP: usize = WORDS / 64;

crate::shared_struct! {
    /// A bitmap with a summary, so that finding it empty is one load.
    ///
    /// Adding never waits, and an adder that dies half-way loses only its own addition.
    #[repr(align(64))]
    pub struct IndexSet {
        summary: AtomicU64,
        words: [AtomicU64; WORDS],
    }
}

impl Default for IndexSet {
    fn default() -> Self {
        Self { summary: 0.into(), words: [const { AtomicU64::new(0) }; WORDS] }
    }
}

impl IndexSet {
    /// Adds an index, or that of a QP's number.
    #[inline]
    pub fn insert(&self, qp: u32) {
        let word = qp as usize % MAX_QP / 64;
        self.words[word].fetch_or(1 << (qp % 64), SeqCst);
        self.summary.fetch_or(1 << (word / GROUP), SeqCst);
    }

    pub fn remove(&self, qp: u32) {
        self.words[qp as usize % MAX_QP / 64].fetch_and(!(1 << (qp % 64)), SeqCst);
    }

    /// The indices, which stay in the set.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..)
            .zip(&self.words)
            .flat_map(|(at, word)| bits(word.load(SeqCst)).map(move |bit| at * 64 + bit))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.summary.load(Relaxed) == 0
    }

    /// Removes each index and passes it to `take`, once, even if that adds it again.
    pub fn drain(&self, mut take: impl FnMut(u32)) {
        for group in bits(self.summary.swap(0, SeqCst)) {
            for word in (0..GROUP).map(|within| group as usize * GROUP + within) {
                if self.words[word].load(SeqCst) != 0 {
                    bits(self.words[word].swap(0, SeqCst))
                        .for_each(|bit| take(word as u32 * 64 + bit));
                }
            }
        }
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, thread};

    use super::*;

    #[test]
    fn it_is_a_set_of_indices() {
        let (set, mut random) = (IndexSet::default(), fastrand::Rng::with_seed(5));
        for _ in 0..200 {
            let numbers: Vec<u32> = (0..random.usize(..50)).map(|_| random.u32(..)).collect();
            numbers.iter().for_each(|&number| set.insert(number));
            let mut found = Vec::new();
            set.drain(|index| found.push(index));
            let indices: BTreeSet<u32> =
                numbers.iter().map(|number| number % MAX_QP as u32).collect();
            assert!(found.iter().eq(&indices) && set.is_empty());
        }
    }

    #[test]
    fn nothing_added_during_a_drain_is_lost() {
        let (set, mut found) = (IndexSet::default(), Vec::new());
        thread::scope(|scope| {
            let adder = scope.spawn(|| (0..MAX_QP as u32).for_each(|index| set.insert(index)));
            while !adder.is_finished() {
                set.drain(|index| found.push(index));
            }
        });
        set.drain(|index| found.push(index));
        found.sort_unstable();
        assert!(found.into_iter().eq(0..MAX_QP as u32));
    }
}
