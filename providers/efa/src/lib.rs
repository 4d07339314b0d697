//! AWS's Elastic Fabric Adapter: the kernel's `efa`, and the adapter's queues.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! The kernel maps every queue into this process, and a send queue is the adapter's own memory. Posting
//! and polling make no system call. **This code has run only on emulated adapters.**

#![allow(unsafe_code, reason = "nearly every file writes or reads what the adapter shares")]

mod cq;
mod cqe;
mod direct;
mod doorbell;
mod ids;
mod provider;
mod qp;
mod recv;
mod send;

use std::{collections::HashMap, ops::RangeInclusive, sync::Mutex};

use ibvrs_abi::{
    kernel::{
        efa::*,
        ioctl::{RDMA_DRIVER_EFA, rdma_driver_id},
    },
    verbs::*,
};
use ibvrs_core::{Errno, Error, Result, c_text};
use ibvrs_uverbs::{Amendments, Context, Node, Udata, refused};

/// An open EFA device.
pub struct Efa {
    context: Context<Limits>,
    /// For each QP number, how often it has been given out or reset.
    generations: Mutex<HashMap<u32, u16>>,
}

/// What the driver says of the adapter.
struct Limits {
    queues: efa_ibv_alloc_ucontext_resp,
    device: efa_ibv_ex_query_device_resp,
    rdma_sges: u32,
}

impl Efa {
    /// The kernel's id of the driver.
    pub const DRIVER: rdma_driver_id = RDMA_DRIVER_EFA;
    /// The versions of its private data.
    pub const ABI: RangeInclusive<u64> = 1..=1;

    /// Opens `node` and makes a context on it.
    pub fn open(node: &Node) -> Result<Self> {
        let supported_caps =
            EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH | EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR;
        let request = efa_ibv_alloc_ucontext_cmd { supported_caps, ..Default::default() };
        let (mut queues, mut device): (efa_ibv_alloc_ucontext_resp, _) = Default::default();
        let context = Context::open(node, Self::DRIVER, Udata::new(&request, &mut queues))?;
        let needed = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH;
        if queues.cmds_supp_udata_mask & needed != needed || queues.sub_cqs_per_cq == 0 {
            return Err(Error::new(Errno::EOPNOTSUPP, "the kernel's efa driver is too old"));
        }
        queues.inline_buf_size_ex =
            queues.inline_buf_size_ex.max(queues.inline_buf_size).min(send::WIDE_INLINE);
        let (attr, _) =
            context.uverbs.query_device_with(true, Udata::reply(&mut device)).map_err(refused)?;
        let limits = Limits {
            queues,
            device,
            rdma_sges: attr.orig_attr.max_sge_rd.clamp(0, 1).cast_unsigned(),
        };
        Ok(Self { context: context.with(limits), generations: Mutex::default() })
    }

    fn limits(&self) -> &Limits {
        &self.context.driver
    }

    /// Whether the adapter has this one of the `EFA_QUERY_DEVICE_CAPS_*`.
    fn can(&self, capability: u32) -> bool {
        self.limits().device.device_caps & capability != 0
    }
}

impl Amendments for Limits {
    fn amend(&self, attr: &mut ibv_device_attr_ex, firmware: u64) {
        let ([a, b, c, d, ..], attr) = (firmware.to_le_bytes(), &mut attr.orig_attr);
        attr.fw_ver = c_text(format!("{a}.{b}.{c}.{d}").as_bytes());
        attr.max_qp_wr =
            attr.max_qp_wr.min((self.queues.max_llq_size / send::BLOCK as u32).cast_signed());
    }
}
