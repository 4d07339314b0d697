//! Completion queues and channels.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicI32, Ordering::SeqCst},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use super::destroyed;
use crate::{
    acks::{HasEvents, completion_acks},
    args::{Handle, In, Live},
    context::InContext,
    native::{AnyObject, CqHead, CqRequest},
};

/// How many CQs use the channel.
fn users(channel: &Live<ibv_comp_channel>) -> &AtomicI32 {
    // SAFETY: the channel is live, and the library accesses the field only through this.
    unsafe { AtomicI32::from_ptr(&raw mut (*channel.as_ptr()).refcnt) }
}

pub extern "C" fn ibv_create_comp_channel(context: Handle<ibv_context>) -> *mut ibv_comp_channel {
    call!(ibv_create_comp_channel(context))
        .or_null(|| context.get().and_then(|context| context.backend().create_channel(context)))
}

/// # Safety
///
/// The channel is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: Handle<ibv_comp_channel>) -> c_int {
    call!(ibv_destroy_comp_channel(channel)).or_errno(|| {
        let channel = channel.get()?;
        let cqs = users(&channel).load(SeqCst);
        if cqs != 0 {
            return Err(Error::new(Errno::EBUSY, format!("{cqs} CQs still use the channel")));
        }
        // SAFETY: the caller's promise.
        unsafe { channel.backend().free(AnyObject::Channel(channel)) };
        Ok(())
    })
}

fn create(request: CqRequest) -> Result<Live<ibv_cq>> {
    let context = request.context;
    let channel = request.channel.map(|channel| context.beside(channel)).transpose()?;
    let cq = context.backend().create_cq(request)?;
    if let Some(channel) = channel {
        users(&channel).fetch_add(1, SeqCst);
    }
    Ok(cq)
}

pub extern "C" fn ibv_create_cq(
    context: Handle<ibv_context>,
    cqe: c_int,
    user: *mut c_void,
    channel: Handle<ibv_comp_channel>,
    vector: c_int,
) -> *mut ibv_cq {
    call!(ibv_create_cq(context, cqe, channel, vector)).or_null(|| {
        create(CqRequest {
            context: context.get()?,
            channel: channel.optional(),
            user,
            entries: cqe.cast_unsigned(),
            vector: vector.cast_unsigned(),
            flags: Default::default(),
        })
    })
}

/// # Safety
///
/// `attr.channel` is NULL or live.
pub unsafe extern "C" fn create_cq_ex(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_cq_init_attr_ex>,
) -> *mut ibv_cq {
    call!(ibv_create_cq_ex(context, attr)).or_null(|| {
        let attr = attr.get()?;
        let (fields, options) = (attr.wc_flags - CqHead::FIELDS, attr.comp_mask);
        if !fields.is_empty() {
            return Err(Error::unsupported(format_args!("{fields:?}")));
        }
        if !ibv_cq_init_attr_mask::all().contains(options) {
            return Err(Error::unsupported(format_args!("a comp_mask of {options:?}")));
        }
        let has_flags = options.contains(IBV_CQ_INIT_ATTR_MASK_FLAGS);
        create(CqRequest {
            context: context.get()?,
            // SAFETY: the caller's promise.
            channel: unsafe { Handle::new(attr.channel) }.optional(),
            user: attr.cq_context,
            entries: attr.cqe,
            vector: attr.comp_vector,
            flags: if has_flags { attr.flags } else { Default::default() },
        })
    })
}

pub extern "C" fn ibv_resize_cq(cq: Handle<ibv_cq>, cqe: c_int) -> c_int {
    call!(ibv_resize_cq(cq, cqe)).or_errno(|| {
        let cq = cq.get()?;
        set!(cq.cqe = cq.backend().resize_cq(cq, cqe.cast_unsigned())?.cast_signed());
        Ok(())
    })
}

pub extern "C" fn modify_cq(cq: Handle<ibv_cq>, attr: In<'_, ibv_modify_cq_attr>) -> c_int {
    call!(ibv_modify_cq(cq, attr))
        .or_errno(|| cq.get().and_then(|cq| cq.backend().modify_cq(cq, attr.get()?)))
}

/// # Safety
///
/// The CQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_cq(cq: Handle<ibv_cq>) -> c_int {
    call!(ibv_destroy_cq(cq)).or_errno(|| {
        let cq = cq.get()?;
        let events = destroyed(cq.backend().destroy_cq(cq))?;
        let (name, said) = (format_args!("the CQ at {:p}", cq.as_ptr()), &mut false);
        completion_acks(cq).wait(events.completion, name, said);
        ibv_cq::async_acks(cq).wait(events.asynchronous, name, said);
        // SAFETY: a channel outlives its CQs, and the caller gives up the CQ.
        unsafe {
            let channel = Handle::new(get!(cq.channel)).optional();
            cq.backend().free(AnyObject::Cq(cq));
            if let Some(channel) = channel {
                users(&channel).fetch_sub(1, SeqCst);
            }
        }
        Ok(())
    })
}
