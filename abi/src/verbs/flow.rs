//! Flow steering. A filter has the kernel's layout, so here it is only an array of its size.

use core::ffi::c_void;

use super::{ibv_context, ibv_counters};

c_enum! {
    enum ibv_flow_spec_type: u32 {
        IBV_FLOW_SPEC_ETH = 0x20,
        IBV_FLOW_SPEC_IPV4 = 0x30,
        IBV_FLOW_SPEC_IPV6 = 0x31,
        IBV_FLOW_SPEC_IPV4_EXT = 0x32,
        IBV_FLOW_SPEC_ESP = 0x34,
        IBV_FLOW_SPEC_TCP = 0x40,
        IBV_FLOW_SPEC_UDP = 0x41,
        IBV_FLOW_SPEC_VXLAN_TUNNEL = 0x50,
        IBV_FLOW_SPEC_GRE = 0x51,
        IBV_FLOW_SPEC_MPLS = 0x60,
        IBV_FLOW_SPEC_INNER = 0x100,
        IBV_FLOW_SPEC_ACTION_TAG = 0x1000,
        IBV_FLOW_SPEC_ACTION_DROP = 0x1001,
        IBV_FLOW_SPEC_ACTION_HANDLE = 0x1002,
        IBV_FLOW_SPEC_ACTION_COUNT = 0x1003,
    }
}

c_const! {
    u32 {
        IBV_FLOW_ACTION_ESP_MASK_ESN = 1,
    }
}

c_struct! {
    struct ibv_flow {
        comp_mask: u32,
        context: *mut ibv_context,
        handle: u32,
    }

    /// The specifications follow it.
    struct ibv_flow_attr {
        comp_mask: u32,
        flow_type as "type": u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        flags: u32,
    }

    struct ibv_flow_spec_eth {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u16; 8],
        mask: [u16; 8],
    }
    struct ibv_flow_spec_ipv4 {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u32; 2],
        mask: [u32; 2],
    }
    struct ibv_flow_spec_ipv4_ext {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u32; 3],
        mask: [u32; 3],
    }
    struct ibv_flow_spec_ipv6 {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u32; 10],
        mask: [u32; 10],
    }
    struct ibv_flow_spec_esp {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u32; 2],
        mask: [u32; 2],
    }
    struct ibv_flow_spec_tcp_udp {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u16; 2],
        mask: [u16; 2],
    }
    struct ibv_flow_spec_gre {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: [u32; 2],
        mask: [u32; 2],
    }
    struct ibv_flow_spec_mpls {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: u32,
        mask: u32,
    }
    struct ibv_flow_spec_tunnel {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        val: u32,
        mask: u32,
    }

    struct ibv_flow_spec_action_drop {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
    }
    struct ibv_flow_spec_action_tag {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        tag_id: u32,
    }
    struct ibv_flow_spec_action_handle {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        action: *mut ibv_flow_action,
    }
    struct ibv_flow_spec_counter_action {
        spec_type as "type": ibv_flow_spec_type,
        size: u16,
        counters: *mut ibv_counters,
    }

    struct ibv_flow_action {
        context: *mut ibv_context,
    }

    struct ibv_flow_action_esp_attr {
        esp_attr: *mut c_void,
        keymat_proto: u32,
        keymat_len: u16,
        keymat_ptr: *mut c_void,
        replay_proto: u32,
        replay_len: u16,
        replay_ptr: *mut c_void,
        esp_encap: *mut c_void,
        comp_mask: u32,
        esn: u32,
    }
}
