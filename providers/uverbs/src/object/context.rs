//! The user context, which must exist before any other object.

use std::os::fd::OwnedFd;

use ibvrs_abi::kernel::{ioctl::*, write::*};
use ibvrs_core::Errno;

use super::adopt;
use crate::{Udata, Uverbs, transport::Method};

/// What the kernel says when it makes a context.
#[derive(Debug)]
pub(crate) struct Context {
    pub async_fd: OwnedFd,
    pub vectors: u32,
    /// Whether the kernel knows to ignore the optional access flags that a driver lacks.
    pub optional_access: bool,
}

impl Uverbs {
    /// `GET_CONTEXT`, and `ASYNC_EVENT_ALLOC` where that does not include it.
    pub(crate) fn get_context(&self, mut udata: Udata<'_>) -> Result<Context, Errno> {
        let (mut vectors, mut support) = (0u32, 0u64);
        let mut method = Method::<4>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
        method
            .output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &mut vectors)
            .output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &mut support)
            .udata(&mut udata);
        let fd = if self.try_method(&mut method)? {
            let mut alloc =
                Method::<1>::new(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC);
            self.method(alloc.creates(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE))?;
            alloc.created()
        } else {
            let request = ib_uverbs_get_context::default();
            let reply: ib_uverbs_get_context_resp =
                self.command(IB_USER_VERBS_CMD_GET_CONTEXT, &request, udata)?;
            vectors = reply.num_comp_vectors;
            reply.async_fd
        };
        let optional_access = support & IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS != 0;
        Ok(Context { async_fd: adopt(fd.cast_signed()), vectors, optional_access })
    }
}
