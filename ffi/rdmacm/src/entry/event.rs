//! Channels and their events, and the waiting that makes an id's calls synchronous.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr::{self, null, null_mut},
    sync::Arc,
};

use ibvrs_abi::rdmacm::*;
use ibvrs_boundary::{
    args::{Handle, Live, Out, Padding},
    call::Call,
    memory::check_room,
};
use ibvrs_cm::{Detail, PrivateData};
use ibvrs_core::{Error, Result, convert};
use ibvrs_layers::{
    objects,
    trace::{self, Kind},
};

use crate::id::{CId, Channel, Id, Shared, destroyed, usable};

pub type Event = ibvrs_cm::Event<CId>;

#[repr(C)]
struct CEvent {
    c: rdma_cm_event,
    /// Programs read their whole struct from here, however little the peer sent.
    private_data: [u64; 32],
    event: Event,
}

/// Gives C an event, and with a request the new id.
pub fn lend(event: Event) -> Live<rdma_cm_event> {
    let pointer = |id: &Arc<Id>| Arc::as_ptr(id).cast_mut().cast();
    let c = rdma_cm_event {
        id: match event.listener {
            Some(_) => rdma_cm_id::lend(event.id.clone()),
            None => pointer(&event.id),
        },
        listen_id: event.listener.as_ref().map_or(null_mut(), pointer),
        event: event.kind,
        status: event.status,
        param: Default::default(),
    };
    // SAFETY: a `CEvent` starts with the struct.
    let lent = unsafe {
        Live::<rdma_cm_event>::leak(Box::new(CEvent { c, private_data: [0; 32], event }))
    };
    objects::made("rdma_cm_event", lent.as_ptr() as u64, 0);
    trace::instant(Kind::Connection, &format!("{:?}", c.event), 0, c.id as u64);
    let whole = lent.as_ptr().cast::<CEvent>();
    // SAFETY: nothing else has the event yet, and there is room for any private data.
    unsafe {
        let room = (&raw mut (*whole).private_data).cast::<u8>();
        let keep = |data: &PrivateData| {
            room.copy_from_nonoverlapping(data.as_ptr(), data.len());
            if data.is_empty() { null() } else { room.cast_const().cast() }
        };
        match &(*whole).event.detail {
            Detail::Connection(params) => {
                (*whole).c.param.conn = convert!(params => rdma_conn_param {
                    responder_resources, initiator_depth, flow_control, retry_count,
                    rnr_retry_count, srq, qp_num;
                    private_data: keep(&params.private_data),
                    private_data_len: params.private_data.len() as u8,
                });
                Padding::zero_padding(&raw mut (*whole).c.param.conn);
            }
            Detail::Datagram { private_data, address, qp_num, qkey, tag } => {
                (*whole).c.param.ud = rdma_ud_param {
                    private_data: tag
                        .map_or_else(|| keep(private_data), ptr::with_exposed_provenance),
                    private_data_len: private_data.len() as u8,
                    ah_attr: *address,
                    qp_num: *qp_num,
                    qkey: *qkey,
                };
                Padding::zero_padding(&raw mut (*whole).c.param.ud);
            }
            Detail::User(value) => (*whole).c.param.arg = *value,
        }
    }
    lent
}

/// Acknowledges the event that a synchronous id holds, and has it hold `next`.
pub fn hold(id: &Id, next: Option<Event>) {
    let c = id.public_id().c();
    let held = get!(c.event);
    set!(c.event = next.map_or(null_mut(), |next| lend(next).as_ptr()));
    // SAFETY: an event in that field is the id's to acknowledge.
    let _ = (!held.is_null()).then(|| unsafe { acknowledge(&Handle::new(held)) });
}

/// # Safety
///
/// C is done with the event.
unsafe fn acknowledge(event: &Handle<rdma_cm_event>) -> Result<()> {
    let event = usable(event)?;
    destroyed(event.as_ptr() as u64);
    // SAFETY: `lend` made it as a `CEvent`.
    drop(unsafe { event.reclaim::<CEvent>() });
    Ok(())
}

