//! Completion queues and channels.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicI32, Ordering::SeqCst},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};
use ibvrs_uverbs::refused;

use super::removal::destroyed;
use crate::{
    acks::HasEvents,
    args::{Handle, In, Live},
    context::{Driver::*, InContext},
    hosted::forward,
    native::{AnyObject, CqHead, CqRequest},
};

/// How many CQs use the channel.
fn users(channel: &Live<ibv_comp_channel>) -> &AtomicI32 {
    // SAFETY: the channel is live, and the library accesses the field only through this.
    unsafe { AtomicI32::from_ptr(&raw mut (*channel.as_ptr()).refcnt) }
}

pub extern "C" fn ibv_create_comp_channel(context: Handle<ibv_context>) -> *mut ibv_comp_channel {
    call!(ibv_create_comp_channel(context)).or_null(|| {
        let context = context.get()?;
        match context.driver() {
            Native(native) => native.create_channel(context),
            Hosted(hosted) => hosted.create_channel(),
        }
    })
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
        unsafe {
            match channel.driver() {
                Native(native) => native.free(AnyObject::Channel(channel)),
                Hosted(hosted) => hosted.destroy_channel(channel),
            }
        }
        Ok(())
    })
}

/// Completes a CQ that a C provider has made. Its own verbs that make one call this too.
pub extern "C" fn verbs_init_cq(
    cq: Handle<ibv_cq>,
    context: Handle<ibv_context>,
    channel: Handle<ibv_comp_channel>,
    user: *mut c_void,
) {
    call!(verbs_init_cq(cq, context, channel))
        .or_nothing(|| Ok(_ = adopt(cq.get()?, context.get()?, &channel, user)));
}

fn adopt(
    cq: Live<ibv_cq>,
    context: Live<ibv_context>,
    channel: &Handle<ibv_comp_channel>,
    user: *mut c_void,
) -> Live<ibv_cq> {
    set!(cq {
        context: context.as_ptr(),
        channel: channel.as_ptr(),
        cq_context: user,
        mutex: libc::PTHREAD_MUTEX_INITIALIZER,
        cond: libc::PTHREAD_COND_INITIALIZER,
        comp_events_completed: 0,
        async_events_completed: 0,
    });
    if let Some(channel) = channel.optional() {
        users(&channel).fetch_add(1, SeqCst);
    }
    cq
}

/// Makes a CQ of a native provider.
fn create(request: CqRequest) -> Result<Live<ibv_cq>> {
    let context = request.context;
    let channel = request.channel.map(|channel| context.beside(channel)).transpose()?;
    let cq = context.native()?.create_cq(request)?;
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
        let (context, entries, vector) =
            (context.get()?, cqe.cast_unsigned(), vector.cast_unsigned());
        let Hosted(hosted) = context.driver() else {
            let (channel, flags) = (channel.optional(), Default::default());
            return create(CqRequest {
                context,
                channel,
                user,
                entries,
                vector,
                flags,
                timestamps: false,
            });
        };
        let vectors = get!(context.num_comp_vectors).cast_unsigned();
        let made = forward!(hosted.create_cq(context, entries, &channel, vector));
        let cq = hosted.explain(made, |why, errno| why.no_cq(errno, entries, vector, vectors))?;
        Ok(adopt(cq, context, &channel, user))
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
        let (context, given, attr) = (context.get()?, attr.for_c()?, attr.get()?);
        // SAFETY: the caller's promise.
        let channel = unsafe { Handle::new(attr.channel) };
        let offered = match context.driver() {
            Native(_) => CqHead::FIELDS,
            Hosted(_) => ibv_create_cq_wc_flags::all(),
        };
        let (fields, options) = (attr.wc_flags - offered, attr.comp_mask);
        if !fields.is_empty() {
            return Err(Error::unsupported(format_args!("{fields:?}")));
        }
        if let Hosted(hosted) = context.driver() {
            let cq = forward!(hosted.create_cq_ex(context, given))?;
            return Ok(adopt(cq, context, &channel, attr.cq_context));
        }
        if !ibv_cq_init_attr_mask::all().contains(options) {
            return Err(Error::unsupported(format_args!("a comp_mask of {options:?}")));
        }
        let has_flags = options.contains(IBV_CQ_INIT_ATTR_MASK_FLAGS);
        create(CqRequest {
            context,
            channel: channel.optional(),
            user: attr.cq_context,
            timestamps: attr.wc_flags.intersects(CqHead::TIMES),
            entries: attr.cqe,
            vector: attr.comp_vector,
            flags: if has_flags { attr.flags } else { Default::default() },
        })
    })
}

pub extern "C" fn ibv_resize_cq(cq: Handle<ibv_cq>, cqe: c_int) -> c_int {
    call!(ibv_resize_cq(cq, cqe)).or_errno(|| {
        let (cq, entries) = (cq.get()?, cqe.cast_unsigned());
        match cq.driver() {
            Native(native) => {
                native.resize_cq(cq, entries).map(|granted| set!(cq.cqe = granted.cast_signed()))
            }
            Hosted(hosted) => hosted
                .explain(forward!(hosted.resize_cq(cq, entries)), |why, errno| {
                    why.cq_not_resized(refused(errno), entries)
                }),
        }
    })
}

pub extern "C" fn modify_cq(cq: Handle<ibv_cq>, attr: In<'_, ibv_modify_cq_attr>) -> c_int {
    call!(ibv_modify_cq(cq, attr))
        .or_errno(|| cq.get().and_then(|cq| cq.native()?.modify_cq(cq, attr.get()?)))
}

/// # Safety
///
/// The CQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_cq(cq: Handle<ibv_cq>) -> c_int {
    call!(ibv_destroy_cq(cq)).or_errno(|| {
        let cq = cq.get()?;
        // SAFETY: a channel outlives its CQs.
        let channel = unsafe { Handle::new(get!(cq.channel)) };
        match cq.driver() {
            Hosted(hosted) => forward!(hosted.destroy_cq(cq))?,
            Native(native) => {
                destroyed(native.destroy_cq(cq).map(|events| ibv_cq::settle(cq, events)))?;
                // SAFETY: the caller's promise.
                unsafe { native.free(AnyObject::Cq(cq)) };
            }
        }
        if let Some(channel) = channel.optional() {
            users(&channel).fetch_sub(1, SeqCst);
        }
        Ok(())
    })
}
