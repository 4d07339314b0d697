//! An open device: what it says of itself, and its asynchronous events.

use std::os::fd::BorrowedFd;

use ibvrs_abi::verbs::*;

use crate::{AsyncEvent, Error, Result};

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

/// The verbs of an open device that concern none of its objects.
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

    /// The clock that stamps completions: an adapter's cycles, or else the nanoseconds of `CLOCK_MONOTONIC`.
    fn clock(&self) -> Result<u64> {
        Err(Error::unsupported("reading its clock"))
    }

    /// Whether its peers are faster on memory that they can map, which `ibv_alloc_buf` then gives.
    fn wants_shareable_buffers(&self) -> bool {
        false
    }
}
