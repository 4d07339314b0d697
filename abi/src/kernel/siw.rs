//! `<rdma/siw-abi.h>`: the rings and private data of software iWARP.

use crate::verbs::ibv_sge;

c_const! {
    usize {
        SIW_MAX_SGE = 6,
        SIW_MAX_INLINE = 80,
    }
    u8 {
        SIW_OP_WRITE = 0,
        SIW_OP_READ = 1,
        SIW_OP_READ_LOCAL_INV = 2,
        SIW_OP_SEND = 3,
        SIW_OP_SEND_WITH_IMM = 4,
        SIW_OP_SEND_REMOTE_INV = 5,
        SIW_OP_FETCH_AND_ADD = 6,
        SIW_OP_COMP_AND_SWAP = 7,
        SIW_OP_RECEIVE = 8,
    }
    u16 {
        SIW_WQE_VALID = 1,
        SIW_WQE_INLINE = 2,
        SIW_WQE_SIGNALLED = 4,
        SIW_WQE_SOLICITED = 8,
        SIW_WQE_READ_FENCE = 16,
        SIW_WQE_REM_INVAL = 32,
    }
    u32 {
        SIW_NOTIFY_SOLICITED = 1,
        SIW_NOTIFY_NEXT_COMPLETION = 2,
    }
    u16 {
        SIW_WC_SUCCESS = 0,
        SIW_WC_LOC_LEN_ERR = 1,
        SIW_WC_LOC_PROT_ERR = 2,
        SIW_WC_LOC_QP_OP_ERR = 3,
        SIW_WC_WR_FLUSH_ERR = 4,
        SIW_WC_BAD_RESP_ERR = 5,
        SIW_WC_LOC_ACCESS_ERR = 6,
        SIW_WC_REM_ACCESS_ERR = 7,
        SIW_WC_REM_INV_REQ_ERR = 8,
    }
}

wire_struct! {
    struct siw_uresp_alloc_ctx {
        dev_id: u32,
        pad: u32,
    }
    struct siw_ureq_reg_mr {
        stag_key: u8,
        reserved: [u8; 3],
        pad: u32,
    }
    struct siw_uresp_reg_mr {
        stag: u32,
        pad: u32,
    }
    struct siw_uresp_create_cq {
        cq_id: u32,
        num_cqe: u32,
        cq_key: u64,
    }
    struct siw_uresp_create_qp {
        qp_id: u32,
        num_sqe: u32,
        num_rqe: u32,
        pad: u32,
        sq_key: u64,
        rq_key: u64,
    }
    struct siw_uresp_create_srq {
        num_rqe: u32,
        pad: u32,
        srq_key: u64,
    }

    struct siw_sqe {
        id: u64,
        flags: u16,
        num_sge: u8,
        opcode: u8,
        rkey: u32,
        raddr: u64,
        sge: [ibv_sge; SIW_MAX_SGE],
    }
    struct siw_rqe {
        id: u64,
        flags: u16,
        num_sge: u8,
        opcode: u8,
        unused: u32,
        sge: [ibv_sge; SIW_MAX_SGE],
    }
    struct siw_cqe {
        id: u64,
        flags: u8,
        opcode: u8,
        status: u16,
        bytes: u32,
        /// Shares its place with the 32 bits of `inval_stag`.
        imm_data: u64,
        qp_id: u64,
    }
    /// Follows the last entry of a CQ.
    struct siw_cq_ctrl {
        flags: u32,
        pad: u32,
    }
}
