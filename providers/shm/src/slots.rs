//! Handing out the indices of a table.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use ibvrs_core::{Errno, Error, Result};

use crate::lock;

/// How many freed indices rest before one is used again, so that a stale one finds nothing.
const REST: usize = 1024;

/// The indices below a limit.
#[derive(Debug)]
pub struct Slots {
    /// The name of the limit in `ibv_device_attr`.
    name: &'static str,
    limit: usize,
    first: usize,
    /// How many indices, from `first` on, have ever been taken.
    touched: usize,
    freed: VecDeque<u32>,
}

impl Slots {
    pub fn new(name: &'static str, limit: usize, first: usize) -> Self {
        Self { name, limit, first, touched: 0, freed: VecDeque::with_capacity(2 * REST) }
    }

    pub fn take(&mut self) -> Result<u32> {
        if self.freed.len() < REST && self.touched < self.limit {
            self.touched += 1;
            return Ok(((self.first + self.touched - 1) % self.limit) as u32);
        }
        self.freed.pop_front().ok_or_else(|| {
            let Self { name, limit, .. } = self;
            Error::new(Errno::ENOMEM, format!("the device's {name} of {limit} is reached"))
        })
    }

    pub fn free(&mut self, index: u32) {
        self.freed.push_back(index);
    }
}

/// An index that is freed when this is dropped.
pub struct Lease {
    slots: Arc<Mutex<Slots>>,
    index: u32,
}

impl Lease {
    pub fn take(slots: &Arc<Mutex<Slots>>) -> Result<Self> {
        Ok(Self { index: lock(slots).take()?, slots: slots.clone() })
    }

    pub fn index(&self) -> u32 {
        self.index
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.slots).free(self.index);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_index_is_given_once_until_it_is_freed() {
        let mut slots = Slots::new("max_qp", 100, 77);
        let all: HashSet<u32> = (0..100).map(|_| slots.take().unwrap()).collect();
        assert_eq!(all, (0..100).collect());
        assert_eq!(slots.take().unwrap_err().cause(), "the device's max_qp of 100 is reached");
        slots.free(5);
        assert_eq!(slots.take().unwrap(), 5);
    }

    #[test]
    fn churn_neither_reuses_at_once_nor_walks_the_whole_table() {
        let mut slots = Slots::new("max_mr", 1 << 18, 0);
        for round in 0..5 * REST {
            let index = slots.take().unwrap();
            assert_eq!(index as usize, round % REST);
            slots.free(index);
        }
    }
}
