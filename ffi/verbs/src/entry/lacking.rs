//! What a context's slots hold where its provider lacks the feature.
//!
//! Each fails as its manual page says, with `EOPNOTSUPP` and the name of the feature. Arguments that
//! are not read are not declared.

use std::ffi::{c_int, c_void};

use ibvrs_core::Error;

use crate::args::Out;

/// For a list of work requests of any kind.
pub extern "C" fn post(_: *mut c_void, first: *mut c_void, mut bad: Out<'_, *mut c_void>) -> c_int {
    bad.offer(first);
    call!(post()).or_errno(|| Err(Error::unsupported("this kind of work request")))
}

macro_rules! lacking {
    ($($feature:literal: $($name:ident $sign:ident),+;)*) => {
        $($(lacking!(@ $name $sign $feature);)+)*
    };
    (@ $name:ident or_null $feature:literal) => { lacking!(@ $name or_null $feature *mut c_void); };
    (@ $name:ident $sign:ident $feature:literal) => { lacking!(@ $name $sign $feature c_int); };
    (@ $name:ident $sign:ident $feature:literal $type:ty) => {
        pub extern "C" fn $name() -> $type {
            call!($name()).$sign(|| Err(Error::unsupported($feature)))
        }
    };
}

lacking! {
    "flow steering": ibv_create_flow or_null, ibv_destroy_flow or_errno,
        ibv_create_flow_action_esp or_null, ibv_modify_flow_action_esp or_errno,
        ibv_destroy_flow_action or_errno;
    "work queues": ibv_create_wq or_null, ibv_modify_wq or_errno, ibv_destroy_wq or_errno,
        ibv_create_rwq_ind_table or_null, ibv_destroy_rwq_ind_table or_errno;
    "device memory": ibv_alloc_dm or_null, ibv_free_dm or_errno, ibv_reg_dm_mr or_null;
    "flow counters": ibv_create_counters or_null, ibv_destroy_counters or_errno,
        ibv_attach_counters_point_flow or_errno, ibv_read_counters or_errno;
    "thread and parent domains": ibv_alloc_td or_null, ibv_dealloc_td or_errno,
        ibv_alloc_parent_domain or_null;
    "null regions": ibv_alloc_null_mr or_null;
    "rate limits": ibv_modify_qp_rate_limit or_errno;
    // Native providers have slots of their own for the rest.
    "XRC": ibv_open_xrcd or_null, ibv_close_xrcd or_errno, ibv_open_qp or_null,
        ibv_get_srq_num or_errno;
    "reading its clock": ibv_query_rt_values_ex or_errno;
    "memory windows": ibv_alloc_mw or_null, ibv_bind_mw or_errno, ibv_dealloc_mw or_errno;
    "completion queues": ibv_poll_cq or_minus_one, ibv_req_notify_cq or_errno;
    "moderation": ibv_modify_cq or_errno;
    "advice about on-demand paging": ibv_advise_mr or_errno;
    "extended attributes": ibv_query_device_ex or_errno, ibv_create_qp_ex or_null,
        ibv_create_srq_ex or_null;
}
