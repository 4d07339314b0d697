//! NVIDIA's ConnectX-4 and later: the kernel's `mlx5_ib`, and the adapter's queues.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! The queues are this process's memory, which the adapter reads and writes. Posting and polling make no
//! system call. **This code has run only on emulated adapters.**

#![allow(unsafe_code, reason = "nearly every file writes or reads what the adapter shares")]

mod address;
mod clock;
mod cq;
mod cqe;
mod doorbell;
mod memory;
mod provider;
mod qp;
mod recv;
mod scatter;
mod send;
mod srq;
mod wqe;

use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex},
};

use ibvrs_abi::{
    kernel::{
        ioctl::{RDMA_DRIVER_MLX5, rdma_driver_id},
        mlx5::*,
    },
    verbs::*,
};
use ibvrs_core::{Errno, Error, Result, c_text};
use ibvrs_uverbs::{Amendments, Context, Node, Udata};

use self::{
    clock::Clock, doorbell::Registers, memory::Records, qp::UserIndices, scatter::Translations,
};

/// An open mlx5 device.
pub struct Mlx5 {
    context: Context<Clock>,
    limits: mlx5_ib_alloc_ucontext_resp,
    registers: Registers,
    records: Records,
    user_indices: UserIndices,
    translations: Arc<Translations>,
    /// Whether each port that has been asked about is Ethernet, and whether it requires a GRH.
    ports: Mutex<Vec<(u8, [bool; 2])>>,
    /// Whether short messages may arrive in their CQEs.
    scatters: bool,
}

impl Mlx5 {
    /// The kernel's id of the driver.
    pub const DRIVER: rdma_driver_id = RDMA_DRIVER_MLX5;
    /// The versions of its private data.
    pub const ABI: RangeInclusive<u64> = 1..=1;

    /// Opens `node` and makes a context on it.
    pub fn open(node: &Node) -> Result<Self> {
        let request = mlx5_ib_alloc_ucontext_req_v2 {
            total_num_bfregs: (doorbell::DEDICATED + doorbell::SHARED) as u32,
            num_low_latency_bfregs: doorbell::DEDICATED as u32,
            max_cqe_version: 1,
            lib_caps: MLX5_LIB_CAP_4K_UAR | MLX5_LIB_CAP_DYN_UAR,
            ..Default::default()
        };
        let mut limits = mlx5_ib_alloc_ucontext_resp::default();
        let context = Context::open(node, Self::DRIVER, Udata::new(&request, &mut limits))?;
        if limits.tot_bfregs != 0 || limits.cqe_version != 1 {
            let cause = "the native mlx5 provider needs Linux 5.7, and a ConnectX-4 or later";
            return Err(Error::new(Errno::EOPNOTSUPP, cause));
        }
        let (registers, clock) =
            (Registers::new(&context.uverbs, &limits)?, Clock::map(&context.uverbs, &limits));
        let (records, user_indices, translations, ports) = Default::default();
        // libmlx5's switch, for programs that receive into memory which the processor cannot write.
        let scatters = std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0");
        Ok(Self {
            context: context.with(clock),
            limits,
            registers,
            records,
            user_indices,
            translations,
            ports,
            scatters,
        })
    }
}

impl Amendments for Clock {
    fn amend(&self, attr: &mut ibv_device_attr_ex, firmware: u64) {
        const ODP_ON_SRQ: u32 = 1 << 5;

        let [major, minor, patch] = [32, 16, 0].map(|shift| (firmware >> shift) as u16);
        attr.orig_attr.fw_ver = c_text(format!("{major}.{minor}.{patch:04}").as_bytes());
        // The adapter has these, and this provider does not.
        (attr.rss_caps, attr.max_wq_type_rq, attr.raw_packet_caps) = Default::default();
        (attr.tm_caps, attr.max_dm_size) = Default::default();
        let odp = &mut attr.odp_caps;
        for caps in [
            &mut odp.rc_odp_caps,
            &mut odp.uc_odp_caps,
            &mut odp.ud_odp_caps,
            &mut attr.xrc_odp_caps,
        ] {
            *caps &= !ODP_ON_SRQ;
        }
    }

    fn clock(&self) -> Option<u64> {
        self.cycles()
    }
}
