//! Putting a provider's functions where the library and the application find them.

use std::{ffi::c_void, mem::offset_of, ptr, sync::PoisonError};

use ibvrs_abi::{private::*, verbs::verbs_context};

use super::context::Extended;
use crate::context::{InContext, surrounding};

/// Pairs of offsets: of an operation, and of a slot of `verbs_context` that holds it too.
macro_rules! slots {
    ($($op:ident $(: $($slot:ident).+)?),* $(,)?) => {
        &[$((offset_of!(verbs_context_ops, $op), slots!(@ $op $($($slot).+)?))),*]
    };
    (@ $op:ident) => { offset_of!(verbs_context, $op) };
    (@ $op:ident ops.$slot:ident) => { offset_of!(verbs_context, context.ops.$slot) };
    (@ $op:ident $slot:ident) => { offset_of!(verbs_context, $slot) };
}

/// What the inline code of `verbs.h` calls, now or once, with nothing of ours in between.
#[rustfmt::skip]
pub(super) const DIRECT: &[(usize, usize)] = slots! {
    post_send: ops.post_send, post_recv: ops.post_recv, post_srq_recv: ops.post_srq_recv,
    poll_cq: ops.poll_cq, req_notify_cq: ops.req_notify_cq, post_srq_ops,
    alloc_mw: ops.alloc_mw, bind_mw: ops.bind_mw, dealloc_mw: ops.dealloc_mw,

    query_device_ex, query_rt_values, modify_cq, create_qp_ex, modify_qp_rate_limit, create_srq_ex,
    advise_mr, reg_mr_ex, alloc_null_mr, alloc_buf, free_buf, alloc_dmah, dealloc_dmah,
    alloc_dm, free_dm, reg_dm_mr, dm_export_dmabuf_fd, alloc_td, dealloc_td, alloc_parent_domain,
    open_xrcd, close_xrcd, open_qp, get_srq_num,
    create_wq, modify_wq, destroy_wq, create_rwq_ind_table, destroy_rwq_ind_table,
    create_flow: ibv_create_flow, create_flow: old_create_flow,
    destroy_flow: ibv_destroy_flow, destroy_flow: old_destroy_flow,
    create_flow_action_esp, modify_flow_action_esp, destroy_flow_action,
    create_counters, destroy_counters, attach_counters_point_flow, read_counters,

    alloc_pd: ops._compat_alloc_pd, dealloc_pd: ops._compat_dealloc_pd,
    reg_mr: ops._compat_reg_mr, rereg_mr: ops._compat_rereg_mr, dereg_mr: ops._compat_dereg_mr,
    create_cq: ops._compat_create_cq, resize_cq: ops._compat_resize_cq,
    destroy_cq: ops._compat_destroy_cq, cq_event: ops._compat_cq_event,
    create_srq: ops._compat_create_srq, modify_srq: ops._compat_modify_srq,
    query_srq: ops._compat_query_srq, destroy_srq: ops._compat_destroy_srq,
    create_qp: ops._compat_create_qp, modify_qp: ops._compat_modify_qp,
    query_qp: ops._compat_query_qp, destroy_qp: ops._compat_destroy_qp,
    create_ah: ops._compat_create_ah, destroy_ah: ops._compat_destroy_ah,
    attach_mcast: ops._compat_attach_mcast, detach_mcast: ops._compat_detach_mcast,
    async_event: ops._compat_async_event,
};

/// Takes each function that `given` has, and keeps the others.
///
/// # Safety
///
/// `given` is a table of the provider's release, and no other thread uses the context yet.
pub unsafe extern "C" fn verbs_set_ops(extended: Extended, given: *const *const c_void) {
    call!(verbs_set_ops(extended, given)).or_nothing(|| {
        let context = extended.context()?;
        let hosted = context.hosted("a C provider's operations")?;
        let mut ops = hosted.ops.write().unwrap_or_else(PoisonError::into_inner);
        let (ops, slots) = (ptr::from_mut(&mut *ops), surrounding(context.as_ptr()));
        for (index, op) in hosted.layout().ops().enumerate() {
            // SAFETY: each offset is that of a function pointer. A release that has an operation
            // has its slot too.
            unsafe {
                let function = given.add(index).read();
                if function.is_null() {
                    continue;
                }
                ops.byte_add(op).cast::<*const c_void>().write(function);
                for &(_, slot) in DIRECT.iter().filter(|pair| pair.0 == op) {
                    slots.wrapping_byte_add(slot).cast::<*const c_void>().write(function);
                }
            }
        }
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_release_has_an_operation_without_its_slot() {
        for row in RELEASES {
            let first = size_of::<verbs_context>() - row.context;
            for op in row.ops() {
                assert!(DIRECT.iter().all(|pair| pair.0 != op || pair.1 >= first), "{row:?}");
            }
        }
    }
}
