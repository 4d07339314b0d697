//! Commands of work queues and their indirection tables.

wire_struct! {
    struct ib_uverbs_ex_create_wq {
        comp_mask: u32,
        wq_type: u32,
        user_handle: u64,
        pd_handle: u32,
        cq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        create_flags: u32,
        reserved: u32,
    }
    struct ib_uverbs_ex_create_wq_resp {
        comp_mask: u32,
        response_length: u32,
        wq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        wqn: u32,
    }
    struct ib_uverbs_ex_modify_wq {
        attr_mask: u32,
        wq_handle: u32,
        wq_state: u32,
        curr_wq_state: u32,
        flags: u32,
        flags_mask: u32,
    }
    struct ib_uverbs_ex_destroy_wq {
        comp_mask: u32,
        wq_handle: u32,
    }
    struct ib_uverbs_ex_destroy_wq_resp {
        comp_mask: u32,
        response_length: u32,
        events_reported: u32,
        reserved: u32,
    }

    struct ib_uverbs_ex_create_rwq_ind_table {
        comp_mask: u32,
        log_ind_tbl_size: u32,
    }
    struct ib_uverbs_ex_create_rwq_ind_table_resp {
        comp_mask: u32,
        response_length: u32,
        ind_tbl_handle: u32,
        ind_tbl_num: u32,
    }
    struct ib_uverbs_ex_destroy_rwq_ind_table {
        comp_mask: u32,
        ind_tbl_handle: u32,
    }
}
