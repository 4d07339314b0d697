//! The verbs whose objects are plain handles: queries, protection domains and memory.

use std::os::fd::BorrowedFd;

use ibvrs_abi::verbs::*;

use crate::{AsyncEvent, Error, Result};

/// A protection domain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pd(pub u32);

/// An XRC domain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Xrcd(pub u32);

/// A registered region, or a memory window, which has no `lkey`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Keys {
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The address in this process, or the offset into a dma-buf.
    pub start: u64,
    /// In bytes.
    pub length: u64,
    /// The address by which work requests name the first byte.
    pub iova: u64,
    /// What the device and its peers may do.
    pub access: ibv_access_flags,
}

/// What a device says of itself and its ports.
#[allow(unused_variables)]
pub trait Queries {
    /// `ibv_query_device_ex`.
    fn query_device(&self) -> Result<ibv_device_attr_ex>;
    /// `ibv_query_port`.
    fn query_port(&self, port: u8) -> Result<ibv_port_attr>;
    /// `ibv_query_port_speed`, in units of 100 Mb/s.
    fn query_port_speed(&self, port: u32) -> Result<u64> {
        Err(Error::unsupported("querying a port's effective speed"))
    }
    /// One entry of a port's GID table; `None` for a hole.
    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>>;
    /// The GIDs of all ports, without the holes, ordered by port and index.
    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>>;
    /// One entry of a port's P_Key table, in host byte order.
    fn query_pkey(&self, port: u8, index: u32) -> Result<u16>;
}

/// An open device. Dropping it closes it, and ends every object that it made.
///
/// Verbs that only some devices have fail with `EOPNOTSUPP` by default.
#[allow(unsafe_code, unused_variables)]
pub trait Device: Queries + Send + Sync + 'static {
    /// The descriptor of the kernel's commands, if the kernel drives this device.
    fn command_fd(&self) -> Option<BorrowedFd<'_>>;
    /// Readable while [`async_event`](Self::async_event) has something to return.
    fn async_fd(&self) -> BorrowedFd<'_>;
    /// Takes the next event. Blocks unless the descriptor is `O_NONBLOCK`, and the thread may be
    /// cancelled there.
    fn async_event(&self) -> Result<AsyncEvent>;
    /// How many completion vectors a CQ can choose from.
    fn completion_vectors(&self) -> u32;

    /// The clock that stamps completions: the nanoseconds of `CLOCK_MONOTONIC`.
    fn clock(&self) -> Result<u64> {
        Err(Error::unsupported("reading its clock"))
    }

    /// `ibv_open_xrcd`, of the domain of a file or else of a new one.
    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Xrcd> {
        Err(Error::unsupported("XRC"))
    }
    /// `ibv_close_xrcd`.
    fn close_xrcd(&self, xrcd: Xrcd) -> Result<()> {
        Err(Error::unsupported("XRC"))
    }

    /// Whether its peers are faster on memory that they can map, which `ibv_alloc_buf` then gives.
    fn wants_shareable_buffers(&self) -> bool {
        false
    }

    /// `ibv_alloc_pd`.
    fn alloc_pd(&self) -> Result<Pd>;
    /// `ibv_dealloc_pd`.
    fn dealloc_pd(&self, pd: Pd) -> Result<()>;

    /// `ibv_reg_mr_iova2`.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the memory stays mapped, and the device and its peers may do to
    /// it whatever `region.access` allows.
    unsafe fn reg_mr(&self, pd: Pd, region: &Region) -> Result<Keys>;
    /// `ibv_reg_dmabuf_mr`.
    fn reg_dmabuf_mr(&self, pd: Pd, dmabuf: i32, region: &Region) -> Result<Keys> {
        Err(Error::unsupported("dma-buf regions"))
    }
    /// `ibv_rereg_mr`. Of `pd` and `region`, only what `change` names is used.
    ///
    /// # Safety
    ///
    /// As for [`reg_mr`](Self::reg_mr), with the region as changed.
    unsafe fn rereg_mr(
        &self,
        handle: u32,
        change: ibv_rereg_mr_flags,
        pd: Pd,
        region: &Region,
    ) -> Result<Keys> {
        Err(Error::unsupported("re-registration"))
    }
    /// `ibv_advise_mr`.
    fn advise_mr(&self, pd: Pd, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        Err(Error::unsupported("advice about on-demand paging"))
    }
    /// `ibv_dereg_mr`. Once it returns, nothing touches the memory through this region again.
    fn dereg_mr(&self, handle: u32) -> Result<()>;

    /// `ibv_alloc_mw`.
    fn alloc_mw(&self, pd: Pd, kind: ibv_mw_type) -> Result<Keys> {
        Err(Error::unsupported("memory windows"))
    }
    /// `ibv_dealloc_mw`.
    fn dealloc_mw(&self, handle: u32) -> Result<()> {
        Err(Error::unsupported("memory windows"))
    }
}
