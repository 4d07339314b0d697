//! The user context, and what the kernel says of the device.

use std::{ffi::c_int, os::fd::IntoRawFd};

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::{Error, Result};
use ibvrs_uverbs::{ContextGrant, Udata};
use zerocopy::IntoBytes;

use super::{ask, buffers::*, method::Chain};
use crate::{
    args::{Handle, In, InOut, Live, Out, Versioned, array},
    attributes::check_device_query,
    context::InContext,
    hosted::context::Extended as ExtendedContext,
};

type Request = Classic<ib_uverbs_get_context>;
type Reply = ib_uverbs_get_context_resp;

fn accept(context: Live<ibv_context>, grant: ContextGrant) -> Result<()> {
    let device = context.private().device.whole();
    set!(context.num_comp_vectors = grant.vectors.cast_signed());
    match grant.async_fd {
        Some(file) => set!(context.async_fd = file.into_raw_fd()),
        None => set!(device.core_support = grant.support),
    }
    Ok(())
}

pub unsafe extern "C" fn ibv_cmd_get_context(
    context: ExtendedContext,
    cmd: Buffer<Request>,
    size: Size<Request>,
    capabilities: In<'_, ibv_fd_arr>,
    reply: Buffer<Reply>,
    room: Size<Reply>,
) -> c_int {
    call!(ibv_cmd_get_context(context, capabilities)).or_errno(|| {
        // SAFETY: an `ibv_fd_arr` points to as many descriptors as it counts.
        let files = capabilities.optional().map(|it| unsafe { array(it.arr, it.count as usize) });
        let files =
            files.map(|it| it.ok_or(Error::invalid("the descriptors are NULL"))).transpose()?;
        let (context, udata) = (context.context()?, cmd.either(size, reply, room));
        accept(context, ask(context, |uverbs| uverbs.get_context(files, udata))?)
    })
}

/// Before ABI 57 there are no capabilities.
pub extern "C" fn get_context_34(
    context: ExtendedContext,
    cmd: Buffer<Request>,
    size: Size<Request>,
    reply: Buffer<Reply>,
    room: Size<Reply>,
) -> c_int {
    // SAFETY: there are no descriptors to read.
    unsafe { ibv_cmd_get_context(context, cmd, size, In::NULL, reply, room) }
}

pub extern "C" fn ibv_cmd_query_context(context: Handle<ibv_context>, chain: Chain) -> c_int {
    call!(ibv_cmd_query_context(context)).or_errno(|| {
        let context = context.get()?;
        accept(context, ask(context, |uverbs| chain.alone(|udata| uverbs.query_context(udata)))?)
    })
}

/// `room` becomes the length of the core's reply, which tells the provider how old the kernel is.
pub unsafe extern "C" fn ibv_cmd_query_device_any(
    context: Handle<ibv_context>,
    input: In<'_, ibv_query_device_ex_input>,
    attr: Versioned<ibv_device_attr_ex>,
    size: usize,
    reply: Buffer<ib_uverbs_ex_query_device_resp>,
    room: InOut<'_, Size<ib_uverbs_ex_query_device_resp>>,
) -> c_int {
    call!(ibv_cmd_query_device_any(context, input, size)).or_errno(|| {
        check_device_query(&input, size)?;
        // SAFETY: the provider passes on the size of the application's struct.
        unsafe { attr.zeroed(size) }?;
        let room = room.get().ok();
        let (core, driver) = room.as_deref().map(|&room| reply.output(room)).unwrap_or_default();
        let (all, udata) =
            (size > size_of::<ibv_device_attr>(), Udata::bytes(&[], &mut [], driver));
        let (mut found, answer) =
            ask(context.get()?, |uverbs| uverbs.query_device_with(all, udata))?;
        if let Some(room) = room.filter(|_| !core.is_empty()) {
            core.copy_from_slice(answer.as_bytes());
            room.shrink_to(answer.response_length as usize);
        }
        // Each provider words the firmware's version in its own way.
        found.orig_attr.fw_ver.fill(0);
        // SAFETY: the provider passes on the size of the application's struct.
        unsafe { attr.write(&[found], size) }
    })
}

pub unsafe extern "C" fn ibv_cmd_query_port(
    context: Handle<ibv_context>,
    port: u8,
    attr: Versioned<ibv_port_attr>,
) -> c_int {
    call!(ibv_cmd_query_port(context, port)).or_errno(|| {
        let context = context.get()?;
        let found = ask(context, |uverbs| uverbs.query_port(port))?;
        // SAFETY: the struct is as long as the provider's release has it.
        unsafe { attr.write(&[found], context.private().layout.port_attr) }
    })
}

pub extern "C" fn ibv_cmd_query_port_speed(
    context: Handle<ibv_context>,
    port: u32,
    speed: Out<'_, u64>,
) -> c_int {
    call!(ibv_cmd_query_port_speed(context, port))
        .or_errno(|| speed.fill(|| ask(context.get()?, |uverbs| uverbs.query_port_speed(port))))
}
