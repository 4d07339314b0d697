//! Memory on the device, and the handles that steer its DMA.

use std::os::fd::OwnedFd;

use ibvrs_abi::{kernel::ioctl::*, verbs::*};
use ibvrs_core::{Errno, Keys, Region};

use super::event::adopt;
use crate::{Pd, Udata, Uverbs, transport::Method};

impl Uverbs {
    /// `DM_ALLOC`. Returns the handle.
    pub fn alloc_dm(&self, attr: &ibv_alloc_dm_attr, mut udata: Udata<'_>) -> Result<u32, Errno> {
        let mut method = Method::<5>::new(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC);
        method
            .creates(UVERBS_ATTR_ALLOC_DM_HANDLE)
            .value(UVERBS_ATTR_ALLOC_DM_LENGTH, attr.length as u64)
            .value(UVERBS_ATTR_ALLOC_DM_ALIGNMENT, attr.log_align_req);
        self.method(method.udata(&mut udata))?;
        Ok(method.created())
    }

    /// `DM_MR_REG`. The region starts at an offset into the memory `dm`, and has no iova.
    pub fn reg_dm_mr(
        &self,
        pd: Pd,
        dm: u32,
        region: &Region,
        mut udata: Udata<'_>,
    ) -> Result<Keys, Errno> {
        let (mut lkey, mut rkey) = (0u32, 0u32);
        let mut method = Method::<10>::new(UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG);
        method
            .creates(UVERBS_ATTR_REG_DM_MR_HANDLE)
            .handle(UVERBS_ATTR_REG_DM_MR_PD_HANDLE, pd.0)
            .handle(UVERBS_ATTR_REG_DM_MR_DM_HANDLE, dm)
            .value(UVERBS_ATTR_REG_DM_MR_OFFSET, region.start)
            .value(UVERBS_ATTR_REG_DM_MR_LENGTH, region.length)
            .value(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS, region.access)
            .output(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, &mut lkey)
            .output(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, &mut rkey);
        self.method(method.udata(&mut udata))?;
        Ok(Keys { handle: method.created(), lkey, rkey })
    }

    /// `DM_FREE`.
    pub fn free_dm(&self, dm: u32) -> Result<(), Errno> {
        self.release(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE, UVERBS_ATTR_FREE_DM_HANDLE, dm)
    }

    /// `DMABUF_ALLOC`: a dma-buf of what the device would map at this offset, in pages.
    pub fn export_dmabuf(&self, page: u64) -> Result<OwnedFd, Errno> {
        let mut method = Method::<2>::new(UVERBS_OBJECT_DMABUF, UVERBS_METHOD_DMABUF_ALLOC);
        method.creates(UVERBS_ATTR_ALLOC_DMABUF_HANDLE).value(UVERBS_ATTR_ALLOC_DMABUF_PGOFF, page);
        self.method(&mut method)?;
        Ok(adopt(method.created().cast_signed()))
    }

    /// `DMAH_ALLOC`. Returns the handle.
    pub fn alloc_dmah(&self, attr: &ibv_dmah_init_attr) -> Result<u32, Errno> {
        let mut method = Method::<4>::new(UVERBS_OBJECT_DMAH, UVERBS_METHOD_DMAH_ALLOC);
        method.creates(UVERBS_ATTR_ALLOC_DMAH_HANDLE);
        if attr.comp_mask.contains(IBV_DMAH_INIT_ATTR_MASK_CPU_ID) {
            method.value(UVERBS_ATTR_ALLOC_DMAH_CPU_ID, attr.cpu_id);
        }
        if attr.comp_mask.contains(IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE) {
            method.variant(UVERBS_ATTR_ALLOC_DMAH_TPH_MEM_TYPE, attr.tph_mem_type, &[]);
        }
        if attr.comp_mask.contains(IBV_DMAH_INIT_ATTR_MASK_PH) {
            method.value(UVERBS_ATTR_ALLOC_DMAH_PH, attr.ph);
        }
        self.method(&mut method)?;
        Ok(method.created())
    }

    /// `DMAH_FREE`.
    pub fn free_dmah(&self, dmah: u32) -> Result<(), Errno> {
        self.release(UVERBS_OBJECT_DMAH, UVERBS_METHOD_DMAH_FREE, UVERBS_ATTR_FREE_DMA_HANDLE, dmah)
    }
}
