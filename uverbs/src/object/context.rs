//! The user context, which must exist before any other object.

use std::os::fd::{OwnedFd, RawFd};

use ibvrs_abi::kernel::{ioctl::*, write::*};
use ibvrs_core::Errno;

use super::event::adopt;
use crate::{Udata, Uverbs, transport::Method};

/// What the kernel says of a context.
#[derive(Debug, Default)]
pub struct ContextGrant {
    /// How many completion vectors there are.
    pub vectors: u32,
    /// The `IB_UVERBS_CORE_SUPPORT_*` bits.
    pub support: u64,
    /// Only the fixed-struct command makes this too. Otherwise [`Uverbs::alloc_async_fd`] does.
    pub async_fd: Option<OwnedFd>,
}

impl Uverbs {
    /// `GET_CONTEXT`. Each of `capabilities` is an open file that grants the context a privilege.
    pub fn get_context(
        &self,
        capabilities: Option<&[RawFd]>,
        mut udata: Udata<'_>,
    ) -> Result<ContextGrant, Errno> {
        let mut grant = ContextGrant::default();
        let mut method = Method::<5>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
        method
            .output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &mut grant.vectors)
            .output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &mut grant.support);
        if let Some(capabilities) = capabilities {
            method.input(UVERBS_ATTR_GET_CONTEXT_FD_ARR, capabilities);
        }
        if !self.try_method(method.udata(&mut udata))? {
            let request = ib_uverbs_get_context::default();
            let reply: ib_uverbs_get_context_resp =
                self.command(IB_USER_VERBS_CMD_GET_CONTEXT, &request, udata)?;
            grant.vectors = reply.num_comp_vectors;
            grant.async_fd = Some(adopt(reply.async_fd.cast_signed()));
        }
        Ok(grant)
    }

    /// `QUERY_CONTEXT`, for a context that another process or library made.
    pub fn query_context(&self, mut udata: Udata<'_>) -> Result<ContextGrant, Errno> {
        let mut grant = ContextGrant::default();
        self.method(
            Method::<4>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT)
                .output(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS, &mut grant.vectors)
                .output(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT, &mut grant.support)
                .udata(&mut udata),
        )?;
        Ok(grant)
    }

    /// `ASYNC_EVENT_ALLOC`.
    pub fn alloc_async_fd(&self) -> Result<OwnedFd, Errno> {
        let mut method =
            Method::<1>::new(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC);
        self.method(method.creates(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE))?;
        Ok(adopt(method.created().cast_signed()))
    }
}
