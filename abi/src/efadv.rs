//! EFA's direct verbs, from `<infiniband/efadv.h>`.

use core::ffi::c_int;

use crate::verbs::ibv_gid;

c_const! {
    u64 {
        EFADV_WC_EX_WITH_SGID = 1 << 0,
        EFADV_WC_EX_WITH_IS_UNSOLICITED = 1 << 1,
        EFADV_WR_EX_WITH_PROCESSING_HINTS = 1 << 0,
    }
    u32 {
        EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1 << 0,
        EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
        EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID = 1 << 2,
        EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
        EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV = 1 << 4,
        EFADV_SQ_DEPTH_ATTR_INLINE_WRITE = 1 << 0,
        EFADV_QP_DRIVER_TYPE_SRD = 0,
        EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE = 1 << 0,
    }
    u16 {
        EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV = 1 << 0,
        EFADV_QP_FLAGS_INLINE_WRITE = 1 << 1,
    }
}

c_struct! {
    struct efadv_device_attr {
        comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
        inline_buf_size_ex: u16,
        device_caps: u32,
        max_rdma_size: u32,
    }

    struct efadv_ah_attr {
        comp_mask: u64,
        ahn: u16,
        reserved: [u8; 6],
    }

    struct efadv_mr_attr {
        comp_mask: u64,
        ic_id_validity: u16,
        recv_ic_id: u16,
        rdma_read_ic_id: u16,
        rdma_recv_ic_id: u16,
    }

    struct efadv_wq_attr {
        comp_mask: u64,
        buffer: *mut u8,
        entry_size: u32,
        num_entries: u32,
        doorbell: *mut u32,
        max_batch: u32,
        caps: u16,
        reserved: [u8; 2],
    }

    struct efadv_cq_attr {
        comp_mask: u64,
        buffer: *mut u8,
        entry_size: u32,
        num_entries: u32,
        doorbell: *mut u32,
    }

    struct efadv_qp {
        comp_mask: u64,
        wr_set_processing_hints: Option<unsafe extern "C" fn(*mut efadv_qp, u32)>,
    }

    struct efadv_cq {
        comp_mask: u64,
        wc_read_sgid: Option<unsafe extern "C" fn(*mut efadv_cq, *mut ibv_gid) -> c_int>,
        wc_is_unsolicited: Option<unsafe extern "C" fn(*mut efadv_cq) -> bool>,
    }

    struct efadv_sq_depth_attr {
        comp_mask: u64,
        flags: u32,
        max_send_sge: u32,
        max_rdma_sge: u32,
        max_inline_data: u32,
    }

    struct efadv_rq_depth_attr {
        comp_mask: u64,
        max_recv_sge: u32,
    }

    struct efadv_qp_init_attr {
        comp_mask: u64,
        driver_qp_type: u32,
        flags: u16,
        sl: u8,
        reserved: u8,
        wr_flags: u64,
    }

    struct efadv_cq_init_attr {
        comp_mask: u64,
        wc_flags: u64,
        flags: u64,
        buffer as "ext_mem_dmabuf.buffer": *mut u8,
        length as "ext_mem_dmabuf.length": u64,
        offset as "ext_mem_dmabuf.offset": u64,
        fd as "ext_mem_dmabuf.fd": i32,
        reserved as "ext_mem_dmabuf.reserved": [u8; 4],
    }
}

/// Calls a macro with each function of `libefa.so.1`: its version, its signature, and how it fails.
#[macro_export]
macro_rules! with_efadv {
    ($callback:ident) => {
        $callback! {
            "EFA_1.0" efadv_create_driver_qp(pd: ibv_pd, attr: *mut ibv_qp_init_attr, kind: u32) -> *mut ibv_qp, null;
            "EFA_1.1" efadv_create_qp_ex(context: ibv_context, attr: *mut ibv_qp_init_attr_ex, more: *mut efadv_qp_init_attr, size: u32) -> *mut ibv_qp, null;
            "EFA_1.1" efadv_query_ah(ah: ibv_ah, attr: *mut efadv_ah_attr, size: u32) -> c_int, errno;
            "EFA_1.1" efadv_query_device(context: ibv_context, attr: *mut efadv_device_attr, size: u32) -> c_int, errno;
            "EFA_1.2" efadv_cq_from_ibv_cq_ex(cq: ibv_cq_ex) -> *mut efadv_cq, null;
            "EFA_1.2" efadv_create_cq(context: ibv_context, attr: *mut ibv_cq_init_attr_ex, more: *mut efadv_cq_init_attr, size: u32) -> *mut ibv_cq_ex, null;
            "EFA_1.3" efadv_query_mr(mr: ibv_mr, attr: *mut efadv_mr_attr, size: u32) -> c_int, errno;
            "EFA_1.4" efadv_query_cq(cq: ibv_cq, attr: *mut efadv_cq_attr, size: u32) -> c_int, errno;
            "EFA_1.4" efadv_query_qp_wqs(qp: ibv_qp, sends: *mut efadv_wq_attr, receives: *mut efadv_wq_attr, size: u32) -> c_int, errno;
            "EFA_1.5" efadv_get_max_rq_depth(context: ibv_context, attr: *mut efadv_rq_depth_attr, size: u32) -> c_int, negative;
            "EFA_1.5" efadv_get_max_sq_depth(context: ibv_context, attr: *mut efadv_sq_depth_attr, size: u32) -> c_int, negative;
            "EFA_1.6" efadv_qp_from_ibv_qp_ex(qp: ibv_qp_ex) -> *mut efadv_qp, null;
            "EFA_1.7" efadv_create_comp_cntr(context: ibv_context, attr: *mut c_void, more: *mut c_void, size: u32) -> *mut c_void, null;
        }
    };
}
