//! Partition keys.

use std::fmt;

/// A partition key: 15 bits that name the partition, below one that says "full member".
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PKey(u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// The partition. Zero is none, and marks a hole in a table.
    pub fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Whether it may talk to limited members, who may not talk to each other.
    pub fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0
    }

    /// The entry of `table` to use for this key's partition, with its index.
    pub(crate) fn find_in(self, table: &[Self]) -> Option<(u16, Self)> {
        (0..=u16::MAX)
            .zip(table.iter().copied())
            .filter(|(_, entry)| entry.partition() == self.partition() && self.partition() != 0)
            .min_by_key(|(_, entry)| !entry.is_full_member())
    }
}

impl From<u16> for PKey {
    fn from(bits: u16) -> Self {
        Self(bits)
    }
}

impl From<PKey> for u16 {
    fn from(key: PKey) -> Self {
        key.0
    }
}

impl fmt::Display for PKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

impl fmt::Debug for PKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_full_member_wins_then_the_first_limited_and_never_a_hole() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut key = || PKey(random.u16(0..4) | random.u16(0..2) << 15);
        for _ in 0..2000 {
            let (table, wanted) = ([(); 6].map(|()| key()), key());
            let place = |bits: u16| table.iter().position(|&entry| entry == PKey(bits));
            let expected = match wanted.0 & 0x7fff {
                0 => None,
                partition => place(partition | 0x8000).or(place(partition)),
            };
            assert_eq!(wanted.find_in(&table), expected.map(|at| (at as u16, table[at])));
        }
    }
}
