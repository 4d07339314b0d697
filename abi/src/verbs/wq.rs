//! Work queues, and the tables that spread packets over them.

use core::ffi::c_void;

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{PostRecvFn, ibv_context, ibv_cq, ibv_pd};

c_flags! {
    flags ibv_wq_init_attr_mask: u32 {
        IBV_WQ_INIT_ATTR_FLAGS = 1 << 0,
    }
    flags ibv_wq_attr_mask: u32 {
        IBV_WQ_ATTR_STATE = 1 << 0,
        IBV_WQ_ATTR_CURR_STATE = 1 << 1,
        IBV_WQ_ATTR_FLAGS = 1 << 2,
    }
    flags ibv_wq_flags: u32 {
        IBV_WQ_FLAGS_CVLAN_STRIPPING = 1 << 0,
        IBV_WQ_FLAGS_SCATTER_FCS = 1 << 1,
        IBV_WQ_FLAGS_DELAY_DROP = 1 << 2,
        IBV_WQ_FLAGS_PCI_WRITE_END_PADDING = 1 << 3,
    }
}

c_struct! {
    struct ibv_wq {
        context: *mut ibv_context,
        wq_context: *mut c_void,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        wq_num: u32,
        handle: u32,
        state: u32,
        wq_type: u32,
        post_recv: PostRecvFn<ibv_wq>,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
        comp_mask: u32,
    }

    struct ibv_wq_init_attr {
        wq_context: *mut c_void,
        wq_type: u32,
        max_wr: u32,
        max_sge: u32,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        comp_mask: ibv_wq_init_attr_mask,
        create_flags: ibv_wq_flags,
    }

    struct ibv_wq_attr {
        attr_mask: ibv_wq_attr_mask,
        wq_state: u32,
        curr_wq_state: u32,
        flags: ibv_wq_flags,
        flags_mask: ibv_wq_flags,
    }

    struct ibv_rwq_ind_table {
        context: *mut ibv_context,
        ind_tbl_handle: u32,
        ind_tbl_num: u32,
        comp_mask: u32,
    }

    struct ibv_rwq_ind_table_init_attr {
        log_ind_tbl_size: u32,
        ind_tbl: *mut *mut ibv_wq,
        comp_mask: u32,
    }
}
