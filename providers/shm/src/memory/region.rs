//! Memory regions.

use std::sync::Arc;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Keys, Region, Result, rules};
use rustc_hash::FxHashSet;

use super::pages::Pages;
use crate::{
    context::{Context, Pd, Tables},
    fabric::Heap,
    os::Part,
    shared::{Grant, KeyRecord, LOCAL, Need, PRIVATE},
};

pub(super) struct Registration {
    key: u32,
    pd: Pd,
    pub region: Region,
    record: Part<KeyRecord>,
    pub pages: Arc<Pages>,
    /// The windows that have been bound to it, some of which may have been invalidated since.
    pub windows: FxHashSet<u32>,
}

/// Checks a region, and pins its pages.
fn admit(heap: &Arc<Heap>, limits: &ibv_device_attr, region: &Region) -> Result<Arc<Pages>> {
    let Region { start, length, access, .. } = *region;
    rules::check_region(limits, region)?;
    let lacking = access & (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT);
    if !lacking.is_empty() {
        return Err(Error::unsupported(format_args!("{lacking:?}")));
    }
    if length == 0 && (start as usize).is_multiple_of(ibvrs_shareable::page_size()) {
        return Err(Error::invalid("the region is empty, and touches no page"));
    }
    Pages::pin(heap, region)
}

impl Tables {
    fn enter(&mut self, registration: Registration) -> Keys {
        let Registration { key, pd, region, ref record, ref pages, .. } = registration;
        let iova = if region.access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { region.iova };
        let mut access = (region.access - IBV_ACCESS_OPTIONAL_RANGE) | LOCAL;
        access.set(PRIVATE, pages.are_private());
        pages.publish_in(record.clone());
        let index = key >> 8;
        record.publish(
            key,
            &Grant {
                pd: pd.0,
                qp: 0,
                region_index: index,
                region: Region { access, iova, ..region },
            },
        );
        Context::note_recent(&mut self.keys.recent, index, &region);
        self.keys.regions.insert(index, registration);
        Keys { handle: index, lkey: key, rkey: key }
    }

    /// Takes a region out of the table, so that no window can be bound to it.
    fn withdraw(&mut self, handle: u32) -> Result<Registration> {
        let found = self.keys.regions.get(&handle).ok_or_else(missing)?;
        match found.windows.iter().filter(|index| self.keys.windows[index].is_bound()).count() {
            0 => self.keys.regions.remove(&handle).ok_or_else(missing),
            count => {
                Err(Error::new(Errno::EBUSY, format!("{count} windows are bound to the region")))
            }
        }
    }
}

impl Context {
    pub fn register(&self, limits: &ibv_device_attr, pd: Pd, region: &Region) -> Result<Keys> {
        let (pages, tables) = (admit(&self.heap, limits, region)?, &mut self.tables());
        let ((key, record), windows) = (self.new_key(tables, pd)?, FxHashSet::default());
        Ok(tables.enter(Registration { key, pd, region: *region, record, pages, windows }))
    }

    /// The key stays the same. A failure leaves the region as it was.
    pub fn reregister(
        &self,
        limits: &ibv_device_attr,
        handle: u32,
        change: ibv_rereg_mr_flags,
        (new_pd, new): (Pd, &Region),
    ) -> Result<Keys> {
        let found = self.tables().keys.regions.get(&handle).map(|it| (it.pd, it.region));
        let (mut pd, mut region) = found.ok_or_else(missing)?;
        if change.contains(IBV_REREG_MR_CHANGE_PD) {
            pd = new_pd;
        }
        if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
            region = Region { access: region.access, ..*new };
        }
        if change.contains(IBV_REREG_MR_CHANGE_ACCESS) {
            region.access = new.access;
        }
        let pages = admit(&self.heap, limits, &region)?;
        let old = {
            let tables = &mut self.tables();
            tables.users(pd)?;
            let old = tables.withdraw(handle)?;
            *tables.users(pd)? += 1;
            old
        };
        self.end_use_of(&old);
        let (tables, windows) = (&mut self.tables(), FxHashSet::default());
        *tables.users(old.pd)? -= 1;
        Ok(tables.enter(Registration { pd, region, pages, windows, ..old }))
    }

    pub fn deregister(&self, handle: u32) -> Result<()> {
        let registration = self.tables().withdraw(handle)?;
        self.end_use_of(&registration);
        self.free_key(handle, registration.pd)
    }

    /// Once this returns, neither a requester nor this process's own requests touch the region.
    fn end_use_of(&self, registration: &Registration) {
        self.retire(&registration.record);
        self.posters.wait_out(|poster| &poster.using_keys);
        registration.pages.unpin();
    }

    /// Pages in ranges of on-demand regions. That is done at once, whatever the flags say.
    pub fn advise(&self, pd: Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        if advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
            return Err(Error::unsupported(format_args!("the advice {advice}")));
        }
        if flags & !IBV_ADVISE_MR_FLAG_FLUSH != 0 || ranges.is_empty() {
            return Err(Error::invalid("the flags have unknown bits, or there is no range"));
        }
        let writable = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        let need = Need::local(pd.0, writable);
        let need = Need { access: need.access | IBV_ACCESS_ON_DEMAND, ..need };
        ranges.iter().try_for_each(|range| {
            let found =
                self.segment().translate((range.lkey, range.addr, range.length.into()), need);
            let span = found.map_err(Error::invalid)?.span;
            if advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
                return Ok(());
            }
            let paged_in = ibvrs_shareable::populate(span.address, span.length, writable);
            if flags == 0 { Ok(()) } else { paged_in }
        })
    }
}

fn missing() -> Error {
    Error::new(Errno::ENOENT, "the region does not exist")
}
