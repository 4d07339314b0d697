//! Software RoCE: the kernel's `rdma_rxe`, through the rings that it maps into this process.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! Receives and polls make no system call, and a batch of sends makes one.

mod cq;
mod provider;
mod qp;
mod recv;
mod ring;
mod send;

use std::ops::RangeInclusive;

use ibvrs_abi::kernel::ioctl::{RDMA_DRIVER_RXE, rdma_driver_id};
use ibvrs_core::{Error, Result};
use ibvrs_uverbs::{Context, Node, Udata};

/// An open rxe device.
#[derive(Debug)]
pub struct Rxe {
    context: Context,
}

impl Rxe {
    /// The kernel's id of the driver.
    pub const DRIVER: rdma_driver_id = RDMA_DRIVER_RXE;
    /// The versions of its private data. The two differ only in the layout for 32-bit programs.
    pub const ABI: RangeInclusive<u64> = 1..=2;

    /// Opens `node` and makes a context on it.
    pub fn open(node: &Node) -> Result<Self> {
        Context::open(node, Self::DRIVER, Udata::default()).map(|context| Self { context })
    }
}

/// The error when the kernel has moved a queue to a ring that then cannot be mapped.
fn lost(error: Error) -> Error {
    Error::new(
        error.errno(),
        format!("{}; the queue is lost, and must be destroyed", error.cause()),
    )
}
