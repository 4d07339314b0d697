//! Commands of the device and its ports.

wire_struct! {
    struct ib_uverbs_get_context {
        response: u64,
    }
    #[repr(align(8))]
    struct ib_uverbs_get_context_resp {
        async_fd: u32,
        num_comp_vectors: u32,
    }

    struct ib_uverbs_query_device {
        response: u64,
    }
    struct ib_uverbs_query_device_resp {
        fw_ver: u64,
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: i32,
        max_qp_wr: i32,
        device_cap_flags: u32,
        max_sge: i32,
        max_sge_rd: i32,
        max_cq: i32,
        max_cqe: i32,
        max_mr: i32,
        max_pd: i32,
        max_qp_rd_atom: i32,
        max_ee_rd_atom: i32,
        max_res_rd_atom: i32,
        max_qp_init_rd_atom: i32,
        max_ee_init_rd_atom: i32,
        atomic_cap: u32,
        max_ee: i32,
        max_rdd: i32,
        max_mw: i32,
        max_raw_ipv6_qp: i32,
        max_raw_ethy_qp: i32,
        max_mcast_grp: i32,
        max_mcast_qp_attach: i32,
        max_total_mcast_qp_attach: i32,
        max_ah: i32,
        max_fmr: i32,
        max_map_per_fmr: i32,
        max_srq: i32,
        max_srq_wr: i32,
        max_srq_sge: i32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        reserved: [u8; 4],
    }

    struct ib_uverbs_ex_query_device {
        comp_mask: u32,
        reserved: u32,
    }
    struct ib_uverbs_odp_caps {
        general_caps: u64,
        rc_odp_caps as "per_transport_caps.rc_odp_caps": u32,
        uc_odp_caps as "per_transport_caps.uc_odp_caps": u32,
        ud_odp_caps as "per_transport_caps.ud_odp_caps": u32,
        reserved: u32,
    }
    struct ib_uverbs_rss_caps {
        supported_qpts: u32,
        max_rwq_indirection_tables: u32,
        max_rwq_indirection_table_size: u32,
        reserved: u32,
    }
    struct ib_uverbs_tm_caps {
        max_rndv_hdr_size: u32,
        max_num_tags: u32,
        flags: u32,
        max_ops: u32,
        max_sge: u32,
        reserved: u32,
    }
    struct ib_uverbs_cq_moderation_caps {
        max_cq_moderation_count: u16,
        max_cq_moderation_period: u16,
        reserved: u32,
    }
    struct ib_uverbs_ex_query_device_resp {
        base: ib_uverbs_query_device_resp,
        comp_mask: u32,
        response_length: u32,
        odp_caps: ib_uverbs_odp_caps,
        timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        rss_caps: ib_uverbs_rss_caps,
        max_wq_type_rq: u32,
        raw_packet_caps: u32,
        tm_caps: ib_uverbs_tm_caps,
        cq_moderation_caps: ib_uverbs_cq_moderation_caps,
        max_dm_size: u64,
        xrc_odp_caps: u32,
        reserved: u32,
    }

    struct ib_uverbs_query_port {
        response: u64,
        port_num: u8,
        reserved: [u8; 7],
    }
    struct ib_uverbs_query_port_resp {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        gid_tbl_len: i32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        reserved: u8,
    }
}
