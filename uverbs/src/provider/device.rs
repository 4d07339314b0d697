//! [`Device`] for a kernel device.

use std::os::fd::{AsFd, BorrowedFd};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Device, Error, Keys, Pd, Queries, Region, Result};

use super::{Driver, Kernel};
use crate::{Udata, object::read_async_event, transport::refused};

impl<D: Driver> Queries for Kernel<D> {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        self.inquiry().query_device()
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        self.inquiry().query_port(port)
    }

    fn query_port_speed(&self, port: u32) -> Result<u64> {
        self.inquiry().query_port_speed(port)
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        self.inquiry().query_gid(port, index)
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        self.inquiry().query_gids()
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.inquiry().query_pkey(port, index)
    }
}

#[allow(unsafe_code)]
impl<D: Driver> Device for Kernel<D> {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.uverbs.as_fd())
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        self.async_fd.as_fd()
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        read_async_event(self.async_fd()).map_err(refused)
    }

    fn completion_vectors(&self) -> u32 {
        self.vectors
    }

    fn alloc_pd(&self) -> Result<Pd> {
        self.uverbs.alloc_pd(Udata::default()).map_err(|errno| self.inquiry().no_pd(errno))
    }

    fn dealloc_pd(&self, pd: Pd) -> Result<()> {
        self.uverbs.dealloc_pd(pd).map_err(refused)
    }

    unsafe fn reg_mr(&self, pd: Pd, region: &Region) -> Result<Keys> {
        if !D::HAS_IOVA && region.iova != region.start {
            return Err(Error::unsupported("an iova other than the region's address"));
        }
        let (request, mut reply) = (D::MrRequest::default(), D::MrReply::default());
        let udata = Udata::new(&request, &mut reply);
        // SAFETY: the caller's promise.
        unsafe { self.uverbs.reg_mr(pd, &self.acceptable(region), udata) }
            .map_err(|errno| self.inquiry().no_region(errno, region))
    }

    fn reg_dmabuf_mr(&self, pd: Pd, dmabuf: i32, region: &Region) -> Result<Keys> {
        self.uverbs
            .reg_dmabuf_mr(pd, dmabuf, &self.acceptable(region), Udata::default())
            .map_err(refused)
    }

    unsafe fn rereg_mr(
        &self,
        handle: u32,
        change: ibv_rereg_mr_flags,
        pd: Pd,
        region: &Region,
    ) -> Result<Keys> {
        // SAFETY: the caller's promise.
        unsafe {
            self.uverbs.rereg_mr(handle, change, pd, &self.acceptable(region), Udata::default())
        }
        .map_err(refused)
    }

    fn advise_mr(&self, pd: Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.uverbs.advise_mr(pd, advice, flags, ranges).map_err(refused)
    }

    fn dereg_mr(&self, handle: u32) -> Result<()> {
        self.uverbs.dereg_mr(handle).map_err(refused)
    }

    fn alloc_mw(&self, pd: Pd, kind: ibv_mw_type) -> Result<Keys> {
        let made = self.uverbs.alloc_mw(pd, kind, Udata::default());
        made.map_err(|errno| self.inquiry().no_window(errno, kind))
    }

    fn dealloc_mw(&self, handle: u32) -> Result<()> {
        self.uverbs.dealloc_mw(handle).map_err(refused)
    }
}
