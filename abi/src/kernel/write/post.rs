//! Commands that post work requests. The requests follow the command, then all their SGEs.

wire_struct! {
    /// Also the layout of `ib_uverbs_post_recv` and `ib_uverbs_post_srq_recv`.
    struct ib_uverbs_post_send {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }
    struct ib_uverbs_post_send_resp {
        bad_wr: u32,
    }

    struct ib_uverbs_send_wr {
        wr_id: u64,
        num_sge: u32,
        opcode: u32,
        send_flags: u32,
        imm_data as "ex.imm_data": u32,
        /// A union of the three structs below.
        wr: [u64; 4],
    }
    struct ib_uverbs_send_rdma = "typeof(((struct ib_uverbs_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
        reserved: u32,
    }
    struct ib_uverbs_send_atomic = "typeof(((struct ib_uverbs_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
        reserved: u32,
    }
    struct ib_uverbs_send_ud = "typeof(((struct ib_uverbs_send_wr *)0)->wr.ud)" {
        ah: u32,
        remote_qpn: u32,
        remote_qkey: u32,
        reserved: u32,
    }

    struct ib_uverbs_recv_wr {
        wr_id: u64,
        num_sge: u32,
        reserved: u32,
    }
}
