//! The private data of the efa driver, from `<rdma/efa-abi.h>`.

c_const! {
    u32 {
        EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH = 1 << 0,
        EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR = 1 << 1,
        EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE = 1 << 0,
        EFA_USER_CMDS_SUPP_UDATA_CREATE_AH = 1 << 1,
        EFA_CREATE_CQ_RESP_DB_OFF = 1 << 0,
        EFA_QUERY_DEVICE_CAPS_RDMA_READ = 1 << 0,
        EFA_QUERY_DEVICE_CAPS_RNR_RETRY = 1 << 1,
        EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS = 1 << 2,
        EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID = 1 << 3,
        EFA_QUERY_DEVICE_CAPS_RDMA_WRITE = 1 << 5,
        EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV = 1 << 6,
    }
    u16 {
        EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV = 1 << 0,
        EFA_IB_METHOD_MR_QUERY = 0x1000,
        EFA_IB_ATTR_QUERY_MR_HANDLE = 0x1000,
        EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY = 0x1001,
        EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID = 0x1002,
        EFA_IB_ATTR_QUERY_MR_RESP_RDMA_READ_IC_ID = 0x1003,
        EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID = 0x1004,
    }
    u8 {
        EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL = 1 << 0,
        EFA_CREATE_CQ_WITH_SGID = 1 << 1,
    }
}

wire_struct! {
    struct efa_ibv_alloc_ucontext_cmd {
        supported_caps: u32,
        reserved_20: [u8; 4],
    }

    struct efa_ibv_alloc_ucontext_resp {
        comp_mask: u32,
        cmds_supp_udata_mask: u32,
        sub_cqs_per_cq: u16,
        inline_buf_size: u16,
        max_llq_size: u32,
        max_tx_batch: u16,
        min_sq_wr: u16,
        inline_buf_size_ex: u16,
        reserved_b0: [u8; 2],
    }

    struct efa_ibv_ex_query_device_resp {
        comp_mask: u32,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        max_rdma_size: u32,
        device_caps: u32,
    }

    struct efa_ibv_alloc_pd_resp {
        comp_mask: u32,
        pdn: u16,
        reserved_30: [u8; 2],
    }

    struct efa_ibv_create_cq {
        comp_mask: u32,
        cq_entry_size: u32,
        num_sub_cqs: u16,
        flags: u8,
        reserved_58: [u8; 5],
    }

    struct efa_ibv_create_cq_resp {
        comp_mask: u32,
        reserved_20: [u8; 4],
        q_mmap_key: u64,
        q_mmap_size: u64,
        cq_idx: u16,
        reserved_d0: [u8; 2],
        db_off: u32,
        db_mmap_key: u64,
    }

    struct efa_ibv_create_qp {
        comp_mask: u32,
        rq_ring_size: u32,
        sq_ring_size: u32,
        driver_qp_type: u32,
        flags: u16,
        sl: u8,
        reserved_98: [u8; 5],
    }

    struct efa_ibv_create_qp_resp {
        comp_mask: u32,
        rq_db_offset: u32,
        sq_db_offset: u32,
        llq_desc_offset: u32,
        rq_mmap_key: u64,
        rq_mmap_size: u64,
        rq_db_mmap_key: u64,
        sq_db_mmap_key: u64,
        llq_desc_mmap_key: u64,
        send_sub_cq_idx: u16,
        recv_sub_cq_idx: u16,
        reserved_1e0: [u8; 4],
    }

    struct efa_ibv_create_ah_resp {
        comp_mask: u32,
        efa_address_handle: u16,
        reserved_30: [u8; 2],
    }
}
