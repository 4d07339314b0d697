//! `<rdma/rdma_user_ioctl_cmds.h>`, `<rdma/ib_user_ioctl_cmds.h>` and
//! `<rdma/ib_user_ioctl_verbs.h>`: objects, methods and attributes of `RDMA_VERBS_IOCTL`.

use super::write::ib_uverbs_query_port_resp;

wire_struct! {
    struct ib_uverbs_ioctl_hdr {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: rdma_driver_id,
        reserved2: u32,
    }

    struct ib_uverbs_attr {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        data: u64,
    }

    struct ib_uverbs_query_port_resp_ex {
        legacy_resp: ib_uverbs_query_port_resp,
        port_cap_flags2: u16,
        reserved: [u8; 2],
        active_speed_ex: u32,
    }
}

c_enum! {
    enum rdma_driver_id: u32 {
        RDMA_DRIVER_UNKNOWN = 0,
        RDMA_DRIVER_MLX5 = 1,
        RDMA_DRIVER_MLX4 = 2,
        RDMA_DRIVER_CXGB3 = 3,
        RDMA_DRIVER_CXGB4 = 4,
        RDMA_DRIVER_MTHCA = 5,
        RDMA_DRIVER_BNXT_RE = 6,
        RDMA_DRIVER_OCRDMA = 7,
        RDMA_DRIVER_NES = 8,
        RDMA_DRIVER_IRDMA = 9,
        RDMA_DRIVER_VMW_PVRDMA = 10,
        RDMA_DRIVER_QEDR = 11,
        RDMA_DRIVER_HNS = 12,
        RDMA_DRIVER_USNIC = 13,
        RDMA_DRIVER_RXE = 14,
        RDMA_DRIVER_HFI1 = 15,
        RDMA_DRIVER_QIB = 16,
        RDMA_DRIVER_EFA = 17,
        RDMA_DRIVER_SIW = 18,
        RDMA_DRIVER_ERDMA = 19,
        RDMA_DRIVER_MANA = 20,
        RDMA_DRIVER_IONIC = 21,
    }
}

