//! Completion queues and channels.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicI32, Ordering::SeqCst},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error};
use ibvrs_uverbs::refused;

use crate::{
    args::{Handle, In, Live},
    context::InContext,
    layer,
    ops::op,
};

/// How many CQs use the channel.
fn users(channel: &Live<ibv_comp_channel>) -> &AtomicI32 {
    // SAFETY: the channel is live, and the library accesses the field only through this.
    unsafe { AtomicI32::from_ptr(&raw mut (*channel.as_ptr()).refcnt) }
}

pub extern "C" fn ibv_create_comp_channel(context: Handle<ibv_context>) -> *mut ibv_comp_channel {
    call!(ibv_create_comp_channel(context)).or_null(|| {
        let context = context.get()?;
        (context.private().ops.create_comp_channel)(context)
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
        let destroy = channel.private().ops.destroy_comp_channel;
        // SAFETY: the operation is of the channel's own context. No CQ uses the channel, and the
        // application gives it up.
        unsafe { destroy(channel) };
        Ok(())
    })
}

/// For the verbs of a vendor's library that make a CQ without passing through ours.
pub extern "C" fn verbs_init_cq(
    cq: Handle<ibv_cq>,
    context: Handle<ibv_context>,
    channel: Handle<ibv_comp_channel>,
    user: *mut c_void,
) {
    call!(verbs_init_cq(cq, context, channel)).or_nothing(|| {
        layer::adopt_cq(init(cq.get()?, context.get()?, &channel, user));
        Ok(())
    });
}

/// Sets the fields that are the library's, in a CQ that a provider has made.
pub(crate) fn init(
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
        let vectors = get!(context.num_comp_vectors).cast_unsigned();
        let cq = op!(context.create_cq(entries, &channel, vector)
            else |why, errno| why.no_cq(errno, entries, vector, vectors))?;
        Ok(init(cq, context, &channel, user))
    })
}

/// # Safety
///
/// `attr.channel` is NULL or live.
pub unsafe extern "C" fn ibv_create_cq_ex(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_cq_init_attr_ex>,
) -> *mut ibv_cq {
    call!(ibv_create_cq_ex(context, attr)).or_null(|| {
        let (context, given, attr) = (context.get()?, attr.for_c()?, attr.get()?);
        let unknown = attr.wc_flags - ibv_create_cq_wc_flags::all();
        if !unknown.is_empty() {
            return Err(Error::unsupported(format_args!("{unknown:?}")));
        }
        let cq = op!(context.create_cq_ex(given))?;
        // SAFETY: this function's contract makes the channel NULL or live.
        Ok(init(cq, context, &unsafe { Handle::new(attr.channel) }, attr.cq_context))
    })
}

pub extern "C" fn ibv_resize_cq(cq: Handle<ibv_cq>, cqe: c_int) -> c_int {
    call!(ibv_resize_cq(cq, cqe)).or_errno(|| {
        let (cq, entries) = (cq.get()?, cqe.cast_unsigned());
        op!(cq.resize_cq(entries) else |why, errno| why.cq_not_resized(refused(errno), entries))
    })
}

/// # Safety
///
/// The CQ is not used again, if this succeeds, except to acknowledge its events meanwhile.
pub unsafe extern "C" fn ibv_destroy_cq(cq: Handle<ibv_cq>) -> c_int {
    call!(ibv_destroy_cq(cq)).or_errno(|| {
        let cq = cq.get()?;
        // SAFETY: a channel outlives its CQs.
        let channel = unsafe { Handle::new(get!(cq.channel)) };
        op!(cq.destroy_cq())?;
        if let Some(channel) = channel.optional() {
            users(&channel).fetch_sub(1, SeqCst);
        }
        Ok(())
    })
}
