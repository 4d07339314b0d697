//! Reading and acknowledging events.
//!
//! The object that an event points to is live until the event is acknowledged; see `acks`.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Subject};

use crate::{
    acks::{HasEvents, completion_acks},
    args::{Handle, In, Out, store},
    call::Call,
    context::InContext,
    ops::op,
};

pub extern "C" fn ibv_get_async_event(
    context: Handle<ibv_context>,
    event: Out<'_, ibv_async_event>,
) -> c_int {
    call!(ibv_get_async_event(context)).cancellable(|| {
        let (context, place) = (context.get()?, event.get()?);
        let AsyncEvent { kind, element } = (context.private().ops.get_async_event)(context)?;
        let event = store(place, ibv_async_event { event_type: kind, ..Default::default() });
        match Subject::of(kind) {
            Subject::Port => event.element.port_num = element as c_int,
            // The pointers all have the same place.
            _ => event.element.cq = element as *mut ibv_cq,
        }
        op!(context.async_event?(event));
        Ok(())
    })
}

/// # Safety
///
/// The event came from `ibv_get_async_event`, and is acknowledged once.
pub unsafe extern "C" fn ibv_ack_async_event(event: In<'_, ibv_async_event>) {
    call!(ibv_ack_async_event(event)).or_nothing(|| {
        let ibv_async_event { element, event_type } = *event.get()?;
        // SAFETY: the type says which member is set, and its object waits for this call.
        unsafe {
            match Subject::of(event_type) {
                Subject::Cq => ibv_cq::async_acks(Handle::new(element.cq).get()?).add(1),
                Subject::Qp => ibv_qp::async_acks(Handle::new(element.qp).get()?).add(1),
                Subject::Srq => ibv_srq::async_acks(Handle::new(element.srq).get()?).add(1),
                Subject::Wq => ibv_wq::async_acks(Handle::new(element.wq).get()?).add(1),
                Subject::Port => {}
            }
        }
        Ok(())
    });
}

// Completion events belong to the data path, so the next two are not traced.

pub extern "C" fn ibv_get_cq_event(
    channel: Handle<ibv_comp_channel>,
    cq: Out<'_, *mut ibv_cq>,
    mut user: Out<'_, *mut c_void>,
) -> c_int {
    Call("ibv_get_cq_event").cancellable(|| {
        cq.fill(|| {
            let channel = channel.get()?;
            // SAFETY: the operation is of the channel's own context.
            let cookie = unsafe { (channel.private().ops.get_cq_event)(channel) }?;
            // SAFETY: a CQ's cookie is its address, and it waits for this event's acknowledgement.
            let cq = unsafe { Handle::new(cookie as *mut ibv_cq) }.get()?;
            user.offer(get!(cq.cq_context));
            op!(cq.cq_event?());
            Ok(cq.as_ptr())
        })
    })
}

pub extern "C" fn ibv_ack_cq_events(cq: Handle<ibv_cq>, events: u32) {
    Call("ibv_ack_cq_events").or_nothing(|| cq.get().map(|cq| completion_acks(cq).add(events)));
}