c_const! {
    u32 {
        RDMA_VERBS_IOCTL = 0xc018_1b01,
        IB_UVERBS_QP_CREATE_SQ_SIG_ALL = 1 << 12,
    }
    u64 {
        IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS = 1,
    }
    u16 {
        UVERBS_ATTR_F_MANDATORY = 1,
        UVERBS_ATTR_UHW_IN = 0x1000,
        UVERBS_ATTR_UHW_OUT = 0x1001,
    }
    u16 {
        UVERBS_OBJECT_DEVICE = 0,
        UVERBS_OBJECT_PD = 1,
        UVERBS_OBJECT_CQ = 3,
        UVERBS_OBJECT_QP = 4,
        UVERBS_OBJECT_SRQ = 5,
        UVERBS_OBJECT_AH = 6,
        UVERBS_OBJECT_MR = 7,
        UVERBS_OBJECT_MW = 8,
        UVERBS_OBJECT_ASYNC_EVENT = 16,
    }

    // The device.
    u16 {
        UVERBS_METHOD_INVOKE_WRITE = 0,
        UVERBS_ATTR_CORE_IN = 0,
        UVERBS_ATTR_CORE_OUT = 1,
        UVERBS_ATTR_WRITE_CMD = 2,
        UVERBS_METHOD_QUERY_PORT = 2,
        UVERBS_ATTR_QUERY_PORT_PORT_NUM = 0,
        UVERBS_ATTR_QUERY_PORT_RESP = 1,
        UVERBS_METHOD_GET_CONTEXT = 3,
        UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS = 0,
        UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT = 1,
        UVERBS_METHOD_QUERY_GID_TABLE = 5,
        UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE = 0,
        UVERBS_ATTR_QUERY_GID_TABLE_FLAGS = 1,
        UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES = 2,
        UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES = 3,
        UVERBS_METHOD_QUERY_GID_ENTRY = 6,
        UVERBS_ATTR_QUERY_GID_ENTRY_PORT = 0,
        UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX = 1,
        UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS = 2,
        UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY = 3,
        UVERBS_METHOD_QUERY_PORT_SPEED = 7,
        UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM = 0,
        UVERBS_ATTR_QUERY_PORT_SPEED_RESP = 1,
        UVERBS_METHOD_ASYNC_EVENT_ALLOC = 0,
        UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE = 0,
    }

    // Protection domains, address handles and memory.
    u16 {
        UVERBS_METHOD_PD_DESTROY = 0,
        UVERBS_ATTR_DESTROY_PD_HANDLE = 0,
        UVERBS_METHOD_AH_DESTROY = 0,
        UVERBS_ATTR_DESTROY_AH_HANDLE = 0,
        UVERBS_METHOD_MW_DESTROY = 0,
        UVERBS_ATTR_DESTROY_MW_HANDLE = 0,
        UVERBS_METHOD_MR_DESTROY = 1,
        UVERBS_ATTR_DESTROY_MR_HANDLE = 0,
        UVERBS_METHOD_ADVISE_MR = 2,
        UVERBS_ATTR_ADVISE_MR_PD_HANDLE = 0,
        UVERBS_ATTR_ADVISE_MR_ADVICE = 1,
        UVERBS_ATTR_ADVISE_MR_FLAGS = 2,
        UVERBS_ATTR_ADVISE_MR_SGE_LIST = 3,
        UVERBS_METHOD_REG_DMABUF_MR = 4,
    }
    u16 {
        UVERBS_ATTR_REG_DMABUF_MR_HANDLE = 0,
        UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE = 1,
        UVERBS_ATTR_REG_DMABUF_MR_OFFSET = 2,
        UVERBS_ATTR_REG_DMABUF_MR_LENGTH = 3,
        UVERBS_ATTR_REG_DMABUF_MR_IOVA = 4,
        UVERBS_ATTR_REG_DMABUF_MR_FD = 5,
        UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS = 6,
        UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY = 7,
        UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY = 8,
    }

    // Completion queues.
    u16 {
        UVERBS_METHOD_CQ_CREATE = 0,
        UVERBS_METHOD_CQ_DESTROY = 1,
        UVERBS_ATTR_DESTROY_CQ_HANDLE = 0,
        UVERBS_ATTR_DESTROY_CQ_RESP = 1,
    }
    u16 {
        UVERBS_ATTR_CREATE_CQ_HANDLE = 0,
        UVERBS_ATTR_CREATE_CQ_CQE = 1,
        UVERBS_ATTR_CREATE_CQ_USER_HANDLE = 2,
        UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL = 3,
        UVERBS_ATTR_CREATE_CQ_COMP_VECTOR = 4,
        UVERBS_ATTR_CREATE_CQ_FLAGS = 5,
        UVERBS_ATTR_CREATE_CQ_RESP_CQE = 6,
        UVERBS_ATTR_CREATE_CQ_EVENT_FD = 7,
    }

    // Queue pairs.
    u16 {
        UVERBS_METHOD_QP_CREATE = 0,
        UVERBS_METHOD_QP_DESTROY = 1,
        UVERBS_ATTR_DESTROY_QP_HANDLE = 0,
        UVERBS_ATTR_DESTROY_QP_RESP = 1,
    }
    u16 {
        UVERBS_ATTR_CREATE_QP_HANDLE = 0,
        UVERBS_ATTR_CREATE_QP_PD_HANDLE = 2,
        UVERBS_ATTR_CREATE_QP_SRQ_HANDLE = 3,
        UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE = 4,
        UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE = 5,
        UVERBS_ATTR_CREATE_QP_USER_HANDLE = 7,
        UVERBS_ATTR_CREATE_QP_CAP = 8,
        UVERBS_ATTR_CREATE_QP_TYPE = 9,
        UVERBS_ATTR_CREATE_QP_FLAGS = 10,
        UVERBS_ATTR_CREATE_QP_EVENT_FD = 12,
        UVERBS_ATTR_CREATE_QP_RESP_CAP = 13,
        UVERBS_ATTR_CREATE_QP_RESP_QP_NUM = 14,
    }

    // Shared receive queues.
    u16 {
        UVERBS_METHOD_SRQ_CREATE = 0,
        UVERBS_METHOD_SRQ_DESTROY = 1,
        UVERBS_ATTR_DESTROY_SRQ_HANDLE = 0,
        UVERBS_ATTR_DESTROY_SRQ_RESP = 1,
    }
    u16 {
        UVERBS_ATTR_CREATE_SRQ_HANDLE = 0,
        UVERBS_ATTR_CREATE_SRQ_PD_HANDLE = 1,
        UVERBS_ATTR_CREATE_SRQ_USER_HANDLE = 4,
        UVERBS_ATTR_CREATE_SRQ_MAX_WR = 5,
        UVERBS_ATTR_CREATE_SRQ_MAX_SGE = 6,
        UVERBS_ATTR_CREATE_SRQ_LIMIT = 7,
        UVERBS_ATTR_CREATE_SRQ_TYPE = 9,
        UVERBS_ATTR_CREATE_SRQ_EVENT_FD = 10,
        UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR = 11,
        UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE = 12,
    }
}
