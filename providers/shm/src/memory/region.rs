//! Memory regions.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Keys, Pd, Region, Result, rules};
use ibvrs_shareable::{Extent, Share};

use crate::{
    limits::SLOT_BITS,
    node::{Node, Tables},
    os,
    shared::{ALL_SHARED, Grant, LOCAL, Need, PAGES_SHARED, Standing},
};

pub struct Registration {
    key: u32,
    pd: Pd,
    region: Region,
    share: Share,
    /// The windows that have been bound to it, some of which may have been invalidated since.
    pub(super) windows: Vec<u32>,
}

impl Registration {
    fn grant(&self) -> Grant {
        let Region { access, iova, .. } = self.region;
        let sharing = match self.share.extent() {
            Extent::Nothing => ibv_access_flags::empty(),
            Extent::WholePages => PAGES_SHARED,
            Extent::Everything => ALL_SHARED,
        };
        let iova = if access.contains(IBV_ACCESS_ZERO_BASED) { 0 } else { iova };
        let access = (access - IBV_ACCESS_OPTIONAL_RANGE) | LOCAL | sharing;
        Grant { pd: self.pd.0, qp: 0, region: Region { access, iova, ..self.region } }
    }

    fn keys(&self) -> Keys {
        Keys { handle: self.key >> 8, lkey: self.key, rkey: self.key }
    }
}

/// Checks a region as pinning it would, and lets peers map it where they can.
///
/// # Safety
///
/// As for [`Device::reg_mr`](ibvrs_core::Device::reg_mr).
#[allow(unsafe_code)]
unsafe fn admit(limits: &ibv_device_attr, region: &Region) -> Result<Share> {
    let Region { start, length, access, .. } = *region;
    rules::check_region(limits, region)?;
    let lacking = access & (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT);
    if !lacking.is_empty() {
        return Err(Error::unsupported(format_args!("{lacking:?}")));
    }
    if length == 0 {
        return Err(Error::invalid("the region is empty"));
    }
    if access.contains(IBV_ACCESS_ON_DEMAND) {
        return Ok(ibvrs_shareable::hold(start as usize, length as usize));
    }
    let writable = access.contains(IBV_ACCESS_LOCAL_WRITE);
    os::populate(start as usize, length as usize, writable)
        .map_err(|_| rules::unmapped(start, length, access))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { Share::new(start as usize, length as usize, writable) })
}

#[allow(unsafe_code)]
impl Node {
    /// The next key of a free index, for an object that counts as a user of `pd`.
    pub(super) fn new_key(&self, tables: &mut Tables, pd: Pd) -> Result<u32> {
        tables.users(pd)?;
        let index = tables.key_slots.take()?;
        *tables.users(pd)? += 1;
        Ok(self.segment.keys.fresh(index, (self.member.id() >> SLOT_BITS) as u32))
    }

    /// Retires a key for good, and undoes [`new_key`](Self::new_key).
    pub(super) fn end_key(&self, index: u32, pd: Pd, doing: &'static str) -> Result<()> {
        self.retire(index, pd, doing);
        let mut tables = self.tables();
        tables.key_slots.free(index);
        *tables.users(pd)? -= 1;
        Ok(())
    }

    fn enter(&self, tables: &mut Tables, registration: Registration) -> Keys {
        let keys = registration.keys();
        self.segment.keys.publish(keys.lkey, &registration.grant());
        tables.regions.insert(keys.handle, registration);
        keys
    }

    /// Takes a region out of the table, so that no window can be bound to it.
    fn withdraw(&self, tables: &mut Tables, handle: u32) -> Result<Registration> {
        let found = tables.regions.get(&handle).ok_or_else(missing)?;
        let bound = found.windows.iter().filter(|index| tables.windows[index].is_bound(self));
        match bound.count() {
            0 => tables.regions.remove(&handle).ok_or_else(missing),
            count => {
                Err(Error::new(Errno::EBUSY, format!("{count} windows are bound to the region")))
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Device::reg_mr`](ibvrs_core::Device::reg_mr).
    pub unsafe fn register(
        &self,
        limits: &ibv_device_attr,
        pd: Pd,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: the caller's promise.
        let share = unsafe { admit(limits, region) }?;
        let tables = &mut self.tables();
        let key = self.new_key(tables, pd)?;
        Ok(self
            .enter(tables, Registration { key, pd, region: *region, share, windows: Vec::new() }))
    }

    /// The key stays the same. A failure leaves the region as it was.
    ///
    /// # Safety
    ///
    /// As for [`Device::rereg_mr`](ibvrs_core::Device::rereg_mr).
    pub unsafe fn reregister(
        &self,
        limits: &ibv_device_attr,
        handle: u32,
        change: ibv_rereg_mr_flags,
        (new_pd, new): (Pd, &Region),
    ) -> Result<Keys> {
        let (mut pd, mut region) =
            self.tables().regions.get(&handle).map(|it| (it.pd, it.region)).ok_or_else(missing)?;
        if change.contains(IBV_REREG_MR_CHANGE_PD) {
            pd = new_pd;
        }
        if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
            region = Region { access: region.access, ..*new };
        }
        if change.contains(IBV_REREG_MR_CHANGE_ACCESS) {
            region.access = new.access;
        }
        // SAFETY: the caller's promise.
        let share = unsafe { admit(limits, &region) }?;
        let old = {
            let tables = &mut self.tables();
            tables.users(pd)?;
            let old = self.withdraw(tables, handle)?;
            *tables.users(pd)? += 1;
            old
        };
        self.retire(handle, old.pd, "changing a region");
        let tables = &mut self.tables();
        *tables.users(old.pd)? -= 1;
        Ok(self
            .enter(tables, Registration { key: old.key, pd, region, share, windows: Vec::new() }))
    }

    pub fn deregister(&self, handle: u32) -> Result<()> {
        let registration = self.withdraw(&mut self.tables(), handle)?;
        // Its pages stay shared until after this.
        self.end_key(handle, registration.pd, "deregistering a region")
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
        let access = if writable { IBV_ACCESS_LOCAL_WRITE } else { ibv_access_flags::empty() };
        let need = Need::local(pd.0, access | IBV_ACCESS_ON_DEMAND, Standing::Valid);
        ranges.iter().try_for_each(|range| {
            let place =
                self.segment.keys.translate(range.lkey, range.addr, range.length.into(), need);
            let span = place.map_err(Error::invalid)?.span;
            match advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT
                || os::populate(span.address, span.length, writable).is_ok()
            {
                false if flags != 0 => {
                    Err(rules::unmapped(range.addr, range.length.into(), access))
                }
                _ => Ok(()),
            }
        })
    }
}

fn missing() -> Error {
    Error::invalid("the region does not exist")
}
