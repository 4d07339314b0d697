//! `struct ibv_context`, and the way from any object to the provider behind it.

#![allow(unsafe_code)]

use std::{mem::offset_of, os::fd::AsRawFd, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Provider, Result};
use libibverbs_rs::internal;

use crate::{
    args::{Handle, Live},
    device::CDevice,
    entry,
    native::{self, Backend},
};

/// An open device. C holds a pointer to the `ibv_context` at the end of `verbs`.
#[repr(C)]
struct Context {
    verbs: verbs_context,
    /// Leaked, so that objects can point at the provider. `close` takes it back.
    backend: *mut dyn Backend,
    device: Arc<CDevice>,
}

const HEAD: usize = offset_of!(verbs_context, context);

/// Wraps a provider of any type in a context of this device.
struct Wrap(Arc<CDevice>);

impl internal::Opener for Wrap {
    type Output = Box<Context>;

    fn take<P: Provider>(self, provider: P) -> Box<Context> {
        let mut verbs = entry::slots::control_slots();
        native::fill_data_path::<P>(&mut verbs.context.ops);
        verbs.context = ibv_context {
            device: Arc::as_ptr(&self.0).cast_mut().cast(),
            cmd_fd: provider.command_fd().map_or(-1, |fd| fd.as_raw_fd()),
            async_fd: provider.async_fd().as_raw_fd(),
            num_comp_vectors: provider.completion_vectors().cast_signed(),
            ..verbs.context
        };
        Box::new(Context { verbs, backend: Box::into_raw(Box::new(provider)), device: self.0 })
    }
}

pub fn open(device: Arc<CDevice>) -> Result<Live<ibv_context>> {
    let context = Box::into_raw(device.device.open(Wrap(device.clone()))?);
    // SAFETY: the context was just made, and its `ibv_context` is at that offset.
    unsafe { Handle::new(context.byte_add(HEAD).cast()) }.get()
}

/// Closes the device. Objects that still exist on it are leaked, as in rdma-core.
///
/// # Safety
///
/// Neither the context nor its objects are used again.
pub unsafe fn close(context: Live<ibv_context>) {
    // SAFETY: `open` leaked both boxes, and the caller gives them up.
    unsafe {
        let context = Box::from_raw(context.as_ptr().byte_sub(HEAD).cast::<Context>());
        drop(Box::from_raw(context.backend));
    }
}

/// A C struct that belongs to a context.
pub trait Member: Sized {
    fn context(object: Live<Self>) -> *mut ibv_context;
}

impl Member for ibv_context {
    fn context(object: Live<Self>) -> *mut ibv_context {
        object.as_ptr()
    }
}

macro_rules! members {
    ($($type:ty),*) => {$(
        impl Member for $type {
            fn context(object: Live<Self>) -> *mut ibv_context {
                get!(object.context)
            }
        }
    )*};
}

members!(ibv_pd, ibv_mr, ibv_mw, ibv_comp_channel, ibv_cq, ibv_qp, ibv_srq, ibv_ah);

/// What any object of a context can be asked.
pub trait InContext {
    /// The provider that made this object.
    fn backend(&self) -> &dyn Backend;

    /// Checks that `other` is of the same context, and so of the same provider.
    fn beside<U: Member>(self, other: Live<U>) -> Result<Live<U>>;
}

impl<T: Member> InContext for Live<T> {
    fn backend(&self) -> &dyn Backend {
        // SAFETY: a context outlives its objects, and `open` made it as a `Context`.
        unsafe { &*(*T::context(*self).byte_sub(HEAD).cast::<Context>()).backend }
    }

    fn beside<U: Member>(self, other: Live<U>) -> Result<Live<U>> {
        let same = T::context(self) == U::context(other);
        same.then_some(other).ok_or(Error::invalid("the objects belong to different contexts"))
    }
}
