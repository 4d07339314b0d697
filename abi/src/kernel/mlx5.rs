//! The private data of the mlx5 driver, from `<rdma/mlx5-abi.h>` and `<rdma/mlx5_user_ioctl_cmds.h>`.

c_const! {
    u64 {
        MLX5_LIB_CAP_4K_UAR = 1 << 0,
        MLX5_LIB_CAP_DYN_UAR = 1 << 1,
        MLX5_IB_MMAP_CORE_CLOCK = 5,
        MLX5_IB_MMAP_CLOCK_INFO = 7,
        MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF = 0,
        MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC = 1,
    }
    u32 {
        MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET = 1 << 0,
        MLX5_IB_CLOCK_INFO_KERNEL_UPDATING = 1,
        MLX5_QP_FLAG_SCATTER_CQE = 1 << 1,
        MLX5_QP_FLAG_UAR_PAGE_INDEX = 1 << 10,
    }
    u16 {
        MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX = 1 << 1,
        MLX5_IB_OBJECT_UAR = 0x1008,
        MLX5_IB_METHOD_UAR_OBJ_ALLOC = 0x1000,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE = 0x1000,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE = 0x1001,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET = 0x1002,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH = 0x1003,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID = 0x1004,
    }
}

wire_struct! {
    struct mlx5_ib_alloc_ucontext_req_v2 {
        total_num_bfregs: u32,
        num_low_latency_bfregs: u32,
        flags: u32,
        comp_mask: u32,
        max_cqe_version: u8,
        reserved0: u8,
        reserved1: u16,
        reserved2: u32,
        lib_caps: u64,
    }

    struct mlx5_ib_alloc_ucontext_resp {
        qp_tab_size: u32,
        bf_reg_size: u32,
        tot_bfregs: u32,
        cache_line_size: u32,
        max_sq_desc_sz: u16,
        max_rq_desc_sz: u16,
        max_send_wqebb: u32,
        max_recv_wr: u32,
        max_srq_recv_wr: u32,
        num_ports: u16,
        flow_action_flags: u16,
        comp_mask: u32,
        response_length: u32,
        cqe_version: u8,
        cmds_supp_uhw: u8,
        eth_min_inline: u8,
        clock_info_versions: u8,
        hca_core_clock_offset: u64,
        log_uar_size: u32,
        num_uars_per_page: u32,
        num_dyn_bfregs: u32,
        dump_fill_mkey: u32,
    }

    struct mlx5_ib_alloc_pd_resp {
        pdn: u32,
    }

    struct mlx5_ib_create_cq {
        buf_addr: u64,
        db_addr: u64,
        cqe_size: u32,
        cqe_comp_en: u8,
        cqe_comp_res_format: u8,
        flags: u16,
        uar_page_index: u16,
        reserved0: u16,
        reserved1: u32,
    }

    struct mlx5_ib_create_cq_resp {
        cqn: u32,
        reserved: u32,
    }

    struct mlx5_ib_resize_cq {
        buf_addr: u64,
        cqe_size: u16,
        reserved0: u16,
        reserved1: u32,
    }

    struct mlx5_ib_create_srq {
        buf_addr: u64,
        db_addr: u64,
        flags: u32,
        reserved0: u32,
        uidx: u32,
        reserved1: u32,
    }

    struct mlx5_ib_create_srq_resp {
        srqn: u32,
        reserved: u32,
    }

    struct mlx5_ib_create_qp {
        buf_addr: u64,
        db_addr: u64,
        sq_wqe_count: u32,
        rq_wqe_count: u32,
        rq_wqe_shift: u32,
        flags: u32,
        uidx: u32,
        bfreg_index: u32,
        sq_buf_addr: u64,
        ece_options: u32,
        log_num_concurent as "dci_streams.log_num_concurent": u8,
        log_num_errored as "dci_streams.log_num_errored": u8,
        reserved: u16,
    }

    struct mlx5_ib_create_qp_resp {
        bfreg_index: u32,
        ece_options: u32,
        comp_mask: u32,
        tirn: u32,
        tisn: u32,
        rqn: u32,
        sqn: u32,
        reserved1: u32,
        tir_icm_addr: u64,
    }

    struct mlx5_ib_create_ah_resp {
        response_length: u32,
        dmac: [u8; 6],
        reserved: [u8; 6],
    }

    struct mlx5_ib_clock_info {
        sign: u32,
        resv: u32,
        nsec: u64,
        cycles: u64,
        frac: u64,
        mult: u32,
        shift: u32,
        mask: u64,
        overflow_period: u64,
    }
}
