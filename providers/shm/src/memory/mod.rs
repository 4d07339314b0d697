//! Regions and windows, and taking back the memory that they gave.

mod pages;
mod publisher;
mod region;
mod window;

use std::collections::VecDeque;

use ibvrs_abi::verbs::IBV_ACCESS_LOCAL_WRITE;
use ibvrs_core::Result;
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::{pages::Sharer, window::Binding};
use self::{region::Registration, window::Window};
use crate::{
    context::{Context, Pd, Tables},
    limits::MAX_MR,
    os::{Part, Span},
    shared::KeyRecord,
    slots::Slots,
};

/// The regions and windows, by the indices of their keys.
pub struct KeyTable {
    slots: Slots,
    /// The tag that each index last had, and what the first ones are made from.
    tags: Vec<u8>,
    salt: u32,
    regions: FxHashMap<u32, Registration>,
    windows: FxHashMap<u32, Window>,
    /// For each QP's number, the windows of type 2 that it was the last to bind.
    bound: FxHashMap<u32, FxHashSet<u32>>,
    /// The latest regions that peers can name: see [`Context::share_ahead`].
    recent: VecDeque<u32>,
    shared_ahead: u64,
    /// The regions whose pages wait to be shared from inside a verb.
    for_program_thread: FxHashSet<u32>,
}

impl KeyTable {
    pub fn new(salt: u32) -> Self {
        let (tags, regions, windows, bound, recent, shared_ahead, for_program_thread) =
            Default::default();
        let slots = Slots::new("max_mr", MAX_MR, 0);
        Self {
            slots,
            tags,
            salt,
            regions,
            windows,
            bound,
            recent,
            shared_ahead,
            for_program_thread,
        }
    }

    /// The next key of a free index. No tag is zero, so no key is.
    fn take(&mut self) -> Result<u32> {
        let index = self.slots.take()?;
        if self.tags.len() == index as usize {
            self.tags.push(self.salt.wrapping_add(index.wrapping_mul(101)) as u8);
        }
        let tag = &mut self.tags[index as usize];
        *tag = *tag % 255 + 1;
        Ok(index << 8 | u32::from(*tag))
    }

    /// Whether the region with this index has these addresses, and lets them be written if need be.
    pub fn covers(&self, index: u32, span: Span, writes: bool) -> bool {
        self.regions.get(&index).map(|it| it.region).is_some_and(|region| {
            let offset = (span.address as u64).wrapping_sub(region.start);
            (offset <= region.length && span.length as u64 <= region.length - offset)
                && (!writes || region.access.contains(IBV_ACCESS_LOCAL_WRITE))
        })
    }
}

impl Context {
    /// A key and its record, for an object that counts as a user of `pd`.
    fn new_key(&self, tables: &mut Tables, pd: Pd) -> Result<(u32, Part<KeyRecord>)> {
        tables.users(pd)?;
        let key = tables.keys.take()?;
        let record =
            self.heap.key_record(key >> 8).inspect_err(|_| tables.keys.slots.free(key >> 8))?;
        *tables.users(pd)? += 1;
        Ok((key, record))
    }

    /// Undoes [`new_key`](Self::new_key), for a key that is retired.
    fn free_key(&self, index: u32, pd: Pd) -> Result<()> {
        let mut tables = self.tables();
        tables.keys.slots.free(index);
        *tables.users(pd)? -= 1;
        Ok(())
    }

    /// Ends a key. Once this returns, no requester touches memory through it.
    fn retire(&self, record: &KeyRecord) {
        record.revoke();
        self.segment().lanes.wait_out(|_| true);
    }
}
