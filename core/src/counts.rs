//! Counting the regions that share a page.

use std::ops::Range;

use rangemap::RangeMap;

/// For each range of addresses, how many regions cover it.
#[derive(Default)]
pub struct Counts(RangeMap<usize, u32>);

impl Counts {
    fn within(&self, range: &Range<usize>) -> Vec<(Range<usize>, u32)> {
        let clip = |part: &Range<usize>| part.start.max(range.start)..part.end.min(range.end);
        self.0.overlapping(range).map(|(part, &count)| (clip(part), count)).collect()
    }

    /// Counts one more region.
    pub fn add(&mut self, range: Range<usize>) {
        let before = self.within(&range);
        self.0.insert(range, 1);
        self.0.extend(before.into_iter().map(|(part, count)| (part, count + 1)));
    }

    /// The parts of `range` that no region covers.
    pub fn unused<'a>(&'a self, range: &'a Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.0.gaps(range)
    }

    /// Whether any region covers any of `range`.
    pub fn touches(&self, range: &Range<usize>) -> bool {
        self.0.overlaps(range)
    }

    /// Counts one fewer, and returns the parts that no region covers any more.
    pub fn remove(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        let (last, shared): (Vec<_>, Vec<_>) =
            self.within(&range).into_iter().partition(|&(_, count)| count == 1);
        self.0.remove(range);
        self.0.extend(shared.into_iter().map(|(part, count)| (part, count - 1)));
        last.into_iter().map(|(part, _)| part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_let_go_with_its_last_region() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut counts, mut model, mut regions) = (Counts::default(), [0u32; 64], Vec::new());
        for _ in 0..5000 {
            if regions.len() < random.usize(1..12) {
                let start = random.usize(0..63);
                let region = start..random.usize(start + 1..=64);
                model[region.clone()].iter_mut().for_each(|count| *count += 1);
                counts.add(region.clone());
                regions.push(region);
            } else {
                let region = regions.swap_remove(random.usize(..regions.len()));
                model[region.clone()].iter_mut().for_each(|count| *count -= 1);
                let freed = counts.remove(region.clone()).into_iter().flatten();
                assert!(freed.eq(region.filter(|&page| model[page] == 0)));
            }
        }
    }
}
