//! The process's record of what is in the file, and who uses it.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, LazyLock, Mutex, MutexGuard, Weak},
};

use ibvrs_core::{Counts, Result, lock, uncancellable};
use rangemap::RangeSet;

use crate::{buffer::Allocation, fork, memfd::Memfd};

#[derive(Default)]
pub struct Table {
    memfd: Option<Memfd>,
    /// Changes in a forked child, to which what it inherits is then foreign.
    pub generation: u32,
    /// The buffers that are in the file, by their start, with their end.
    pub buffers: BTreeMap<usize, (usize, Weak<Allocation>)>,
    /// The offsets that the program's own pages were moved to. It may have unmapped them since.
    pub remapped: RangeSet<usize>,
    /// How many shares touch each page. It is kept only if pages may be remapped.
    pub users: Counts,
    /// Whether any page was ever restored as a [leftover](crate::process::Backing::Leftover).
    pub has_leftovers: bool,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(|| {
    fork::install_handlers();
    Mutex::default()
});

pub fn locked() -> MutexGuard<'static, Table> {
    lock(&TABLE)
}

pub fn with<T>(body: impl FnOnce(&mut Table) -> T) -> T {
    uncancellable(|| body(&mut locked()))
}

impl Table {
    pub fn memfd(&mut self) -> Result<Memfd> {
        match self.existing_memfd() {
            Some(memfd) => Ok(memfd),
            None => Ok(self.memfd.insert(Memfd::new()?).clone()),
        }
    }

    pub fn existing_memfd(&mut self) -> Option<Memfd> {
        if self.memfd.as_ref()?.is_inherited() {
            self.disown();
        }
        self.memfd.clone()
    }

    /// Forgets the parent's file and everything in it.
    pub fn disown(&mut self) {
        *self = Self { generation: self.generation + 1, ..Self::default() };
    }

    /// The buffers that hold any of these bytes. None may be dropped while the table is locked.
    pub fn buffers_in(&self, bytes: &Range<usize>) -> Vec<Arc<Allocation>> {
        let before_end = self.buffers.range(..bytes.end).rev().map(|(_, buffer)| buffer);
        let overlapping = before_end.take_while(|(end, _)| *end > bytes.start);
        overlapping.filter_map(|(_, buffer)| buffer.upgrade()).collect()
    }
}
