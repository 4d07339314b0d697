//! Commands of XRC domains, and of the queues that they hold.

wire_struct! {
    struct ib_uverbs_open_xrcd {
        response: u64,
        fd: i32,
        oflags: i32,
    }
    struct ib_uverbs_open_xrcd_resp {
        xrcd_handle: u32,
    }
    struct ib_uverbs_close_xrcd {
        xrcd_handle: u32,
    }

    struct ib_uverbs_open_qp {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        qpn: u32,
        qp_type: u8,
        reserved: [u8; 7],
    }
    struct ib_uverbs_create_xsrq {
        response: u64,
        user_handle: u64,
        srq_type: u32,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        max_num_tags: u32,
        xrcd_handle: u32,
        cq_handle: u32,
    }
}
