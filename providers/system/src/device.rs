//! [`Device`], in C. PDs, regions and windows go by the library's own handles.

#![allow(unsafe_code)]

use std::{ffi::c_void, os::fd::BorrowedFd, ptr, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Device, Errno, Error, Keys, Pd, Region, Result, Xrcd};

use crate::{
    System,
    explain::Explained,
    object::Owned,
    status::{done, offered},
};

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
    pub(crate) fn pd(&self, Pd(handle): Pd) -> Result<Arc<Owned<ibv_pd>>> {
        self.objects.pds.get(handle as usize)
    }

    /// # Safety
    ///
    /// `register` returns NULL or a new region of the PD that it is given.
    unsafe fn add_region(
        &self,
        pd: Pd,
        register: impl FnOnce(*mut ibv_pd) -> *mut ibv_mr,
    ) -> Result<Keys> {
        let pd = self.pd(pd)?;
        // SAFETY: the caller's promise, and the tables are dropped before the context.
        let mut region =
            unsafe { Owned::new(|| register(pd.as_ptr()), self.verbs.ibv_dereg_mr, ()) }?;
        let keys = keys_of(&mut region);
        self.objects.regions.insert(keys.handle as usize, region);
        Ok(keys)
    }
}

impl Device for System {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        let fd = self.slots.context.cmd_fd;
        // SAFETY: the context keeps it open.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.slots.context.async_fd) }
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        self.read_async_event()
    }

    fn completion_vectors(&self) -> u32 {
        self.slots.context.num_comp_vectors.cast_unsigned()
    }

    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Xrcd> {
        self.open_domain(file, oflags)
    }

    fn close_xrcd(&self, Xrcd(name): Xrcd) -> Result<()> {
        self.objects.domains.destroy(name as usize)
    }

    fn alloc_pd(&self) -> Result<Pd> {
        // SAFETY: the context is live, and outlives the tables.
        unsafe {
            let create = || (self.verbs.ibv_alloc_pd)(self.context.as_ptr());
            let pd = Owned::new(create, self.verbs.ibv_dealloc_pd, ())?;
            let handle = (*pd.as_ptr()).handle;
            self.objects.pds.insert(handle as usize, pd);
            Ok(Pd(handle))
        }
    }

    fn dealloc_pd(&self, Pd(handle): Pd) -> Result<()> {
        self.objects.pds.destroy(handle as usize)
    }

    unsafe fn reg_mr(&self, pd: Pd, region: &Region) -> Result<Keys> {
        let Region { start, length, iova, access } = *region;
        let (register, start) = (self.verbs.ibv_reg_mr_iova2, start as *mut c_void);
        // SAFETY: the caller's promise.
        unsafe { self.add_region(pd, |pd| register(pd, start, length as usize, iova, access)) }
            .explained(|errno| self.check_region(region, errno))
    }

    fn reg_dmabuf_mr(&self, pd: Pd, dmabuf: i32, region: &Region) -> Result<Keys> {
        let register = offered(self.verbs.ibv_reg_dmabuf_mr, "dma-buf regions")?;
        let Region { start, length, iova, access } = *region;
        // SAFETY: the region is none of this process's memory.
        unsafe {
            self.add_region(pd, |pd| register(pd, start, length as usize, iova, dmabuf, access))
        }
    }

    unsafe fn rereg_mr(
        &self,
        handle: u32,
        change: ibv_rereg_mr_flags,
        pd: Pd,
        region: &Region,
    ) -> Result<Keys> {
        let Region { start, length, iova, mut access } = *region;
        if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) && iova != start {
            return Err(Error::unsupported("moving a region to an iova other than its address"));
        }
        if !change.contains(IBV_REREG_MR_CHANGE_ACCESS) {
            access = ibv_access_flags::empty();
        }
        let pd = change.contains(IBV_REREG_MR_CHANGE_PD).then(|| self.pd(pd)).transpose()?;
        let pd = pd.as_ref().map_or(ptr::null_mut(), |pd| pd.as_ptr());
        let (verb, start, length) = (self.verbs.ibv_rereg_mr, start as *mut _, length as usize);
        self.objects.regions.exclusively(handle as usize, |mr| {
            // SAFETY: the caller's promise, and both objects are live.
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

    fn advise_mr(&self, pd: Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        let advise = offered(self.slots.advise_mr, "advice about on-demand paging")?;
        let count = u32::try_from(ranges.len()).map_err(|_| Error::invalid("too many ranges"))?;
        let pd = self.pd(pd)?;
        // SAFETY: the PD is live, and the ranges are only read.
        done(|| unsafe { advise(pd.as_ptr(), advice, flags, ranges.as_ptr().cast_mut(), count) })
    }

    fn dereg_mr(&self, handle: u32) -> Result<()> {
        self.objects.regions.destroy(handle as usize)
    }

    fn alloc_mw(&self, pd: Pd, kind: ibv_mw_type) -> Result<Keys> {
        let ops = &self.slots.context.ops;
        let (create, destroy) = offered(ops.alloc_mw.zip(ops.dealloc_mw), "memory windows")?;
        let pd = self.pd(pd)?;
        // SAFETY: the PD is live, and the context outlives the tables.
        unsafe {
            let mut window = Owned::new(|| create(pd.as_ptr(), kind), destroy, ())?;
            let ibv_mw { handle, rkey, .. } = *window.as_ptr();
            window.key = Some(window_key(rkey));
            self.objects.windows.insert(handle as usize, window);
            Ok(Keys { handle, lkey: 0, rkey })
        }
    }

    fn dealloc_mw(&self, handle: u32) -> Result<()> {
        self.objects.windows.destroy(handle as usize)
    }
}
