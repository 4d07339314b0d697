//! The commands of the `rdma_cm` device, from `<rdma/rdma_user_cm.h>`.

use super::write::ib_uverbs_ah_attr;
use crate::rdmacm::Storage;

c_const! {
    u32 {
        RDMA_USER_CM_CMD_CREATE_ID = 0,
        RDMA_USER_CM_CMD_DESTROY_ID = 1,
        RDMA_USER_CM_CMD_RESOLVE_ROUTE = 4,
        RDMA_USER_CM_CMD_CONNECT = 6,
        RDMA_USER_CM_CMD_LISTEN = 7,
        RDMA_USER_CM_CMD_ACCEPT = 8,
        RDMA_USER_CM_CMD_REJECT = 9,
        RDMA_USER_CM_CMD_DISCONNECT = 10,
        RDMA_USER_CM_CMD_INIT_QP_ATTR = 11,
        RDMA_USER_CM_CMD_GET_EVENT = 12,
        RDMA_USER_CM_CMD_SET_OPTION = 14,
        RDMA_USER_CM_CMD_NOTIFY = 15,
        RDMA_USER_CM_CMD_LEAVE_MCAST = 17,
        RDMA_USER_CM_CMD_MIGRATE_ID = 18,
        RDMA_USER_CM_CMD_QUERY = 19,
        RDMA_USER_CM_CMD_BIND = 20,
        RDMA_USER_CM_CMD_RESOLVE_ADDR = 21,
        RDMA_USER_CM_CMD_JOIN_MCAST = 22,
        RDMA_USER_CM_CMD_RESOLVE_IB_SERVICE = 23,
        RDMA_USER_CM_CMD_WRITE_CM_EVENT = 24,
        RDMA_USER_CM_QUERY_ADDR = 0,
        RDMA_USER_CM_QUERY_PATH = 1,
        RDMA_USER_CM_QUERY_GID = 2,
        RDMA_USER_CM_QUERY_IB_SERVICE = 3,
        RDMA_USER_CM_IB_SERVICE_FLAG_ID = 1 << 0,
        RDMA_USER_CM_IB_SERVICE_FLAG_NAME = 1 << 1,
    }
}

/// The bytes of a `rdma_ucm_conn_param`, a `rdma_ucm_ud_param` or a number.
pub type EventParam = [u8; 304];

wire_struct! {
    struct rdma_ucm_cmd_hdr {
        cmd: u32,
        input as "in": u16,
        out: u16,
    }

    struct rdma_ucm_create_id {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }
    /// Also leaves a multicast group.
    struct rdma_ucm_destroy_id {
        response: u64,
        id: u32,
        reserved: u32,
    }
    struct rdma_ucm_migrate_id {
        response: u64,
        id: u32,
        fd: i32,
    }
    struct rdma_ucm_set_option {
        optval: u64,
        id: u32,
        level: i32,
        optname: i32,
        optlen: u32,
    }

    struct rdma_ucm_bind {
        id: u32,
        addr_size: u16,
        reserved: u16,
        addr: Storage,
    }
    struct rdma_ucm_resolve_addr {
        id: u32,
        timeout_ms: u32,
        src_size: u16,
        dst_size: u16,
        reserved: u32,
        src_addr: Storage,
        dst_addr: Storage,
    }
    struct rdma_ucm_resolve_route {
        id: u32,
        timeout_ms: u32,
    }
    struct rdma_ucm_resolve_ib_service {
        id: u32,
        reserved: u32,
        service_id as "ibs.service_id": u64,
        service_name as "ibs.service_name": [u8; 64],
        flags as "ibs.flags": u32,
        unused as "ibs.reserved": u32,
    }

    struct rdma_ucm_query {
        response: u64,
        id: u32,
        option: u32,
    }
    struct rdma_ucm_query_addr_resp {
        node_guid: u64,
        port_num: u8,
        reserved: u8,
        pkey: u16,
        src_size: u16,
        dst_size: u16,
        src_addr: Storage,
        dst_addr: Storage,
        ibdev_index: u32,
        reserved1: u32,
    }
    struct ib_user_service_rec {
        id: u64,
        gid: [u8; 16],
        pkey: u16,
        reserved: [u8; 2],
        lease: u32,
        key: [u8; 16],
        name: [u8; 64],
        data_8: [u8; 16],
        data_16: [u16; 8],
        data_32: [u32; 4],
        data_64: [u64; 2],
    }

    struct rdma_ucm_conn_param {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; 256],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }
    struct rdma_ucm_ud_param {
        qp_num: u32,
        qkey: u32,
        ah_attr: ib_uverbs_ah_attr,
        private_data: [u8; 256],
        private_data_len: u8,
        reserved: [u8; 7],
    }
    #[derive(PartialEq, Eq)]
    struct rdma_ucm_ece {
        vendor_id: u32,
        attr_mod: u32,
    }

    struct rdma_ucm_listen {
        id: u32,
        backlog: i32,
    }
    struct rdma_ucm_connect {
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }
    struct rdma_ucm_accept {
        uid: u64,
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }
    struct rdma_ucm_reject {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; 256],
    }
    struct rdma_ucm_disconnect {
        id: u32,
    }
    struct rdma_ucm_init_qp_attr {
        response: u64,
        id: u32,
        qp_state: u32,
    }
    struct rdma_ucm_notify {
        id: u32,
        event: u32,
    }
    struct rdma_ucm_join_mcast {
        response: u64,
        uid: u64,
        id: u32,
        addr_size: u16,
        join_flags: u16,
        addr: Storage,
    }

    struct rdma_ucm_get_event {
        response: u64,
    }
    struct rdma_ucm_event_resp {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: EventParam,
        reserved: u32,
        ece: rdma_ucm_ece,
    }
    #[repr(align(8))]
    struct rdma_ucm_write_cm_event {
        id: u32,
        reserved: u32,
        event: u32,
        status: i32,
        param: EventParam,
    }
}
