//! `<rdma/rdma_user_rxe.h>`: the rings and private data of software RoCE.

wire_struct! {
    /// Where to map a ring from the command descriptor.
    struct mminfo {
        offset: u64,
        size: u32,
        pad: u32,
    }
    struct rxe_create_ah_resp {
        ah_num: u32,
        reserved: u32,
    }
    /// Also the layout of `rxe_resize_cq_resp`.
    struct rxe_create_cq_resp {
        mi: mminfo,
    }
    struct rxe_create_qp_resp {
        rq_mi: mminfo,
        sq_mi: mminfo,
    }
    struct rxe_create_srq_resp {
        mi: mminfo,
        srq_num: u32,
        reserved: u32,
    }
    struct rxe_modify_srq_cmd {
        mmap_info_addr: u64,
    }

    /// The head of every ring. The entries follow.
    struct rxe_queue_buf {
        log2_elem_size: u32,
        index_mask: u32,
        pad_1: [u32; 30],
        producer_index: u32,
        pad_2: [u32; 31],
        consumer_index: u32,
        pad_3: [u32; 31],
    }

    /// SGEs or inline data follow.
    #[repr(align(8))]
    struct rxe_dma_info {
        length: u32,
        resid: u32,
        cur_sge: u32,
        num_sge: u32,
        sge_offset: u32,
        reserved: u32,
    }
    struct rxe_recv_wqe {
        wr_id: u64,
        reserved: u32,
        padding: u32,
        dma: rxe_dma_info,
    }

    struct rxe_send_wr {
        wr_id: u64,
        reserved: u32,
        opcode: u32,
        send_flags: u32,
        imm_data as "ex.imm_data": u32,
        /// A union of the `rxe_send_*` structs below.
        wr: [u64; 15],
    }
    struct rxe_send_wqe {
        wr: rxe_send_wr,
        status: u32,
        state: u32,
        iova: u64,
        mask: u32,
        first_psn: u32,
        last_psn: u32,
        ack_length: u32,
        ssn: u32,
        has_rd_atomic: u32,
        dma: rxe_dma_info,
    }

    struct rxe_send_rdma = "typeof(((struct rxe_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
        reserved: u32,
    }
    struct rxe_send_atomic = "typeof(((struct rxe_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
        reserved: u32,
    }
    struct rxe_send_ud = "typeof(((struct rxe_send_wr *)0)->wr.ud)" {
        remote_qpn: u32,
        remote_qkey: u32,
        pkey_index: u16,
        reserved: u16,
        ah_num: u32,
        pad: [u32; 4],
        av: [u64; 11],
    }
    struct rxe_send_mw = "typeof(((struct rxe_send_wr *)0)->wr.mw)" {
        addr: u64,
        length: u64,
        mr_lkey: u32,
        mw_rkey: u32,
        rkey: u32,
        access: u32,
    }
}

c_struct! {
    struct rxe_send_flush = "typeof(((struct rxe_send_wr *)0)->wr.flush)" {
        remote_addr: u64,
        length: u32,
        rkey: u32,
        placement as "type": u8,
        level: u8,
    }
}
