//! Partition keys, and a port's table of them.

use std::{
    fmt,
    sync::{Mutex, OnceLock},
};

use ibvrs_core::{Doing, Queries, Result, lock};
use ibvrs_uverbs::Node;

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

/// A port's P_Key table, of which each entry is read when it is first needed.
///
/// The kernel has a file for each entry, and a table may have 65,535 of them. The files need no
/// open device, so a table keeps none open.
#[derive(Debug)]
pub struct PKeyTable {
    /// The device and the port to read from. `None` if the table has been read whole from the start.
    source: Option<(Node, u8)>,
    length: u16,
    /// The first entries, as far as they have been read.
    head: Mutex<Vec<PKey>>,
    whole: OnceLock<Vec<PKey>>,
}

impl PKeyTable {
    /// The table of a port of the kernel's device `node`, or else of `device`, which is asked now.
    pub(super) fn new(
        device: &dyn Queries,
        node: Option<&Node>,
        port: u8,
        length: u16,
    ) -> Result<Self> {
        let eager = if node.is_some() { 0 } else { length.into() };
        let head = (0..eager).map(|index| device.query_pkey(port, index).map(PKey::from));
        let head = Mutex::new(head.collect::<Result<_>>()?);
        let source = node.map(|node| (node.clone(), port));
        Ok(Self { source, length, head, whole: OnceLock::new() })
    }

    /// The entries in order. A failure is not remembered.
    fn entries(&self) -> impl Iterator<Item = Result<PKey>> {
        let mut head = lock(&self.head);
        (0..self.length).map(move |index| {
            if let Some((node, port)) = self.source.as_ref().filter(|_| head.len() == index.into())
            {
                let key = node.read_pkey(*port, index.into());
                head.push(key.doing(format_args!("read P_Key {index} of port {port}"))?.into());
            }
            Ok(head[usize::from(index)])
        })
    }

    /// The whole table.
    pub fn all(&self) -> Result<&[PKey]> {
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let whole = self.entries().collect::<Result<_>>()?;
        Ok(self.whole.get_or_init(|| whole))
    }

    /// The entry to use for the partition of `key`, with its index. Reading stops at a full member.
    pub fn find(&self, key: PKey) -> Result<Option<(u16, PKey)>> {
        let mut limited = None;
        for (entry, index) in self.entries().zip(0..=u16::MAX) {
            let entry = entry?;
            if entry.partition() == key.partition() && key.partition() != 0 {
                if entry.is_full_member() {
                    return Ok(Some((index, entry)));
                }
                limited = limited.or(Some((index, entry)));
            }
        }
        Ok(limited)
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
            let (head, whole) = (Mutex::new(table.to_vec()), OnceLock::new());
            let found = PKeyTable { source: None, length: 6, head, whole }.find(wanted).unwrap();
            assert_eq!(found, expected.map(|at| (at as u16, table[at])));
        }
    }
}
