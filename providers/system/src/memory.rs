//! Protection domains, regions and windows.

#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Created, Errno, Error, Keys, Region, Result};

use crate::{
    System,
    explain::Explained,
    object::{Owned, Raw},
    status::{done, offered},
};

pub type Pd = Raw<ibv_pd>;
pub type Mr = Raw<ibv_mr>;
pub type Mw = Raw<ibv_mw>;

/// The part of a window's key that binding it does not change.
pub fn window_key(rkey: u32) -> u32 {
    rkey >> 8
}

/// Reads the keys of a region, and notes the one by which a window is bound to it.
fn keys_of(region: &mut Owned<ibv_mr>) -> Keys {
    // SAFETY: the region is live, and no other call is using it.
    let ibv_mr { handle, lkey, rkey, .. } = unsafe { *region.as_ptr() };
    region.key = Some(lkey);
    Keys { handle, lkey, rkey }
}

impl System {
    pub(crate) fn new_pd(&self) -> Result<Created<Pd>> {
        // SAFETY: the context is live, and outlives the tables.
        unsafe {
            let create = || (self.verbs.ibv_alloc_pd)(self.context.as_ptr());
            let pd = Owned::new(create, self.verbs.ibv_dealloc_pd, ())?;
            Ok(Created {
                handle: (*pd.as_ptr()).handle,
                object: self.objects.pds.adopt(pd),
                granted: (),
            })
        }
    }

    /// # Safety
    ///
    /// `register` returns NULL or a new region of the PD that it is given.
    unsafe fn add_region(
        &self,
        pd: &Pd,
        register: impl FnOnce(*mut ibv_pd) -> *mut ibv_mr,
    ) -> Result<(Mr, Keys)> {
        let pd = self.objects.pds.get(pd)?;
        // SAFETY: `ibv_dereg_mr` destroys what `register` makes, and the tables are dropped before the
        // context.
        let mut region =
            unsafe { Owned::new(|| register(pd.as_ptr()), self.verbs.ibv_dereg_mr, ()) }?;
        let keys = keys_of(&mut region);
        Ok((self.objects.regions.adopt(region), keys))
    }

    /// # Safety
    ///
    /// As for [`Provider::reg_mr`](ibvrs_core::Provider::reg_mr).
    pub(crate) unsafe fn register(&self, pd: &Pd, region: &Region) -> Result<(Mr, Keys)> {
        let Region { start, length, iova, access } = *region;
        let (register, start) = (self.verbs.ibv_reg_mr_iova2, start as *mut c_void);
        // SAFETY: `ibv_reg_mr_iova2` makes a region, and has the contract of this function.
        unsafe { self.add_region(pd, |pd| register(pd, start, length as usize, iova, access)) }
            .explained(|errno| self.check_region(region, errno))
    }

    pub(crate) fn register_dmabuf(
        &self,
        pd: &Pd,
        dmabuf: i32,
        region: &Region,
    ) -> Result<(Mr, Keys)> {
        let register = offered(self.verbs.ibv_reg_dmabuf_mr, "dma-buf regions")?;
        let Region { start, length, iova, access } = *region;
        // SAFETY: the region is none of this process's memory.
        unsafe {
            self.add_region(pd, |pd| register(pd, start, length as usize, iova, dmabuf, access))
        }
    }

    /// # Safety
    ///
    /// As for [`Provider::rereg_mr`](ibvrs_core::Provider::rereg_mr).
    pub(crate) unsafe fn reregister(
        &self,
        mr: &Mr,
        change: ibv_rereg_mr_flags,
        pd: &Pd,
        region: &Region,
    ) -> Result<Keys> {
        let Region { start, length, iova, mut access } = *region;
        if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) && iova != start {
            return Err(Error::unsupported("moving a region to an iova other than its address"));
        }
        if !change.contains(IBV_REREG_MR_CHANGE_ACCESS) {
            access = ibv_access_flags::empty();
        }
        let pd = change
            .contains(IBV_REREG_MR_CHANGE_PD)
            .then(|| self.objects.pds.get(pd))
            .transpose()?;
        let pd = pd.as_ref().map_or(ptr::null_mut(), |pd| pd.as_ptr());
        let (verb, start, length) = (self.verbs.ibv_rereg_mr, start as *mut _, length as usize);
        self.objects.regions.exclusively(mr, |mr| {
            // SAFETY: `ibv_rereg_mr` has the contract of this function, and both objects are live.
            done(|| match unsafe { verb(mr.as_ptr(), change, pd, start, length, access) } {
                // The region has changed, though its old pages are still kept from children.
                0 | IBV_REREG_MR_ERR_DO_FORK_OLD => 0,
                // A provider that lacks the verb fails without a reason.
                _ if Errno::last_raw() == 0 => libc::EOPNOTSUPP,
                _ => Errno::last_raw(),
            })?;
            Ok(keys_of(mr))
        })
    }

    pub(crate) fn advise(
        &self,
        pd: &Pd,
        advice: u32,
        flags: u32,
        ranges: &[ibv_sge],
    ) -> Result<()> {
        let advise = offered(self.slots.advise_mr, "advice about on-demand paging")?;
        let count = u32::try_from(ranges.len()).map_err(|_| Error::invalid("too many ranges"))?;
        let pd = self.objects.pds.get(pd)?;
        // SAFETY: the PD is live, and the ranges are only read.
        done(|| unsafe { advise(pd.as_ptr(), advice, flags, ranges.as_ptr().cast_mut(), count) })
    }

    pub(crate) fn new_window(&self, pd: &Pd, kind: ibv_mw_type) -> Result<(Mw, Keys)> {
        let ops = &self.slots.context.ops;
        let (create, destroy) = offered(ops.alloc_mw.zip(ops.dealloc_mw), "memory windows")?;
        let pd = self.objects.pds.get(pd)?;
        // SAFETY: the PD is live, and the context outlives the tables.
        unsafe {
            let mut window = Owned::new(|| create(pd.as_ptr(), kind), destroy, ())?;
            let ibv_mw { handle, rkey, .. } = *window.as_ptr();
            window.key = Some(window_key(rkey));
            Ok((self.objects.windows.adopt(window), Keys { handle, lkey: 0, rkey }))
        }
    }
}
