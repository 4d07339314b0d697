//! Verbs of features that only adapters have, and no device with a native provider.
//!
//! Each fails as its manual page says, with `EOPNOTSUPP` and the name of the feature. Arguments that
//! are not read are not declared.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::ibv_context;
use ibvrs_core::{Errno, Error};

use crate::args::{Handle, Versioned};

/// # Safety
///
/// `limits` has room for `size` bytes, which are zeroed.
pub unsafe extern "C" fn _ibv_query_comp_cntr_caps(
    context: Handle<ibv_context>,
    limits: Versioned<()>,
    size: usize,
) -> c_int {
    call!(ibv_query_comp_cntr_caps(context)).or_errno(|| {
        // SAFETY: the caller's promise.
        unsafe { limits.write(&[()], size) }?;
        Err(Error::unsupported("completion counters"))
    })
}

/// Any librdmacm asks this of each QP and expects a refusal, so that is not explained as a failure.
pub extern "C" fn ibv_query_ece() -> c_int {
    Errno::EOPNOTSUPP.set();
    Errno::EOPNOTSUPP as c_int
}

pub use ibv_query_ece as ibv_set_ece;

macro_rules! lacking {
    ($($feature:literal: $($name:ident $sign:ident),+;)*) => {
        $($(lacking!(@ $name $sign $feature);)+)*
    };
    (@ $name:ident or_null $feature:literal) => { lacking!(@ $name or_null $feature *mut c_void); };
    (@ $name:ident or_nothing $feature:literal) => { lacking!(@ $name or_nothing $feature ()); };
    (@ $name:ident $sign:ident $feature:literal) => { lacking!(@ $name $sign $feature c_int); };
    (@ $name:ident $sign:ident $feature:literal $type:ty) => {
        pub extern "C" fn $name() -> $type {
            call!($name()).$sign(|| Err(Error::unsupported($feature)))
        }
    };
}

lacking! {
    "XRC": ibv_open_xrcd or_null, ibv_close_xrcd or_errno, ibv_open_qp or_null,
        ibv_get_srq_num or_errno;
    "flow steering": ibv_create_flow or_null, ibv_destroy_flow or_errno,
        ibv_create_flow_action_esp or_null, ibv_modify_flow_action_esp or_errno,
        ibv_destroy_flow_action or_errno;
    "work queues": ibv_create_wq or_null, ibv_modify_wq or_errno, ibv_destroy_wq or_errno,
        ibv_create_rwq_ind_table or_null, ibv_destroy_rwq_ind_table or_errno;
    "device memory": ibv_alloc_dm or_null, ibv_free_dm or_errno, ibv_reg_dm_mr or_null,
        ibv_dm_export_dmabuf_fd or_minus_one;
    "flow counters": ibv_create_counters or_null, ibv_destroy_counters or_errno,
        ibv_attach_counters_point_flow or_errno, ibv_read_counters or_errno;
    "completion counters": ibv_create_comp_cntr or_null,
        ibv_destroy_comp_cntr or_errno, ibv_qp_attach_comp_cntr or_errno,
        ibv_set_comp_cntr or_errno, ibv_inc_comp_cntr or_errno, ibv_read_comp_cntr or_errno,
        ibv_set_err_comp_cntr or_errno, ibv_inc_err_comp_cntr or_errno,
        ibv_read_err_comp_cntr or_errno;
    "importing objects": ibv_import_pd or_null, ibv_import_mr or_null, ibv_import_dm or_null,
        ibv_unimport_pd or_nothing, ibv_unimport_mr or_nothing, ibv_unimport_dm or_nothing;
    "DMA handles": ibv_alloc_dmah or_null, ibv_dealloc_dmah or_errno;
    "thread and parent domains": ibv_alloc_td or_null, ibv_dealloc_td or_errno,
        ibv_alloc_parent_domain or_null;
    "null regions": ibv_alloc_null_mr or_null;
    "rate limits": ibv_modify_qp_rate_limit or_errno;
    "reading its clock": ibv_query_rt_values_ex or_errno;
}
