//! Endpoints: synchronous ids that one call makes ready to connect or to listen.

use std::{ffi::c_int, ptr::null_mut, sync::Arc};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_boundary::{
    args::{Handle, In, InOut, Out},
    memory::check_room,
};
use ibvrs_cm::{PrivateData, Setting, parse_paths};
use ibvrs_core::{Error, Result, lock};

use super::{
    addrinfo::ends,
    bytes,
    event::{Event, complete, hold},
    id::destroy,
    queues::{create_plain_qp, destroy_qp, destroy_srq},
};
use crate::id::{CId, Id, Shared};

/// For each of the two resolutions.
const TIMEOUT_MS: u32 = 2000;

async fn prepare(
    id: &Id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    init: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let (c, [source, destination]) = (id.public_id().c(), ends(info)?);
    if info.ai_flags.contains(RAI_PASSIVE) {
        id.bind(&source.ok_or(Error::invalid("a passive endpoint needs ai_src_addr"))?)?;
        if !pd.is_null() {
            set!(c.pd = pd);
        }
        lock(&id.public_id().endpoint).qp =
            init.map(|init| ibv_qp_init_attr { qp_type: info.ai_qp_type, ..*init });
        return Ok(());
    }

    // SAFETY: a struct from C points to the data that it says it has.
    let (route, preamble) = unsafe {
        (bytes(info.ai_route, info.ai_route_len)?, bytes(info.ai_connect, info.ai_connect_len)?)
    };
    lock(&id.public_id().endpoint).preamble =
        PrivateData::try_from(preamble).map_err(|_| Error::invalid("ai_connect is too long"))?;
    let destination = destination.ok_or(Error::invalid("an active endpoint needs ai_dst_addr"))?;
    id.resolve_address(source.as_ref(), &destination, TIMEOUT_MS)?;
    complete(id).await?;
    match route {
        [] => id.resolve_route(TIMEOUT_MS)?,
        _ => id.set(Setting::Path(&parse_paths(route)?))?,
    }
    complete(id).await?;
    init.map_or(Ok(()), |init| {
        init.qp_type = info.ai_qp_type;
        create_plain_qp(id, pd, init)
    })
}

pub extern "C" fn rdma_create_ep(
    id: Out<'_, *mut rdma_cm_id>,
    info: In<'_, rdma_addrinfo>,
    pd: *mut ibv_pd,
    init: InOut<'_, ibv_qp_init_attr>,
) -> c_int {
    call!(rdma_create_ep(info, pd, init)).waiting(async || {
        check_room()?;
        let info @ &rdma_addrinfo { ai_port_space: space, ai_qp_type: kind, .. } = info.get()?;
        let (room, id) =
            (id.get()?, Id::new(None, CId::new(null_mut(), space, kind), space, kind)?);
        prepare(&id, info, pd, init.get().ok()).await.inspect_err(|_| _ = destroy(&id))?;
        room.write(rdma_cm_id::lend(id));
        Ok(0)
    })
}

/// # Safety
///
/// The id is not used again.
pub unsafe extern "C" fn rdma_destroy_ep(id: Handle<rdma_cm_id>) {
    call!(rdma_destroy_ep(id)).or_nothing(|| {
        // SAFETY: rdma_destroy_ep(3) ends the id, so C gives up its reference.
        let id = unsafe { rdma_cm_id::reclaim(&id) }?;
        destroy_qp(&id).and(destroy_srq(id.public_id().c())).and(destroy(&id))
    });
}

/// Gives the request's id its QP. Any other event is left with the listener, for the caller to see.
fn take_request(event: Event) -> Result<*mut rdma_cm_id> {
    let id = event.id.clone();
    let Some(listener) = &event.listener else {
        let error = event
            .outcome()
            .err()
            .unwrap_or_else(|| Error::invalid(format!("the listener had {:?}", event.kind)));
        hold(&id, Some(event));
        return Err(error);
    };
    let (c, init) = (listener.public_id().c(), lock(&listener.public_id().endpoint).qp);
    // If this fails, dropping the id rejects the request.
    init.map_or(Ok(()), |mut init| create_plain_qp(&id, get!(c.pd), &mut init))?;
    // That gives C its reference to the id too.
    hold(&id, Some(event));
    Ok(Arc::as_ptr(&id).cast_mut().cast())
}

pub extern "C" fn rdma_get_request(
    listener: Handle<rdma_cm_id>,
    id: Out<'_, *mut rdma_cm_id>,
) -> c_int {
    call!(rdma_get_request(listener)).waiting(async || {
        check_room()?;
        let (room, listener) = (id.get()?, rdma_cm_id::share(&listener)?);
        let channel =
            listener.private_channel().ok_or(Error::invalid("the listener is not synchronous"))?;
        hold(&listener, None);
        room.write(take_request(channel.next_event().await?)?);
        Ok(0)
    })
}
