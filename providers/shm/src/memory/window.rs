//! Memory windows. A bound one is a key like a region's, which is good only for remote access.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Keys, Pd, Region, Result};

use super::Ongoing;
use crate::{
    node::{Node, Tables},
    qp::Obstacle,
    shared::{ALL_SHARED, Grant, Need, PAGES_SHARED, Standing},
};

pub struct Window {
    pd: Pd,
    kind: ibv_mw_type,
    /// The key that it was last bound under.
    key: u32,
    /// The region that lists it.
    region: Option<u32>,
    /// The visits that began before its key was revoked, while a request waits for them.
    awaited: Option<Vec<Ongoing>>,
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
    pub(super) fn is_bound(&self, node: &Node) -> bool {
        node.segment.keys.grant(self.key, Standing::Revoked).is_some()
    }
}

const STOPPED_PEER: Obstacle = Obstacle::Busy("a stopped peer may be using the window");

fn refused(why: &'static str) -> Obstacle {
    Obstacle::Local(IBV_WC_MW_BIND_ERR, why)
}

impl Tables {
    /// Takes a window off the list of its region.
    fn unlist(&mut self, index: u32) {
        let region = self.windows.get_mut(&index).and_then(|window| window.region.take());
        if let Some(region) = region.and_then(|region| self.regions.get_mut(&region)) {
            region.windows.retain(|&other| other != index);
        }
    }
}

impl Node {
    pub fn alloc_window(&self, pd: Pd, kind: ibv_mw_type) -> Result<Keys> {
        if kind != IBV_MW_TYPE_1 && kind != IBV_MW_TYPE_2 {
            return Err(Error::invalid(format!("{kind:?} is no type of window")));
        }
        let tables = &mut self.tables();
        let key = self.new_key(tables, pd)?;
        tables.windows.insert(key >> 8, Window { pd, kind, key, region: None, awaited: None });
        Ok(Keys { handle: key >> 8, lkey: 0, rkey: key })
    }

    pub fn dealloc_window(&self, handle: u32) -> Result<()> {
        let window = {
            let mut tables = self.tables();
            tables.unlist(handle);
            let window = tables.windows.remove(&handle);
            let window = window.ok_or(Error::invalid("the window does not exist"))?;
            // Its region may be deregistered as soon as the tables are unlocked.
            self.segment.keys.set_standing(handle, Standing::Revoked);
            window
        };
        self.end_key(handle, window.pd, "freeing a window")
    }

    /// What the window would stand for, or `None` to unbind it.
    fn check_binding(
        &self,
        tables: &Tables,
        qp: u32,
        pd: Pd,
        bind: &Binding,
    ) -> Result<Option<Grant>, Obstacle> {
        let window = tables.windows.get(&(bind.rkey >> 8)).filter(|window| window.pd == pd);
        let window = window.ok_or(refused("the window is not one of the QP's PD"))?;
        let of_one_qp = window.kind == IBV_MW_TYPE_2;
        if of_one_qp && (bind.length == 0 || window.is_bound(self)) {
            return Err(refused("a window of type 2 must be unbound, and be given a length"));
        }
        if bind.length == 0 {
            return Ok(None);
        }
        let writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        let mut needed = IBV_ACCESS_MW_BIND;
        needed.set(IBV_ACCESS_LOCAL_WRITE, bind.access.intersects(writes));
        let need = Need::local(pd.0, needed, Standing::Valid);
        let place = self
            .segment
            .keys
            .translate(bind.lkey, bind.address, bind.length, need)
            .map_err(refused)?;
        if !tables.regions.contains_key(&(bind.lkey >> 8)) {
            return Err(refused("the region is being deregistered"));
        }
        let inherited =
            place.grant.region.access & (ALL_SHARED | PAGES_SHARED | IBV_ACCESS_ON_DEMAND);
        let region = Region {
            start: place.span.address as u64,
            length: bind.length,
            iova: if bind.access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { bind.address },
            access: bind.access & (writes | IBV_ACCESS_REMOTE_READ) | inherited,
        };
        Ok(Some(Grant { pd: pd.0, qp: if of_one_qp { qp } else { 0 }, region }))
    }

    /// Carries out a bind for the QP with this number. Nothing uses the old key afterwards.
    pub fn bind_window(&self, qp: u32, pd: Pd, bind: &Binding) -> Result<(), Obstacle> {
        let (index, tables) = (bind.rkey >> 8, self.tables());
        self.check_binding(&tables, qp, pd, bind)?;
        let old = Some(&tables.windows[&index]).filter(|it| it.is_bound(self)).map(|it| it.key);
        drop(tables);
        old.map_or(Ok(()), |key| self.unbind(key, pd))?;

        let tables = &mut self.tables();
        let grant = self.check_binding(tables, qp, pd, bind)?;
        tables.unlist(index);
        let (key, region) = (index << 8 | bind.new_rkey & 0xff, bind.lkey >> 8);
        if let Some(grant) = grant {
            tables
                .windows
                .entry(index)
                .and_modify(|it| (it.key, it.region, it.awaited) = (key, Some(region), None));
            tables.regions.entry(region).and_modify(|it| it.windows.push(index));
            self.segment.keys.publish(key, &grant);
        }
        Ok(())
    }

    /// Carries out a local invalidation.
    pub fn invalidate_window(&self, pd: Pd, key: u32) -> Result<(), Obstacle> {
        match self.segment.keys.grant(key, Standing::Revoked) {
            Some(grant) if grant.qp != 0 && grant.pd == pd.0 => self.unbind(key, pd),
            _ => Err(refused("the key is not that of a bound window of type 2 in the QP's PD")),
        }
    }

    /// Can be tried again. A post must not wait for a stopped peer, as a control call would.
    fn unbind(&self, key: u32, pd: Pd) -> Result<(), Obstacle> {
        self.segment.keys.set_standing(key >> 8, Standing::Revoked);
        // A later try waits for the same visits: peers that never pause always have some new one.
        let earlier = self.tables().windows.get_mut(&(key >> 8)).and_then(|it| it.awaited.take());
        let mut visits = earlier.unwrap_or_else(|| self.visits_in_progress(pd));
        visits.retain(|visit| !self.passes_soon(visit));
        if !visits.is_empty() {
            self.tables().windows.entry(key >> 8).and_modify(|it| it.awaited = Some(visits));
            return Err(STOPPED_PEER);
        }
        self.segment.keys.set_standing(key >> 8, Standing::Gone);
        Ok(())
    }

    /// Unbinds the windows of a QP that has no visitor left, before its number is used again.
    pub fn unbind_windows_of(&self, qp: u32) {
        for window in self.tables().windows.values() {
            if self.segment.keys.grant(window.key, Standing::Revoked).is_some_and(|it| it.qp == qp)
            {
                self.segment.keys.set_standing(window.key >> 8, Standing::Gone);
            }
        }
    }
}
