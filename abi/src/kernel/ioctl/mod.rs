//! `<rdma/rdma_user_ioctl_cmds.h>`, `<rdma/ib_user_ioctl_cmds.h>` and
//! `<rdma/ib_user_ioctl_verbs.h>`: objects, methods and attributes of `RDMA_VERBS_IOCTL`.

mod adapter;
mod device;
mod memory;
mod queues;

pub use self::{adapter::*, device::*, memory::*, queues::*};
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

    struct ib_uverbs_flow_action_esp {
        spi: u32,
        seq: u32,
        tfc_pad: u32,
        flags: u32,
        hard_limit_pkts: u64,
    }
}

c_struct! {
    struct ib_uverbs_flow_action_esp_encap {
        val_ptr: u64,
        next_ptr: u64,
        len: u16,
        filter_type as "type": u16,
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
        UVERBS_OBJECT_FLOW = 9,
        UVERBS_OBJECT_XRCD = 10,
        UVERBS_OBJECT_RWQ_IND_TBL = 11,
        UVERBS_OBJECT_WQ = 12,
        UVERBS_OBJECT_FLOW_ACTION = 13,
        UVERBS_OBJECT_DM = 14,
        UVERBS_OBJECT_COUNTERS = 15,
        UVERBS_OBJECT_ASYNC_EVENT = 16,
        UVERBS_OBJECT_DMAH = 17,
        UVERBS_OBJECT_DMABUF = 18,
        UVERBS_OBJECT_COMP_CNTR = 19,
    }
}
