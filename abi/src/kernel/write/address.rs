//! Commands of address handles and multicast groups, and the records that librdmacm converts.

wire_struct! {
    struct ib_uverbs_global_route {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }
    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    struct ib_uverbs_create_ah {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        reserved: u32,
        attr: ib_uverbs_ah_attr,
    }
    struct ib_uverbs_create_ah_resp {
        ah_handle: u32,
    }
    struct ib_uverbs_destroy_ah {
        ah_handle: u32,
    }

    /// Also the layout of `ib_uverbs_detach_mcast`.
    #[repr(align(8))]
    struct ib_uverbs_attach_mcast {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }

    struct ib_user_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: i32,
        flow_label: u32,
        reversible: i32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }
}
