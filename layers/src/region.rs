//! What is recorded of a context's regions.

use ibvrs_abi::verbs::*;
use ibvrs_core::lock;
use ibvrs_shareable::Watch;

use crate::{
    Context,
    board::{Key, Record},
    check,
};

/// A region, as it was registered.
#[allow(
    missing_docs,
    reason = "they are the fields of `ibv_mr` and the arguments of `ibv_reg_mr_iova`"
)]
pub struct RegionShape {
    pub address: u64,
    pub pd: u32,
    pub lkey: u32,
    pub rkey: u32,
    /// Where its bytes are, if they are this process's memory.
    pub start: Option<u64>,
    pub iova: u64,
    pub length: u64,
    pub access: ibv_access_flags,
}

impl Context {
    /// The newest region that has had this lkey.
    #[inline(always)]
    pub(crate) fn lkey(&self, lkey: u32) -> Option<(u32, &'static Key)> {
        self.find(&self.keys, lkey.into(), |it| {
            it.context.get() == self.number && it.is_local.get() != 0
        })
    }

    /// Records a region.
    pub fn add_region(&self, shape: &RegionShape) {
        let RegionShape { lkey, rkey, length, access, .. } = *shape;
        let start = shape.start.filter(|_| !access.contains(IBV_ACCESS_ON_DEMAND));
        let keys = [Some(lkey), Some(rkey).filter(|&it| it != lkey)];
        for key in keys.into_iter().flatten().filter(|_| self.mode.explains) {
            let added = self.board.insert(key.into(), |_, it: &Key| {
                it.context.set(self.number);
                it.region.set(shape.address);
                it.pd.set(shape.pd);
                it.iova.set(if access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { shape.iova });
                it.start.set(start.unwrap_or(0));
                it.length.set(length);
                it.access.set(access.0);
                it.is_local.set(key == lkey);
                it.is_remote.set(key == rkey);
            });
            added.inspect(|(_, record)| self.keys.set(key.into(), record));
            if let Some(((index, record), start)) = added.zip(start).filter(|_| self.mode.checks)
                && let Some(watch) = Watch::new(start as usize, length as usize, record)
            {
                lock(&self.process.watches).insert(index, watch);
            }
        }
    }

    /// What was recorded of the region with this lkey, but for its rkey.
    pub fn region(&self, lkey: u32) -> Option<RegionShape> {
        let (key, rkey) = (self.lkey(lkey)?.1, lkey);
        let (address, pd, iova, length) =
            (key.region.get(), key.pd.get(), key.iova.get(), key.length.get());
        Some(RegionShape {
            address,
            pd,
            lkey,
            rkey,
            start: Some(key.start.get()).filter(|&it| it != 0),
            iova,
            length,
            access: key.access(),
        })
    }

    /// Finds the records of a region, before a call that may end it. What this returns is to be called if it has.
    pub fn removing_region(
        &self,
        call: &'static str,
        address: u64,
        keys: [u32; 2],
    ) -> impl FnOnce() {
        let is_its = |it: &Key| it.region.get() == address && it.entry().is_live();
        let found = keys.map(|key| self.board.find(key.into(), is_its));
        if let Some((_, key)) = found[0].filter(|_| self.mode.checks) {
            check::memory::deregistering(self, call, key);
        }
        move || found.into_iter().flatten().for_each(|(index, _)| self.retire_key(index))
    }

    pub(crate) fn retire_key(&self, index: u32) {
        let watch = lock(&self.process.watches).remove(&index);
        drop(watch);
        self.board.retire::<Key>(index);
    }
}
