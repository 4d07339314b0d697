//! Commands of completion queues and channels.

wire_struct! {
    struct ib_uverbs_create_comp_channel {
        response: u64,
    }
    struct ib_uverbs_create_comp_channel_resp {
        fd: i32,
    }

    struct ib_uverbs_create_cq {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }
    #[repr(align(8))]
    struct ib_uverbs_create_cq_resp {
        cq_handle: u32,
        cqe: u32,
    }
    struct ib_uverbs_ex_create_cq {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        comp_mask: u32,
        flags: u32,
        reserved: u32,
    }
    #[repr(align(8))]
    struct ib_uverbs_ex_create_cq_resp {
        base: ib_uverbs_create_cq_resp,
        comp_mask: u32,
        response_length: u32,
    }

    struct ib_uverbs_resize_cq {
        response: u64,
        cq_handle: u32,
        cqe: u32,
    }
    #[repr(align(8))]
    struct ib_uverbs_resize_cq_resp {
        cqe: u32,
        reserved: u32,
    }
    struct ib_uverbs_ex_modify_cq {
        cq_handle: u32,
        attr_mask: u32,
        cq_count as "attr.cq_count": u16,
        cq_period as "attr.cq_period": u16,
        reserved: u32,
    }
    struct ib_uverbs_req_notify_cq {
        cq_handle: u32,
        solicited_only: u32,
    }

    struct ib_uverbs_poll_cq {
        response: u64,
        cq_handle: u32,
        ne: u32,
    }
    #[repr(align(8))]
    struct ib_uverbs_poll_cq_resp {
        count: u32,
        reserved: u32,
    }
    struct ib_uverbs_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data as "ex.imm_data": u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u8,
        reserved: u8,
    }

    struct ib_uverbs_destroy_cq {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }
    struct ib_uverbs_destroy_cq_resp {
        comp_events_reported: u32,
        async_events_reported: u32,
    }
}