/// For a synchronous id, waits for the outcome of the call just made. Success is 0.
pub async fn complete(id: &Id) -> Result<c_int> {
    let Some(channel) = id.private_channel() else { return Ok(0) };
    hold(id, None);
    let event = channel.next_event().await?;
    let outcome = event.outcome();
    hold(id, Some(event));
    outcome.map(|()| 0)
}

pub extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call!(rdma_create_event_channel()).or_else(
        |_| null_mut(),
        || {
            check_room()?;
            Channel::open().map(rdma_event_channel::lend)
        },
    )
}

/// # Safety
///
/// The channel is not used again.
pub unsafe extern "C" fn rdma_destroy_event_channel(channel: Handle<rdma_event_channel>) {
    call!(rdma_destroy_event_channel(channel)).or_nothing(|| {
        // SAFETY: rdma_destroy_event_channel(3) ends the channel, so C gives up its reference.
        unsafe { rdma_event_channel::reclaim(&channel) }.map(|channel| channel.end_ids())
    });
}

pub extern "C" fn rdma_get_cm_event(
    channel: Handle<rdma_event_channel>,
    event: Out<'_, *mut rdma_cm_event>,
) -> c_int {
    Call("rdma_get_cm_event").waiting(async || {
        // The reference is for a program that destroys the channel while this waits.
        let (room, shared) = (event.get()?, rdma_event_channel::share(&channel)?);
        let event = shared.next_event().await?;
        let (id, kind, status) = (Arc::as_ptr(&event.id), event.kind, event.status);
        let _ = call!(rdma_get_cm_event(channel, id, kind, status));
        room.write(lend(event).as_ptr());
        Ok(0)
    })
}

/// # Safety
///
/// The event is not used again.
pub unsafe extern "C" fn rdma_ack_cm_event(event: Handle<rdma_cm_event>) -> c_int {
    // SAFETY: rdma_ack_cm_event(3) frees the event, so C is done with it.
    call!(rdma_ack_cm_event(event)).or_minus_one(|| unsafe { acknowledge(&event) })
}

pub extern "C" fn rdma_write_cm_event(
    id: Handle<rdma_cm_id>,
    kind: rdma_cm_event_type,
    status: c_int,
    value: u64,
) -> c_int {
    call!(rdma_write_cm_event(id, kind, status, value)).or_minus_one(|| match kind {
        RDMA_CM_EVENT_USER => rdma_cm_id::share(&id)?.post_event(status, value),
        _ => Err(Error::invalid("a program can raise only RDMA_CM_EVENT_USER")),
    })
}

pub extern "C" fn rdma_event_str(kind: rdma_cm_event_type) -> *const c_char {
    macro_rules! named {
        ($($name:ident)*) => {
            match kind {
                $($name => CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).ok(),)*
                _ => None,
            }
        };
    }
    let name = named! {
        RDMA_CM_EVENT_ADDR_RESOLVED RDMA_CM_EVENT_ADDR_ERROR RDMA_CM_EVENT_ROUTE_RESOLVED
        RDMA_CM_EVENT_ROUTE_ERROR RDMA_CM_EVENT_CONNECT_REQUEST RDMA_CM_EVENT_CONNECT_RESPONSE
        RDMA_CM_EVENT_CONNECT_ERROR RDMA_CM_EVENT_UNREACHABLE RDMA_CM_EVENT_REJECTED
        RDMA_CM_EVENT_ESTABLISHED RDMA_CM_EVENT_DISCONNECTED RDMA_CM_EVENT_DEVICE_REMOVAL
        RDMA_CM_EVENT_MULTICAST_JOIN RDMA_CM_EVENT_MULTICAST_ERROR RDMA_CM_EVENT_ADDR_CHANGE
        RDMA_CM_EVENT_TIMEWAIT_EXIT RDMA_CM_EVENT_ADDRINFO_RESOLVED RDMA_CM_EVENT_ADDRINFO_ERROR
        RDMA_CM_EVENT_USER
    };
    name.unwrap_or(c"UNKNOWN EVENT").as_ptr()
}
