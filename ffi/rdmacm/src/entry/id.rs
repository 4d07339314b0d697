//! Ids: their lives, options and addresses.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_boundary::{
    args::{Handle, Out},
    memory::check_room,
};
use ibvrs_cm::{Address, Setting};
use ibvrs_core::{Errno, Error, Result};
use ibvrs_layers::hang;
use zerocopy::{FromBytes, IntoBytes};

use super::{
    Sockaddr, bytes,
    event::{complete, hold},
};
use crate::id::{CId, Channel, Id, Shared};

fn optional(channel: &Handle<rdma_event_channel>) -> Option<Arc<Channel>> {
    channel.optional().and_then(|_| rdma_event_channel::share(channel).ok())
}

pub extern "C" fn rdma_create_id(
    channel: Handle<rdma_event_channel>,
    id: Out<'_, *mut rdma_cm_id>,
    context: *mut c_void,
    space: rdma_port_space,
) -> c_int {
    call!(rdma_create_id(channel, space)).or_minus_one(|| {
        check_room()?;
        let kind =
            if matches!(space, RDMA_PS_UDP | RDMA_PS_IPOIB) { IBV_QPT_UD } else { IBV_QPT_RC };
        id.fill(|| {
            Id::new(optional(&channel), CId::new(context, space, kind), space, kind)
                .map(rdma_cm_id::lend)
        })
    })
}

pub fn destroy(id: &Id) -> Result<()> {
    hold(id, None);
    id.end_and(|events| events.wait(format_args!("destroying the id at {id:p}"), hang))
}

/// # Safety
///
/// The id is not used again.
pub unsafe extern "C" fn rdma_destroy_id(id: Handle<rdma_cm_id>) -> c_int {
    // SAFETY: rdma_destroy_id(3) ends the id, so C gives up its reference.
    call!(rdma_destroy_id(id)).or_minus_one(|| destroy(&*unsafe { rdma_cm_id::reclaim(&id) }?))
}

pub extern "C" fn rdma_migrate_id(
    id: Handle<rdma_cm_id>,
    channel: Handle<rdma_event_channel>,
) -> c_int {
    call!(rdma_migrate_id(id, channel)).or_minus_one(|| {
        let id = rdma_cm_id::share(&id)?;
        let synchronous = id.private_channel().is_some();
        id.migrate(optional(&channel), |events| {
            if synchronous {
                hold(&id, None);
            }
            events.wait(format_args!("migrating the id at {id:p}"), hang);
        })
    })
}

/// # Safety
///
/// `value` has `length` bytes.
pub unsafe extern "C" fn rdma_set_option(
    id: Handle<rdma_cm_id>,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: usize,
) -> c_int {
    fn read<T: FromBytes>(value: &[u8]) -> Result<T> {
        let wrong = |_| {
            Error::invalid(format!("the option has {} bytes, not {}", size_of::<T>(), value.len()))
        };
        T::read_from_bytes(value).map_err(wrong)
    }
    call!(rdma_set_option(id, level, name, length)).or_minus_one(|| {
        // SAFETY: rdma_set_option(3) takes a value of `length` bytes, which is read only during the
        // call.
        let (id, value) = (rdma_cm_id::share(&id)?, unsafe { bytes(value, length) }?);
        let paths: Vec<ibv_path_data>;
        id.set(match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => Setting::Tos(read(value)?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                Setting::ReuseAddress(read::<c_int>(value)? != 0)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                Setting::FamilyOnly(read::<c_int>(value)? != 0)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => Setting::AckTimeout(read(value)?),
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
                paths = ibvrs_cm::parse_paths(value)?;
                Setting::Path(&paths)
            }
            _ => {
                return Err(Error::new(
                    Errno::ENOSYS,
                    format!("level {level} has no option {name}"),
                ));
            }
        })
    })
}

pub extern "C" fn rdma_bind_addr(id: Handle<rdma_cm_id>, address: Sockaddr) -> c_int {
    call!(rdma_bind_addr(id, address))
        .or_minus_one(|| rdma_cm_id::share(&id)?.bind_for_c(&address.get()?))
}

pub extern "C" fn rdma_resolve_addr(
    id: Handle<rdma_cm_id>,
    from: Sockaddr,
    to: Sockaddr,
    ms: u32,
) -> c_int {
    call!(rdma_resolve_addr(id, from, to, ms)).waiting(async || {
        let id = rdma_cm_id::share(&id)?;
        id.resolve_address(from.optional()?.as_ref(), &to.get()?, ms)?;
        complete(&id).await
    })
}

pub extern "C" fn rdma_resolve_route(id: Handle<rdma_cm_id>, ms: u32) -> c_int {
    call!(rdma_resolve_route(id, ms)).waiting(async || {
        let id = rdma_cm_id::share(&id)?;
        id.resolve_route(ms)?;
        complete(&id).await
    })
}

/// The port of one end, in network byte order, or 0.
fn port(id: &Handle<rdma_cm_id>, end: fn(rdma_route) -> Storage) -> u16 {
    let address = id.optional().and_then(|id| Address::parse(end(get!(id.route)).as_bytes()));
    address.map_or(0, |address| address.port().to_be())
}

pub extern "C" fn rdma_get_src_port(id: Handle<rdma_cm_id>) -> u16 {
    port(&id, |route| route.src_addr)
}

pub extern "C" fn rdma_get_dst_port(id: Handle<rdma_cm_id>) -> u16 {
    port(&id, |route| route.dst_addr)
}
