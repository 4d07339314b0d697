//! Software iWARP: the kernel's `siw`, through the rings that it maps into this process.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! Receives, polls and arming make no system call, and a batch of sends makes at most one.

mod cq;
mod provider;
mod qp;
mod recv;
mod ring;
mod send;

use std::ops::RangeInclusive;

use ibvrs_abi::kernel::{ioctl::*, siw::siw_uresp_alloc_ctx};
use ibvrs_core::Result;
use ibvrs_uverbs::{Context, Node, Udata};

/// An open siw device.
#[derive(Debug)]
pub struct Siw {
    context: Context,
}

impl Siw {
    /// The kernel's id of the driver.
    pub const DRIVER: rdma_driver_id = RDMA_DRIVER_SIW;
    /// The versions of its private data.
    pub const ABI: RangeInclusive<u64> = 1..=1;

    /// Opens `node` and makes a context on it.
    pub fn open(node: &Node) -> Result<Self> {
        let mut reply = siw_uresp_alloc_ctx::default();
        Context::open(node, Self::DRIVER, Udata::reply(&mut reply)).map(|context| Self { context })
    }
}
