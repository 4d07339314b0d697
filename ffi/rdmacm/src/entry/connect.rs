//! Listening, and making, answering and ending connections.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_boundary::args::{Handle, In, InOut, Out, array, zero_padding};
use ibvrs_cm::{Ece, Params, PrivateData, Reject};
use ibvrs_core::{Error, Result, convert, lock};

use super::event::{complete, hold};
use crate::id::{Id, Shared};

/// # Safety
///
/// `start` is NULL, which stands for no data, or has `length` bytes.
unsafe fn private_data(start: *const c_void, length: u8) -> PrivateData {
    // SAFETY: `array` takes NULL or `length` bytes, as this function does, and they are copied at
    // once.
    unsafe { array(start.cast::<u8>(), length.into()) }
        .unwrap_or_default()
        .iter()
        .copied()
        .collect()
}

fn params(given: &In<'_, rdma_conn_param>) -> Option<Params> {
    let given = given.optional()?;
    Some(convert!(given => Params {
        responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq, qp_num;
        // SAFETY: a struct from C points to the data that it says it has.
        private_data: unsafe { private_data(given.private_data, given.private_data_len) },
    }))
}

pub extern "C" fn rdma_listen(id: Handle<rdma_cm_id>, backlog: c_int) -> c_int {
    call!(rdma_listen(id, backlog)).or_minus_one(|| rdma_cm_id::share(&id)?.listen(backlog))
}

pub extern "C" fn rdma_connect(
    id: Handle<rdma_cm_id>,
    conn_param: In<'_, rdma_conn_param>,
) -> c_int {
    call!(rdma_connect(id, conn_param)).waiting(async || {
        let (id, mut params) = (rdma_cm_id::share(&id)?, params(&conn_param));
        let mut data = lock(&id.public_id().endpoint).preamble.clone();
        if !data.is_empty() {
            let own = &mut params.get_or_insert_default().private_data;
            data.try_extend_from_slice(own)
                .map_err(|_| Error::invalid("the private data is too long"))?;
            *own = data;
        }
        id.connect(params)?;
        complete(&id).await
    })
}

pub extern "C" fn rdma_accept(
    id: Handle<rdma_cm_id>,
    conn_param: In<'_, rdma_conn_param>,
) -> c_int {
    call!(rdma_accept(id, conn_param)).waiting(async || {
        let id = rdma_cm_id::share(&id)?;
        id.accept(params(&conn_param))?;
        if !id.is_datagram() {
            return complete(&id).await;
        }
        // No event follows to take the place of the request, which its listener waits for.
        if id.private_channel().is_some() {
            hold(&id, None);
        }
        Ok(0)
    })
}

/// # Safety
///
/// `data` is NULL or has `length` bytes.
pub unsafe extern "C" fn rdma_reject(
    id: Handle<rdma_cm_id>,
    data: *const c_void,
    length: u8,
) -> c_int {
    call!(rdma_reject(id, length)).or_minus_one(|| {
        // SAFETY: rdma_reject(3) takes NULL or `length` bytes of private data.
        rdma_cm_id::share(&id)?.reject(Reject::Consumer, &unsafe { private_data(data, length) })
    })
}

/// # Safety
///
/// As for [`rdma_reject`].
pub unsafe extern "C" fn rdma_reject_ece(
    id: Handle<rdma_cm_id>,
    data: *const c_void,
    length: u8,
) -> c_int {
    call!(rdma_reject_ece(id, length)).or_minus_one(|| {
        // SAFETY: rdma_reject(3) takes NULL or `length` bytes of private data.
        rdma_cm_id::share(&id)?.reject(Reject::VendorOption, &unsafe { private_data(data, length) })
    })
}

pub extern "C" fn rdma_notify(id: Handle<rdma_cm_id>, event: ibv_event_type) -> c_int {
    call!(rdma_notify(id, event)).or_minus_one(|| rdma_cm_id::share(&id)?.notify(event))
}

pub extern "C" fn rdma_disconnect(id: Handle<rdma_cm_id>) -> c_int {
    call!(rdma_disconnect(id)).waiting(async || {
        let id = rdma_cm_id::share(&id)?;
        id.disconnect()?;
        complete(&id).await
    })
}

// The rest are for callers that move their own QP.

pub extern "C" fn rdma_init_qp_attr(
    id: Handle<rdma_cm_id>,
    attributes: InOut<'_, ibv_qp_attr>,
    mask: Out<'_, ibv_qp_attr_mask>,
) -> c_int {
    call!(rdma_init_qp_attr(id)).or_minus_one(|| {
        let attributes = attributes.get()?;
        mask.fill(|| {
            let (found, mask) = rdma_cm_id::share(&id)?.qp_attributes(attributes.qp_state)?;
            *attributes = ibv_qp_attr { rate_limit: attributes.rate_limit, ..found };
            zero_padding(attributes);
            Ok(mask)
        })
    })
}

pub extern "C" fn rdma_establish(id: Handle<rdma_cm_id>) -> c_int {
    call!(rdma_establish(id)).or_minus_one(|| rdma_cm_id::share(&id)?.establish())
}

fn without_qp(id: &Handle<rdma_cm_id>) -> Result<Arc<Id>> {
    let c = id.get()?;
    match get!(c.qp).is_null() {
        true => rdma_cm_id::share(id),
        false => Err(Error::invalid("an id with a QP negotiates ECE by itself")),
    }
}

pub extern "C" fn rdma_set_local_ece(id: Handle<rdma_cm_id>, ece: In<'_, ibv_ece>) -> c_int {
    call!(rdma_set_local_ece(id, ece)).or_minus_one(|| match *ece.get()? {
        ibv_ece { vendor_id: vendor_id @ 1.., options, comp_mask: 0 } => {
            without_qp(&id).map(|id| id.set_local_ece(Ece { vendor_id, attr_mod: options }))
        }
        _ => Err(Error::invalid("ECE options need a vendor_id, and a comp_mask of 0")),
    })
}

pub extern "C" fn rdma_get_remote_ece(id: Handle<rdma_cm_id>, ece: Out<'_, ibv_ece>) -> c_int {
    call!(rdma_get_remote_ece(id)).or_minus_one(|| {
        let Ece { vendor_id, attr_mod } = without_qp(&id)?.remote_ece();
        ece.fill(|| Ok(ibv_ece { vendor_id, options: attr_mod, comp_mask: 0 }))
    })
}
