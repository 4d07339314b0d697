//! Multicast groups.

use std::ffi::{c_int, c_void};

use ibvrs_abi::rdmacm::*;
use ibvrs_boundary::args::{Handle, In};
use ibvrs_core::{Errno, Error, Result};

use super::{
    Sockaddr,
    event::{complete, hold},
};
use crate::id::Shared;

async fn join(
    id: &Handle<rdma_cm_id>,
    group: Sockaddr,
    role: rdma_cm_mc_join_flags,
    context: *mut c_void,
) -> Result<c_int> {
    let id = rdma_cm_id::share(id)?;
    id.join(&group.get()?, role, context.expose_provenance())?;
    complete(&id).await
}

pub extern "C" fn rdma_join_multicast(
    id: Handle<rdma_cm_id>,
    group: Sockaddr,
    context: *mut c_void,
) -> c_int {
    call!(rdma_join_multicast(id, group))
        .waiting(async || join(&id, group, RDMA_MC_JOIN_FLAG_FULLMEMBER, context).await)
}

pub extern "C" fn rdma_join_multicast_ex(
    id: Handle<rdma_cm_id>,
    how: In<'_, rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    call!(rdma_join_multicast_ex(id, how)).waiting(async || {
        let rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } = *how.get()?;
        let all = rdma_cm_join_mc_attr_mask::all();
        if !all.contains(comp_mask) {
            return Err(Error::new(
                Errno::EOPNOTSUPP,
                format!("a comp_mask of {comp_mask:?} is unknown"),
            ));
        }
        if comp_mask != all || join_flags.0 > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER.0 {
            return Err(Error::invalid(
                "joining needs an address, and one of the two kinds of membership",
            ));
        }
        join(&id, Sockaddr(addr), join_flags, context).await
    })
}

pub extern "C" fn rdma_leave_multicast(id: Handle<rdma_cm_id>, group: Sockaddr) -> c_int {
    call!(rdma_leave_multicast(id, group)).or_minus_one(|| {
        let (id, group) = (rdma_cm_id::share(&id)?, group.get()?);
        let synchronous = id.private_channel().is_some();
        id.leave(&group, |events| {
            // It may still hold the event of its joining.
            if synchronous {
                hold(&id, None);
            }
            events.wait(format_args!("leaving the group {group}"), ibvrs_layers::hang);
        })
    })
}
