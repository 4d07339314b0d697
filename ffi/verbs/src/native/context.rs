//! Opening and closing a device that has a native provider.

use std::{os::fd::AsRawFd, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Provider, Result};
use ibvrs_devices::{Native, Opener};

use super::{poll, post};
use crate::{
    args::{Handle, Live},
    context::{Driver, driver_field, surrounding},
    device::Device,
    entry::slots::control_slots,
};

/// Wraps a provider of any type in a context of this device.
struct Wrap<'a>(&'a Device);

impl Opener for Wrap<'_> {
    type Output = Box<verbs_context>;

    fn take<P: Provider>(self, provider: P) -> Self::Output {
        let mut verbs = Box::new(control_slots());
        verbs.context = ibv_context {
            device: self.0.clone().into_raw(),
            cmd_fd: provider.command_fd().map_or(-1, |fd| fd.as_raw_fd()),
            async_fd: provider.async_fd().as_raw_fd(),
            num_comp_vectors: provider.completion_vectors().cast_signed(),
            ops: ibv_context_ops {
                post_send: Some(post::post_send::<P>),
                post_recv: Some(post::post_recv::<P>),
                post_srq_recv: Some(post::post_srq_recv::<P>),
                bind_mw: Some(post::bind_mw::<P>),
                poll_cq: Some(poll::poll_cq::<P>),
                req_notify_cq: Some(poll::req_notify_cq::<P>),
                ..verbs.context.ops
            },
            ..verbs.context
        };
        verbs.private = Box::into_raw(Box::new(Driver::Native(Arc::new(provider)))).cast();
        verbs
    }
}

pub fn open(device: &Device, native: &Native) -> Result<Live<ibv_context>> {
    let verbs = Box::into_raw(native.open(Wrap(device))?);
    // SAFETY: it was just made.
    unsafe { Handle::new(&raw mut (*verbs).context) }.get()
}

/// Closes the device. Objects that still exist on it are leaked, as in rdma-core.
///
/// # Safety
///
/// The context is a native one, and neither it nor its objects are used again.
pub unsafe fn close(context: Live<ibv_context>) {
    // SAFETY: `open` leaked all three, and the caller gives them up.
    unsafe {
        drop(Box::from_raw(*driver_field(context.as_ptr())));
        drop(Device::from_raw(get!(context.device)));
        drop(Box::from_raw(surrounding(context.as_ptr())));
    }
}
