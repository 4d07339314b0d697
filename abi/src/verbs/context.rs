//! An open device, with the tables of functions that the inline code of `verbs.h` calls.

use core::ffi::{c_int, c_void};

use libc::pthread_mutex_t;

use super::*;

/// A slot that returns an object. The arguments are left out where no code of ours reads them.
pub type ObjectFn = Option<unsafe extern "C" fn() -> *mut c_void>;
/// A slot that returns an errno, with its arguments left out likewise.
pub type ErrnoFn = Option<unsafe extern "C" fn() -> c_int>;
/// A slot that posts receives to a `Q`.
pub type PostRecvFn<Q> =
    Option<unsafe extern "C" fn(*mut Q, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>;

c_struct! {
    struct ibv_context_ops {
        _compat_query_device: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int>,
        _compat_query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut c_void) -> c_int>,
        _compat_alloc_pd: *const c_void,
        _compat_dealloc_pd: *const c_void,
        _compat_reg_mr: *const c_void,
        _compat_rereg_mr: *const c_void,
        _compat_dereg_mr: *const c_void,
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, ibv_mw_type) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _compat_create_cq: *const c_void,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _compat_cq_event: *const c_void,
        _compat_resize_cq: *const c_void,
        _compat_destroy_cq: *const c_void,
        _compat_create_srq: *const c_void,
        _compat_modify_srq: *const c_void,
        _compat_query_srq: *const c_void,
        _compat_destroy_srq: *const c_void,
        post_srq_recv: PostRecvFn<ibv_srq>,
        _compat_create_qp: *const c_void,
        _compat_query_qp: *const c_void,
        _compat_modify_qp: *const c_void,
        _compat_destroy_qp: *const c_void,
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv: PostRecvFn<ibv_qp>,
        _compat_create_ah: *const c_void,
        _compat_destroy_ah: *const c_void,
        _compat_attach_mcast: *const c_void,
        _compat_detach_mcast: *const c_void,
        _compat_async_event: *const c_void,
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: i32,
        async_fd: i32,
        num_comp_vectors: i32,
        mutex: pthread_mutex_t,
        /// All ones when a `verbs_context` surrounds this struct.
        abi_compat: usize,
    }

    /// Grows at the front; `sz` says how much of it exists.
    struct verbs_context {
        free_buf: *const c_void,
        alloc_buf: *const c_void,
        dm_export_dmabuf_fd: *const c_void,
        reg_mr_ex: *const c_void,
        dealloc_dmah: *const c_void,
        alloc_dmah: *const c_void,
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
        advise_mr: Option<unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int>,
        alloc_null_mr: ObjectFn,
        read_counters: ErrnoFn,
        attach_counters_point_flow: ErrnoFn,
        create_counters: ObjectFn,
        destroy_counters: ErrnoFn,
        reg_dm_mr: ObjectFn,
        alloc_dm: ObjectFn,
        free_dm: ErrnoFn,
        modify_flow_action_esp: ErrnoFn,
        destroy_flow_action: ErrnoFn,
        create_flow_action_esp: ObjectFn,
        modify_qp_rate_limit: ErrnoFn,
        alloc_parent_domain: ObjectFn,
        dealloc_td: ErrnoFn,
        alloc_td: ObjectFn,
        modify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int>,
        post_srq_ops: ErrnoFn,
        destroy_rwq_ind_table: ErrnoFn,
        create_rwq_ind_table: ObjectFn,
        destroy_wq: ErrnoFn,
        modify_wq: ErrnoFn,
        create_wq: ObjectFn,
        query_rt_values: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int>,
        create_cq_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex>,
        private as "priv": *mut c_void,
        query_device_ex: Option<unsafe extern "C" fn(*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int>,
        ibv_destroy_flow: ErrnoFn,
        old_destroy_flow as "ABI_placeholder2": ErrnoFn,
        ibv_create_flow: ObjectFn,
        old_create_flow as "ABI_placeholder1": ObjectFn,
        open_qp: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp>,
        create_qp_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp>,
        get_srq_num: Option<unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int>,
        create_srq_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq>,
        open_xrcd: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd>,
        close_xrcd: Option<unsafe extern "C" fn(*mut ibv_xrcd) -> c_int>,
        unused as "_ABI_placeholder3": u64,
        sz: usize,
        context: ibv_context,
    }
}
