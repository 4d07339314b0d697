//! The control functions in a context's tables, which the inline code of `verbs.h` calls.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;

use super::{
    adapter::*, address::*, buffer::*, cq::*, device::*, lacking::*, memory::*, port::*, qp::*,
    region::*, srq::*, xrc::*,
};
use crate::args::Handle;

/// A function as the type of its slot, which has raw pointers where the function has `args`.
macro_rules! slot {
    ($function:ident) => {{
        // SAFETY: the argument types are transparent wrappers of the slot's pointers.
        #[allow(clippy::missing_transmute_annotations)]
        let slot = Some(unsafe { std::mem::transmute($function as *const ()) });
        slot
    }};
}

/// A context with everything set that is the same for all native providers.
///
/// `post_srq_ops` stays NULL, for which `verbs.h` itself reports the request that failed.
pub fn control_slots() -> verbs_context {
    // No current header calls these, but they were once public, and rdma-core still fills them.
    let old = ibv_context_ops {
        _compat_query_device: slot!(ibv_query_device),
        _compat_query_port: slot!(ibv_query_port),
        _compat_alloc_pd: ibv_alloc_pd as _,
        _compat_dealloc_pd: ibv_dealloc_pd as _,
        _compat_reg_mr: ibv_reg_mr_iova2 as _,
        _compat_rereg_mr: ibv_rereg_mr as _,
        _compat_dereg_mr: ibv_dereg_mr as _,
        _compat_create_cq: create_cq_without_context as _,
        _compat_cq_event: nothing as _,
        _compat_resize_cq: ibv_resize_cq as _,
        _compat_destroy_cq: ibv_destroy_cq as _,
        _compat_create_srq: ibv_create_srq as _,
        _compat_modify_srq: ibv_modify_srq as _,
        _compat_query_srq: ibv_query_srq as _,
        _compat_destroy_srq: ibv_destroy_srq as _,
        _compat_create_qp: ibv_create_qp as _,
        _compat_query_qp: ibv_query_qp as _,
        _compat_modify_qp: ibv_modify_qp as _,
        _compat_destroy_qp: ibv_destroy_qp as _,
        _compat_create_ah: ibv_create_ah as _,
        _compat_destroy_ah: ibv_destroy_ah as _,
        _compat_attach_mcast: ibv_attach_mcast as _,
        _compat_detach_mcast: ibv_detach_mcast as _,
        _compat_async_event: nothing as _,
        ..Default::default()
    };
    let ops = ibv_context_ops { alloc_mw: slot!(alloc_mw), dealloc_mw: slot!(dealloc_mw), ..old };
    verbs_context {
        sz: size_of::<verbs_context>(),
        context: ibv_context { ops, abi_compat: usize::MAX, ..Default::default() },

        query_device_ex: slot!(query_device_ex),
        query_port: slot!(query_port),
        create_cq_ex: slot!(create_cq_ex),
        modify_cq: slot!(modify_cq),
        create_qp_ex: slot!(create_qp_ex),
        create_srq_ex: slot!(create_srq_ex),
        advise_mr: slot!(advise_mr),
        reg_mr_ex: ibv_reg_mr_ex as _,
        alloc_buf: ibv_alloc_buf as _,
        free_buf: ibv_free_buf as _,
        open_xrcd: slot!(open_xrcd),
        close_xrcd: slot!(close_xrcd),
        open_qp: slot!(open_qp),
        get_srq_num: slot!(get_srq_num),
        query_rt_values: slot!(query_rt_values),

        ibv_create_flow: Some(ibv_create_flow),
        old_create_flow: Some(ibv_create_flow),
        ibv_destroy_flow: Some(ibv_destroy_flow),
        old_destroy_flow: Some(ibv_destroy_flow),
        create_flow_action_esp: Some(ibv_create_flow_action_esp),
        modify_flow_action_esp: Some(ibv_modify_flow_action_esp),
        destroy_flow_action: Some(ibv_destroy_flow_action),
        create_wq: Some(ibv_create_wq),
        modify_wq: Some(ibv_modify_wq),
        destroy_wq: Some(ibv_destroy_wq),
        create_rwq_ind_table: Some(ibv_create_rwq_ind_table),
        destroy_rwq_ind_table: Some(ibv_destroy_rwq_ind_table),
        alloc_dm: Some(ibv_alloc_dm),
        free_dm: Some(ibv_free_dm),
        reg_dm_mr: Some(ibv_reg_dm_mr),
        dm_export_dmabuf_fd: ibv_dm_export_dmabuf_fd as _,
        create_counters: Some(ibv_create_counters),
        destroy_counters: Some(ibv_destroy_counters),
        attach_counters_point_flow: Some(ibv_attach_counters_point_flow),
        read_counters: Some(ibv_read_counters),
        alloc_dmah: ibv_alloc_dmah as _,
        dealloc_dmah: ibv_dealloc_dmah as _,
        alloc_td: Some(ibv_alloc_td),
        dealloc_td: Some(ibv_dealloc_td),
        alloc_parent_domain: Some(ibv_alloc_parent_domain),
        alloc_null_mr: Some(ibv_alloc_null_mr),
        modify_qp_rate_limit: Some(ibv_modify_qp_rate_limit),
        ..Default::default()
    }
}

/// A context as a C provider gets it, to put its own functions in.
pub fn hosted_slots() -> verbs_context {
    let all = control_slots();
    let ops = ibv_context_ops {
        alloc_mw: slot!(ibv_alloc_mw),
        bind_mw: slot!(ibv_bind_mw),
        dealloc_mw: slot!(ibv_dealloc_mw),
        poll_cq: slot!(ibv_poll_cq),
        req_notify_cq: slot!(ibv_req_notify_cq),
        post_send: slot!(post),
        post_recv: slot!(post),
        post_srq_recv: slot!(post),
        ..all.context.ops
    };
    verbs_context {
        context: ibv_context { ops, ..all.context },
        post_srq_ops: slot!(post),
        query_device_ex: slot!(ibv_query_device_ex),
        modify_cq: slot!(ibv_modify_cq),
        create_qp_ex: slot!(ibv_create_qp_ex),
        create_srq_ex: slot!(ibv_create_srq_ex),
        advise_mr: slot!(ibv_advise_mr),
        open_xrcd: slot!(ibv_open_xrcd),
        close_xrcd: slot!(ibv_close_xrcd),
        open_qp: slot!(ibv_open_qp),
        get_srq_num: slot!(ibv_get_srq_num),
        query_rt_values: Some(ibv_query_rt_values_ex),
        ..all
    }
}

extern "C" fn create_cq_without_context(
    context: Handle<ibv_context>,
    cqe: c_int,
    channel: Handle<ibv_comp_channel>,
    vector: c_int,
) -> *mut ibv_cq {
    ibv_create_cq(context, cqe, std::ptr::null_mut::<c_void>(), channel, vector)
}

/// For the hooks that tell a provider of an event, which no native one needs.
extern "C" fn nothing() {}
