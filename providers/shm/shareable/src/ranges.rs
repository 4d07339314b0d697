//! Arithmetic on ranges, and a map from disjoint ones to values that does not use `malloc`.

use std::{iter, ops::Range};

use crate::{intervals::Intervals, os::Result};

pub const EVERYTHING: Range<usize> = 0..usize::MAX;

/// What the two have in common, if anything.
pub fn common(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|it| !it.is_empty())
}

/// The least range that holds both, of which the first may be empty.
pub fn hull(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    if one.is_empty() { other.clone() } else { one.start.min(other.start)..one.end.max(other.end) }
}

/// The parts of `range` outside `hole`.
pub fn without(
    range: &Range<usize>,
    hole: &Range<usize>,
) -> impl Iterator<Item = Range<usize>> + use<> {
    [common(range, &(0..hole.start)), common(range, &(hole.end..usize::MAX))].into_iter().flatten()
}

/// Adds a distance, which is negative if it wraps.
pub fn shifted(range: &Range<usize>, distance: usize) -> Range<usize> {
    range.start.wrapping_add(distance)..range.end.wrapping_add(distance)
}

/// Neighbours with equal values are one entry.
///
/// A change adds at most two entries, and forgets them if the kernel has no memory. Where that would
/// matter, [`reserve`](Self::reserve) first.
pub struct RangeMap<T>(Intervals<T>);

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(Intervals::default())
    }
}

impl<T: Copy + PartialEq> RangeMap<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Makes room for a few changes.
    pub fn reserve(&mut self) -> Result<()> {
        self.0.reserve(8)
    }

    /// The first part of `range` that has a value.
    pub fn first(&self, range: &Range<usize>) -> Option<(Range<usize>, T)> {
        let id = self.0.next(range, None)?;
        Some((common(&self.0.range(id), range)?, self.0[id]))
    }

    /// Like [`first`](Self::first), and advances `rest` past it. The map may change between calls.
    pub fn step(&self, rest: &mut Range<usize>) -> Option<(Range<usize>, T)> {
        self.first(rest).inspect(|(part, _)| rest.start = part.end)
    }

    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = (Range<usize>, T)> {
        let mut rest = range.clone();
        iter::from_fn(move || self.step(&mut rest))
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.0.overlaps(range)
    }

    /// Whether all of `range` has values that pass `test`.
    pub fn all(&self, range: &Range<usize>, test: impl Fn(T) -> bool) -> bool {
        let passing = self.within(range).take_while(|&(_, value)| test(value));
        passing.map(|(part, _)| part.len()).sum::<usize>() == range.len()
    }

    pub fn clear(&mut self, range: &Range<usize>) {
        while let Some(id) = self.0.next(range, None) {
            let (old, value) = (self.0.range(id), self.0[id]);
            self.0.remove(id);
            without(&old, range).for_each(|part| _ = self.0.insert(part, value));
        }
    }

    pub fn set(&mut self, range: &Range<usize>, value: T) {
        if range.is_empty() {
            return;
        }
        self.clear(range);
        let mut joined = range.clone();
        for neighbour in [range.start.wrapping_sub(1), range.end] {
            let found = self.0.next(&(neighbour..neighbour.saturating_add(1)), None);
            if let Some(id) = found.filter(|&id| self.0[id] == value) {
                joined = hull(&joined, &self.0.range(id));
                self.0.remove(id);
            }
        }
        let _ = self.0.insert(joined, value);
    }

    /// Moves the values of `from` by `distance`, which takes them clear of it, and changes each.
    pub fn shift(&mut self, from: &Range<usize>, distance: usize, change: impl Fn(T) -> T) {
        let mut rest = from.clone();
        while let Some((part, value)) = self.step(&mut rest) {
            self.clear(&part);
            self.set(&shifted(&part, distance), change(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_map_agrees_with_an_array() {
        let (mut map, mut model) = (RangeMap::default(), [None; 64]);
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..3000 {
            let start = random.usize(..63);
            let range = start..random.usize(start + 1..=(start + 9).min(64));
            let value = Some(random.u8(..3)).filter(|&value| value != 0);
            match value {
                Some(value) => map.set(&range, value),
                None => map.clear(&range),
            }
            model[range].fill(value);
            let runs = model.chunk_by(PartialEq::eq).filter_map(|run| Some((run.len(), run[0]?)));
            assert!(map.within(&EVERYTHING).map(|(part, value)| (part.len(), value)).eq(runs));
            assert_eq!(map.all(&(5..9), |value| value == 1), model[5..9] == [Some(1); 4]);
        }
    }
}
