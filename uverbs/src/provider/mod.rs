//! A provider for any device that the kernel drives.
//!
//! The control path is the same for all such devices, and lives here. What differs is a
//! [`Driver`]: its private data, its rings, and how requests are written to them.

mod device;
mod driver;
mod queues;

use std::{
    marker::PhantomData,
    os::fd::{AsRawFd, OwnedFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use ibvrs_abi::{kernel::ioctl::IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS, verbs::*};
use ibvrs_core::{Region, Result};

pub use self::driver::Driver;
use crate::{EventFile, Inquiry, Node, Udata, Uverbs, transport::refused};

/// An open kernel device, with the driver `D`.
#[derive(Debug)]
pub struct Kernel<D> {
    uverbs: Uverbs,
    async_fd: OwnedFd,
    vectors: u32,
    /// Whether the kernel knows to ignore the optional access flags that a driver lacks.
    optional_access: bool,
    driver: PhantomData<D>,
}

impl<D: Driver> Kernel<D> {
    /// Opens `node` and makes a context on it.
    pub fn open(node: &Node) -> Result<Self> {
        let uverbs = Uverbs::open(node, D::ID)?;
        let mut reply = D::ContextReply::default();
        let grant = uverbs.get_context(None, Udata::reply(&mut reply)).map_err(refused)?;
        Ok(Self {
            async_fd: grant
                .async_fd
                .map_or_else(|| uverbs.alloc_async_fd(), Ok)
                .map_err(refused)?,
            vectors: grant.vectors,
            optional_access: grant.support & IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS != 0,
            uverbs,
            driver: PhantomData,
        })
    }

    fn events(&self) -> EventFile {
        EventFile { fd: self.async_fd.as_raw_fd(), is_later: false }
    }

    fn inquiry(&self) -> Inquiry<'_> {
        Inquiry(&self.uverbs)
    }

    /// Drops the optional access flags for a kernel that would refuse them.
    fn acceptable(&self, region: &Region) -> Region {
        let mut region = *region;
        if !self.optional_access {
            region.access -= IBV_ACCESS_OPTIONAL_RANGE;
        }
        region
    }
}

/// A kernel object, with what its driver keeps for it.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Object<T> {
    pub handle: u32,
    pub inner: T,
}

/// A kernel QP, with what its driver keeps for it.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Qp<T> {
    pub handle: u32,
    pub kind: ibv_qp_type,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub inner: T,
    state: AtomicU32,
}

impl<T> Qp<T> {
    /// The state that this process last set. The kernel may have moved the QP since: to an error
    /// state, and on iWARP through a connection's states too.
    #[inline(always)]
    pub fn last_state(&self) -> ibv_qp_state {
        ibv_qp_state(self.state.load(Relaxed))
    }
}
