//! The operations of a hosted context that are not its provider's. The library asks the kernel.

use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Cookie, Errno, Error, Queries, Result};
use ibvrs_uverbs::{Inquiry, read_async_event, read_cq_event, refused};

use super::{CProvider, Hosted};
use crate::{
    args::Live,
    context::InContext,
    layer::quarantine,
    ops::{Diagnosis, Ops},
};

/// The table as a C provider gets it.
pub fn kernel_ops() -> Ops {
    Ops {
        verbs: Default::default(),
        create_comp_channel,
        destroy_comp_channel,
        get_cq_event,
        get_async_event,
        queries: |private| Ok(private.provider::<Hosted>()?),
        explain,
    }
}

fn create_comp_channel(context: Live<ibv_context>) -> Result<Live<ibv_comp_channel>> {
    let uverbs = context.private().provider::<Hosted>()?.uverbs()?;
    let fd = uverbs.create_channel().map_err(refused)?.into_raw_fd();
    let channel = ibv_comp_channel { context: context.as_ptr(), fd, refcnt: 0 };
    // SAFETY: it is the public struct itself.
    Ok(unsafe { Live::leak(Box::new(channel)) })
}

unsafe fn destroy_comp_channel(channel: Live<ibv_comp_channel>) {
    // SAFETY: `create_comp_channel` leaked it as this type, and gave it the descriptor.
    unsafe {
        drop(OwnedFd::from_raw_fd(get!(channel.fd)));
        quarantine::release(channel.reclaim::<ibv_comp_channel>());
    }
}

fn get_cq_event(channel: Live<ibv_comp_channel>) -> Result<Cookie> {
    borrow(&channel, get!(channel.fd)).and_then(read_cq_event).map_err(refused)
}

fn get_async_event(context: Live<ibv_context>) -> Result<AsyncEvent> {
    borrow(&context, get!(context.async_fd)).and_then(read_async_event).map_err(refused)
}

/// The descriptor `fd` of `_owner`.
fn borrow<T>(_owner: &Live<T>, fd: RawFd) -> Result<BorrowedFd<'_>, Errno> {
    // SAFETY: the owner is live, and keeps its descriptor open for as long as it is.
    (fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(fd) }).ok_or(Errno::EBADF)
}

/// All that a C provider says of a failure.
pub fn refusal(provider: CProvider, errno: Errno) -> Error {
    Error::new(errno, format!("the provider {} refused: {}", provider.name(), errno.desc()))
}

fn explain(context: Live<ibv_context>, errno: Errno, diagnosis: Option<Diagnosis<'_>>) -> Error {
    let Ok(hosted) = context.private().provider::<Hosted>() else { return refused(errno) };
    let cause = diagnosis.and_then(|diagnosis| hosted.diagnose(errno, diagnosis));
    cause.unwrap_or_else(|| refusal(hosted.provider, errno))
}

impl Hosted {
    /// The cause of a failure, if `diagnosis` finds one. That asks the kernel, so it runs only if
    /// the answer will be shown.
    fn diagnose(&self, errno: Errno, diagnosis: Diagnosis<'_>) -> Option<Error> {
        let wanted = ibvrs_layers::mode().explains && errno != Errno::EOPNOTSUPP;
        let found = diagnosis(self.inquiry().ok().filter(|_| wanted)?, errno);
        (found.cause() != refused(errno).cause()).then_some(found)
    }

    fn inquiry(&self) -> Result<Inquiry<'_>> {
        self.uverbs().map(Inquiry)
    }
}

/// The kernel's own answers. No provider has a say in GIDs and P_Keys.
impl Queries for Hosted {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        self.inquiry()?.query_device()
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        self.inquiry()?.query_port(port)
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        self.uverbs()?.query_gid(port, index).map_err(|errno| {
            let error = refused(errno);
            self.diagnose(error.errno(), &|why, errno| why.no_gid(errno, port, index))
                .unwrap_or(error)
        })
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        self.inquiry()?.query_gids()
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.inquiry()?.query_pkey(port, index)
    }
}
