//! Completion queues and channels.

use std::{
    ffi::c_int,
    os::fd::{AsFd, AsRawFd},
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Cookie, CqOptions, CqSpec, Error, Extended, Result};

use super::{
    object::{Channel, Cq, Pd},
    poll::{FIELDS, Polling, TIMES, poll_cq, req_notify_cq},
};
use crate::{
    acks::HasEvents,
    args::{In, Live},
    call::Call,
    context::InContext,
    layer::quarantine,
};

pub fn set_ops<P: Extended>(table: &mut verbs_context_ops) {
    set_ops!(table: create_cq create_cq_ex resize_cq modify_cq destroy_cq poll_cq req_notify_cq);
}

pub fn create_comp_channel<P: Extended>(
    context: Live<ibv_context>,
) -> Result<Live<ibv_comp_channel>> {
    let provider = context.private().provider::<P>()?;
    let channel = provider.create_channel()?;
    let fd = channel.as_fd().as_raw_fd();
    let c = ibv_comp_channel { context: context.as_ptr(), fd, refcnt: 0 };
    Ok(Channel::<P>::wrap(provider, c, channel))
}

pub unsafe fn destroy_comp_channel<P: Extended>(channel: Live<ibv_comp_channel>) {
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    quarantine::release(unsafe { channel.reclaim::<Channel<P>>() });
}

pub unsafe fn get_cq_event<P: Extended>(channel: Live<ibv_comp_channel>) -> Result<Cookie> {
    // SAFETY: the contract of an operation makes it `P`'s.
    let channel = unsafe { Channel::<P>::of(channel.as_ptr()) };
    channel.provider().cq_event(&channel.inner)
}

/// The entry point fills in the channel and the application's context.
///
/// # Safety
///
/// `attr.channel` is NULL or live, and so is a parent domain that the mask names.
pub(super) unsafe fn create<P: Extended>(
    context: Live<ibv_context>,
    attr: &ibv_cq_init_attr_ex,
    driver_fields: u64,
) -> Result<Live<ibv_cq>> {
    let (fields, mask) = (attr.wc_flags - FIELDS, attr.comp_mask);
    if !fields.is_empty() {
        return Err(Error::unsupported(format_args!("{fields:?}")));
    }
    if !ibv_cq_init_attr_mask::all().contains(mask) {
        return Err(Error::unsupported(format_args!("a comp_mask of {mask:?}")));
    }
    let provider = context.private().provider::<P>()?;
    let channel = match attr.channel.is_null() {
        true => None,
        // SAFETY: the context is `P`'s, and this function's contract makes the channel live.
        false => Some(&unsafe { Channel::<P>::named(context, attr.channel) }?.inner),
    };
    let flags =
        if mask.contains(IBV_CQ_INIT_ATTR_MASK_FLAGS) { attr.flags } else { Default::default() };
    let mut options = CqOptions {
        ignore_overrun: flags.contains(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN),
        timestamps: attr.wc_flags.intersects(TIMES),
        single_threaded: flags.contains(IBV_CREATE_CQ_ATTR_SINGLE_THREADED),
        parent: None,
        driver_fields,
    };
    if options.timestamps && !P::STAMPS {
        return Err(Error::unsupported("completion timestamps"));
    }
    if mask.contains(IBV_CQ_INIT_ATTR_MASK_PD) {
        // SAFETY: the context is `P`'s, and this function's contract makes the domain live.
        let parent = P::parent(&unsafe { Pd::<P>::named(context, attr.parent_domain) }?.inner);
        let parent = parent.ok_or(Error::invalid("parent_domain is a plain PD"))?;
        options.single_threaded |= parent.thread.is_some();
        options.parent = Some(parent);
    }
    let c = ibv_cq_ex { context: context.as_ptr(), ..Polling::<P>::functions() };
    let (cq, (handle, granted)) = Cq::<P>::create(provider, c, |cookie| {
        let (entries, vector) = (attr.cqe, attr.comp_vector);
        let made = provider.create_cq(&CqSpec { entries, channel, vector, options, cookie })?;
        Ok(((made.object, Polling::new()), (made.handle, made.granted)))
    })?;
    set!(cq { handle: handle, cqe: granted.cast_signed() });
    Ok(cq)
}

unsafe extern "C" fn create_cq<P: Extended>(
    context: Live<ibv_context>,
    cqe: u32,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex { cqe, channel, comp_vector, ..Default::default() };
    // SAFETY: ibv_create_cq(3) makes the channel NULL or live.
    Call("ibv_create_cq").or_null(|| unsafe { create::<P>(context, &attr, 0) })
}

unsafe extern "C" fn create_cq_ex<P: Extended>(
    context: Live<ibv_context>,
    attr: In<'_, ibv_cq_init_attr_ex>,
) -> *mut ibv_cq {
    // SAFETY: ibv_create_cq_ex(3) makes the channel NULL or live.
    Call("ibv_create_cq_ex").or_null(|| unsafe { create::<P>(context, attr.get()?, 0) })
}

extern "C" fn resize_cq<P: Extended>(cq: &Cq<P>, entries: u32) -> c_int {
    Call("ibv_resize_cq").or_errno(|| {
        let (c, granted) = (cq.public(), cq.provider().resize_cq(&cq.inner.0, entries)?);
        set!(c.cqe = granted.cast_signed());
        Ok(())
    })
}

extern "C" fn modify_cq<P: Extended>(cq: &Cq<P>, attr: In<'_, ibv_modify_cq_attr>) -> c_int {
    call!(ibv_modify_cq(cq, attr)).or_errno(|| cq.provider().modify_cq(&cq.inner.0, attr.get()?))
}

unsafe extern "C" fn destroy_cq<P: Extended>(cq: Live<ibv_cq>) -> c_int {
    let end = |provider: &P, inner: &(_, _)| {
        provider.destroy_cq(&inner.0).map(|events| ibv_cq::wait_for_acks(cq, events))
    };
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    Call("ibv_destroy_cq").or_errno(|| unsafe { Cq::<P>::destroy(cq, end) })
}
