//! Protection domains, memory regions and memory windows.

use std::os::fd::RawFd;

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Errno, Keys, Region};

use super::{Destroy, byte};
use crate::{Encoding, Udata, Uverbs, transport::Method};

/// The handle of a protection domain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pd(pub u32);

impl Uverbs {
    /// `ALLOC_PD`.
    pub fn alloc_pd(&self, udata: Udata<'_>) -> Result<Pd, Errno> {
        self.command(IB_USER_VERBS_CMD_ALLOC_PD, &ib_uverbs_alloc_pd::default(), udata)
            .map(|reply: ib_uverbs_alloc_pd_resp| Pd(reply.pd_handle))
    }

    /// `PD_DESTROY`.
    pub fn dealloc_pd(&self, Pd(pd_handle): Pd) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_PD,
            method: UVERBS_METHOD_PD_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_PD_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_DEALLOC_PD,
        };
        self.destroy(ids, pd_handle, &ib_uverbs_dealloc_pd { pd_handle })
    }

    /// `REG_MR`.
    ///
    /// # Safety
    ///
    /// As for [`Provider::reg_mr`](ibvrs_core::Provider::reg_mr).
    #[allow(unsafe_code)]
    pub unsafe fn reg_mr(&self, pd: Pd, region: &Region, udata: Udata<'_>) -> Result<Keys, Errno> {
        let request = ib_uverbs_reg_mr {
            response: 0,
            start: region.start,
            length: region.length,
            hca_va: region.iova,
            pd_handle: pd.0,
            access_flags: region.access.0,
        };
        let ib_uverbs_reg_mr_resp { mr_handle, lkey, rkey } =
            self.command(IB_USER_VERBS_CMD_REG_MR, &request, udata)?;
        Ok(Keys { handle: mr_handle, lkey, rkey })
    }

    /// The native `REG_MR`, which can name a dma-buf and a DMA handle.
    ///
    /// # Safety
    ///
    /// As for [`Self::reg_mr`], unless there is a dma-buf.
    #[allow(unsafe_code)]
    pub unsafe fn reg_mr_ex(
        &self,
        pd: Pd,
        region: &Region,
        dmabuf: Option<RawFd>,
        dma_handle: Option<u32>,
    ) -> Result<Keys, Errno> {
        let is_new = dmabuf.is_some() || dma_handle.is_some();
        let mut udata = Udata::default().needing(is_new, Encoding::Native);
        let (mut lkey, mut rkey) = (0u32, 0u32);
        let mut method = Method::<10>::new(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_MR);
        method
            .creates(UVERBS_ATTR_REG_MR_HANDLE)
            .output(UVERBS_ATTR_REG_MR_RESP_LKEY, &mut lkey)
            .output(UVERBS_ATTR_REG_MR_RESP_RKEY, &mut rkey)
            .handle(UVERBS_ATTR_REG_MR_PD_HANDLE, pd.0)
            .handle_if(UVERBS_ATTR_REG_MR_DMA_HANDLE, dma_handle)
            .value(UVERBS_ATTR_REG_MR_LENGTH, region.length)
            .value(UVERBS_ATTR_REG_MR_IOVA, region.iova)
            .value(UVERBS_ATTR_REG_MR_ACCESS_FLAGS, region.access);
        match dmabuf {
            Some(fd) => method
                .fd(UVERBS_ATTR_REG_MR_FD, fd)
                .value(UVERBS_ATTR_REG_MR_FD_OFFSET, region.start),
            None => method.value(UVERBS_ATTR_REG_MR_ADDR, region.start),
        };
        if self.try_method(method.udata(&mut udata))? {
            return Ok(Keys { handle: method.created(), lkey, rkey });
        }
        // SAFETY: a dma-buf needs the native method, so this is memory, for which the caller answers.
        unsafe { self.reg_mr(pd, region, udata) }
    }

    /// `QUERY_MR`. Also returns the region's length.
    pub fn query_mr(&self, handle: u32) -> Result<(Keys, u64), Errno> {
        let (mut keys, mut length) = (Keys { handle, lkey: 0, rkey: 0 }, 0u64);
        self.method(
            Method::<4>::new(UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR)
                .handle(UVERBS_ATTR_QUERY_MR_HANDLE, handle)
                .output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, &mut keys.lkey)
                .output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, &mut keys.rkey)
                .output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, &mut length),
        )?;
        Ok((keys, length))
    }

    /// `REREG_MR`.
    ///
    /// # Safety
    ///
    /// As for [`Provider::rereg_mr`](ibvrs_core::Provider::rereg_mr).
    #[allow(unsafe_code)]
    pub unsafe fn rereg_mr(
        &self,
        handle: u32,
        change: ibv_rereg_mr_flags,
        pd: Pd,
        region: &Region,
        udata: Udata<'_>,
    ) -> Result<Keys, Errno> {
        let request = ib_uverbs_rereg_mr {
            response: 0,
            mr_handle: handle,
            flags: change.0,
            start: region.start,
            length: region.length,
            hca_va: region.iova,
            pd_handle: pd.0,
            access_flags: region.access.0,
        };
        let ib_uverbs_rereg_mr_resp { lkey, rkey } =
            self.command(IB_USER_VERBS_CMD_REREG_MR, &request, udata)?;
        Ok(Keys { handle, lkey, rkey })
    }

    /// `REG_DMABUF_MR`.
    pub fn reg_dmabuf_mr(
        &self,
        pd: Pd,
        dmabuf: RawFd,
        region: &Region,
        mut udata: Udata<'_>,
    ) -> Result<Keys, Errno> {
        let (mut lkey, mut rkey) = (0u32, 0u32);
        let mut method = Method::<11>::new(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR);
        method
            .creates(UVERBS_ATTR_REG_DMABUF_MR_HANDLE)
            .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &mut lkey)
            .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &mut rkey)
            .handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, pd.0)
            .value(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, region.start)
            .value(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, region.length)
            .value(UVERBS_ATTR_REG_DMABUF_MR_IOVA, region.iova)
            .value(UVERBS_ATTR_REG_DMABUF_MR_FD, dmabuf)
            .value(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, region.access);
        self.method(method.udata(&mut udata))?;
        Ok(Keys { handle: method.created(), lkey, rkey })
    }

    /// `ADVISE_MR`.
    pub fn advise_mr(&self, pd: Pd, advice: u32, flags: u32, of: &[ibv_sge]) -> Result<(), Errno> {
        self.method(
            Method::<4>::new(UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR)
                .handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE, pd.0)
                .value(UVERBS_ATTR_ADVISE_MR_ADVICE, u64::from(advice))
                .value(UVERBS_ATTR_ADVISE_MR_FLAGS, flags)
                .input(UVERBS_ATTR_ADVISE_MR_SGE_LIST, of),
        )
    }

    /// `MR_DESTROY`.
    pub fn dereg_mr(&self, mr_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_MR,
            method: UVERBS_METHOD_MR_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_MR_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_DEREG_MR,
        };
        self.destroy(ids, mr_handle, &ib_uverbs_dereg_mr { mr_handle })
    }

    /// `ALLOC_MW`.
    pub fn alloc_mw(&self, pd: Pd, kind: ibv_mw_type, udata: Udata<'_>) -> Result<Keys, Errno> {
        let mw_type = byte(kind.0)?;
        let request = ib_uverbs_alloc_mw { pd_handle: pd.0, mw_type, ..Default::default() };
        let ib_uverbs_alloc_mw_resp { mw_handle, rkey } =
            self.command(IB_USER_VERBS_CMD_ALLOC_MW, &request, udata)?;
        Ok(Keys { handle: mw_handle, lkey: 0, rkey })
    }

    /// `MW_DESTROY`.
    pub fn dealloc_mw(&self, mw_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_MW,
            method: UVERBS_METHOD_MW_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_MW_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_DEALLOC_MW,
        };
        self.destroy(ids, mw_handle, &ib_uverbs_dealloc_mw { mw_handle })
    }
}
