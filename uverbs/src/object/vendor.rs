//! The methods that the drivers of mlx5 and EFA have added.

use ibvrs_abi::kernel::{efa::*, ioctl::UVERBS_OBJECT_MR, mlx5::*};
use ibvrs_core::Errno;

use crate::{Uverbs, transport::Method};

impl Uverbs {
    /// Allocates a page of registers, which lasts as long as the context. Returns where to map it, its
    /// length and its id.
    pub fn alloc_mlx5_uar(&self, kind: u64) -> Result<(u64, u32, u32), Errno> {
        let mut page = (0, 0, 0);
        self.method(
            Method::<5>::new(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC)
                .creates(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)
                .value(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind)
                .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &mut page.0)
                .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &mut page.1)
                .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &mut page.2),
        )?;
        Ok(page)
    }

    /// A bit for each of the next three that is valid, and the interconnects by which receives, reads and
    /// writes reach a region.
    pub fn query_efa_mr(&self, mr: u32) -> Result<[u16; 4], Errno> {
        let mut reply = [0; 4];
        let [validity, receives, reads, writes] = &mut reply;
        self.method(
            Method::<5>::new(UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY)
                .handle(EFA_IB_ATTR_QUERY_MR_HANDLE, mr)
                .output(EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY, validity)
                .output(EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID, receives)
                .output(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_READ_IC_ID, reads)
                .output(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID, writes),
        )?;
        Ok(reply)
    }
}
