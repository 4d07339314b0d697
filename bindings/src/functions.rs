//! The functions that the project takes from libibverbs.

/// Calls the macro `$declare` with every function, in groups of the form
/// `NEED "ABI" "VERSION" { fn name(Type, ...) -> Type; ... }`.
///
/// A `required` function is in every library from rdma-core 32 on, and an `optional` one is newer, or
/// ours alone. Each is bound by version, because many names have a second definition, `IBVERBS_1.0`,
/// for the structs of 2006, and any name may gain another.
#[macro_export]
macro_rules! with_functions {
    ($declare:ident) => { $declare! {
        // These two never had another version.
        required "C" "IBVERBS_1.0" {
            fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
            fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        }
        required "C" "IBVERBS_1.1" {
            fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
            fn ibv_free_device_list(*mut *mut ibv_device);
            fn ibv_get_device_guid(*mut ibv_device) -> u64;
            fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
            fn ibv_close_device(*mut ibv_context) -> c_int;
            fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
            fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
            fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
            fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
            fn ibv_ack_async_event(*mut ibv_async_event);
            fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
            fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
            fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, ibv_access_flags) -> *mut ibv_mr;
            fn ibv_rereg_mr(*mut ibv_mr, ibv_rereg_mr_flags, *mut ibv_pd, *mut c_void, usize,
                ibv_access_flags) -> c_int;
            fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
            fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
                -> *mut ibv_cq;
            fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
            fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
            fn ibv_ack_cq_events(*mut ibv_cq, u32);
            fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
            fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, ibv_qp_attr_mask) -> c_int;
            fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, ibv_qp_attr_mask, *mut ibv_qp_init_attr)
                -> c_int;
            fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
            fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
            fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
            fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
            fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, ibv_srq_attr_mask) -> c_int;
            fn ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
            fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
            fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
            fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
        }
        // `pthread_cancel` unwinds a thread that waits in this one.
        required "C-unwind" "IBVERBS_1.1" {
            fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        }
        required "C" "IBVERBS_1.8" {
            fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, ibv_access_flags) -> *mut ibv_mr;
        }
        required "C" "IBVERBS_1.9" {
            fn ibv_get_device_index(*mut ibv_device) -> c_int;
        }
        required "C" "IBVERBS_1.10" {
            fn ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
            fn ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        }
        required "C" "IBVERBS_1.11" {
            fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
            fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        }
        optional "C" "IBVERBS_1.12" {
            fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, ibv_access_flags) -> *mut ibv_mr;
        }
        optional "C" "IBVERBS_1.16" {
            fn ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
        }
        optional "C" "IBVRS_PRIVATE" {
            fn ibvrs_provider_of(*const c_char, *mut c_char, usize) -> c_int;
        }
    }};
}
