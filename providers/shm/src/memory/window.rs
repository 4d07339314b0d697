//! Memory windows. A bound one is a key like a region's, which is good only for remote access.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Keys, Region, Result};

use super::KeyTable;
use crate::{
    context::{Context, Pd},
    os::Part,
    responder::Reason,
    shared::{Grant, KeyRecord, LOCAL, Need, ONE_QP, PRIVATE},
};

pub(super) struct Window {
    pd: Pd,
    kind: ibv_mw_type,
    /// The key that it was last bound under.
    key: u32,
    record: Part<KeyRecord>,
    /// The index of the region that lists it, and the number of the QP that bound it.
    listed: Option<(u32, u32)>,
}

/// A request to bind the window `rkey` to a range of the region `lkey`.
#[derive(Clone, Copy)]
pub struct Binding {
    pub rkey: u32,
    pub new_rkey: u32,
    pub lkey: u32,
    pub access: ibv_access_flags,
    pub address: u64,
    pub length: u64,
}

impl Window {
    /// A peer may invalidate it, so only the shared record knows.
    pub(super) fn is_bound(&self) -> bool {
        self.record.grant(self.key).is_some()
    }
}

fn refused(why: &'static str) -> Reason {
    Reason::Local(IBV_WC_MW_BIND_ERR, why)
}

impl KeyTable {
    /// Takes a window off the lists of its region and its QP.
    fn unlist(&mut self, index: u32) {
        if let Some((region, qp)) = self.windows.get_mut(&index).and_then(|it| it.listed.take()) {
            self.regions.entry(region).and_modify(|it| _ = it.windows.remove(&index));
            self.bound.entry(qp).and_modify(|windows| _ = windows.remove(&index));
        }
    }
}

impl Context {
    pub fn alloc_window(&self, pd: Pd, kind: ibv_mw_type) -> Result<Keys> {
        if kind != IBV_MW_TYPE_1 && kind != IBV_MW_TYPE_2 {
            return Err(Error::invalid(format!("{kind:?} is no type of window")));
        }
        let tables = &mut self.tables();
        let (key, record) = self.new_key(tables, pd)?;
        tables.keys.windows.insert(key >> 8, Window { pd, kind, key, record, listed: None });
        Ok(Keys { handle: key >> 8, lkey: 0, rkey: key })
    }

    pub fn dealloc_window(&self, handle: u32) -> Result<()> {
        let window = {
            let keys = &mut self.tables().keys;
            keys.unlist(handle);
            let window = keys.windows.remove(&handle);
            let window = window.ok_or(Error::new(Errno::ENOENT, "the window does not exist"))?;
            // Its region may be deregistered as soon as the tables are unlocked.
            window.record.revoke();
            window
        };
        self.retire(&window.record);
        self.free_key(handle, window.pd)
    }

    /// What the window would stand for, or `None` to unbind it.
    fn check_binding(
        &self,
        keys: &KeyTable,
        qp: u32,
        pd: Pd,
        bind: &Binding,
    ) -> Result<Option<Grant>, Reason> {
        let window = keys.windows.get(&(bind.rkey >> 8)).filter(|window| window.pd == pd);
        let window = window.ok_or(refused("the window is not one of the QP's PD"))?;
        let of_one_qp = window.kind == IBV_MW_TYPE_2;
        if of_one_qp && (bind.length == 0 || window.is_bound()) {
            return Err(refused("a window of type 2 must be unbound, and be given a length"));
        }
        if bind.length == 0 {
            return Ok(None);
        }
        let writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        let mut need = Need { pd: pd.0, qp: None, access: LOCAL | IBV_ACCESS_MW_BIND };
        need.access.set(IBV_ACCESS_LOCAL_WRITE, bind.access.intersects(writes));
        let found = self
            .segment()
            .translate((bind.lkey, bind.address, bind.length), need)
            .map_err(refused)?;
        if !keys.regions.contains_key(&(bind.lkey >> 8)) {
            return Err(refused("the region is being deregistered"));
        }
        let inherited = found.grant.region.access & (PRIVATE | IBV_ACCESS_ON_DEMAND);
        let mut access = bind.access & (writes | IBV_ACCESS_REMOTE_READ) | inherited;
        access.set(ONE_QP, of_one_qp);
        let iova = if bind.access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { bind.address };
        let region = Region { start: found.span.address as u64, length: bind.length, iova, access };
        Ok(Some(Grant { qp, region, ..found.grant }))
    }

    /// Carries out a bind for the QP with this number. Nothing uses the old key afterwards.
    pub fn bind_window(&self, qp: u32, pd: Pd, bind: &Binding) -> Result<(), Reason> {
        let (index, tables) = (bind.rkey >> 8, self.tables());
        self.check_binding(&tables.keys, qp, pd, bind)?;
        let old = Some(&tables.keys.windows[&index])
            .filter(|it| it.is_bound())
            .map(|it| it.record.clone());
        drop(tables);
        old.inspect(|record| self.retire(record));

        let keys = &mut self.tables().keys;
        let grant = self.check_binding(keys, qp, pd, bind)?;
        keys.unlist(index);
        if let Some((grant, window)) = grant.zip(keys.windows.get_mut(&index)) {
            (window.key, window.listed) =
                (index << 8 | bind.new_rkey & 0xff, Some((grant.region_index, qp)));
            keys.regions.entry(grant.region_index).and_modify(|it| _ = it.windows.insert(index));
            if window.kind == IBV_MW_TYPE_2 {
                keys.bound.entry(qp).or_default().insert(index);
            }
            window.record.publish(window.key, &grant);
        }
        Ok(())
    }

    /// Carries out a local invalidation.
    pub fn invalidate_window(&self, pd: Pd, key: u32) -> Result<(), Reason> {
        let is_it =
            |it: &&Window| (it.key, it.kind, it.pd) == (key, IBV_MW_TYPE_2, pd) && it.is_bound();
        let record =
            self.tables().keys.windows.get(&(key >> 8)).filter(is_it).map(|it| it.record.clone());
        let why = "the key is not that of a bound window of type 2 in the QP's PD";
        record.map(|record| self.retire(&record)).ok_or(refused(why))
    }

    /// Unbinds the windows of a QP that has no requester left, before its number is used again.
    pub fn unbind_windows_of(&self, qp: u32) {
        let keys = &mut self.tables().keys;
        keys.bound
            .remove(&qp)
            .into_iter()
            .flatten()
            .for_each(|it| keys.windows[&it].record.revoke());
    }
}
