//! Commands of flows. The specifications follow the command, each after a header.

wire_struct! {
    #[repr(align(8))]
    struct ib_uverbs_create_flow {
        comp_mask: u32,
        qp_handle: u32,
        flow_type as "flow_attr.type": u32,
        size as "flow_attr.size": u16,
        priority as "flow_attr.priority": u16,
        num_of_specs as "flow_attr.num_of_specs": u8,
        reserved as "flow_attr.reserved": [u8; 2],
        port as "flow_attr.port": u8,
        flags as "flow_attr.flags": u32,
    }
    #[repr(align(8))]
    struct ib_uverbs_flow_spec_hdr {
        spec_type as "type": u32,
        size: u16,
        reserved: u16,
    }
    struct ib_uverbs_create_flow_resp {
        comp_mask: u32,
        flow_handle: u32,
    }
    struct ib_uverbs_destroy_flow {
        comp_mask: u32,
        flow_handle: u32,
    }
}
