//! [`Queries`] and [`Device`], in C.

#![allow(unsafe_code)]

use std::{os::fd::BorrowedFd, ptr};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Device, Errno, Queries, Result, errno_of};

use crate::{
    System,
    explain::Explained,
    status::{done, filled, offered, refused},
};

const GID_SIZE: usize = size_of::<ibv_gid_entry>();
/// The most GIDs that one request to the kernel can ask for.
const GID_ROOM: usize = u16::MAX as usize / GID_SIZE;

impl Queries for System {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let query = offered(self.slots.query_device_ex, "extended queries")?;
        let (context, size) = (self.context.as_ptr(), size_of::<ibv_device_attr_ex>());
        // SAFETY: the context is live, and the struct has that size.
        let mut attr = filled(|attr| unsafe { query(context, ptr::null(), attr, size) })?;
        attr.phys_port_cnt_ex = attr.phys_port_cnt_ex.max(attr.orig_attr.phys_port_cnt.into());
        Ok(attr)
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        let query = offered(self.slots.query_port, "extended queries")?;
        let (context, size) = (self.context.as_ptr(), size_of::<ibv_port_attr>());
        // SAFETY: the context is live, and the struct has that size.
        filled(|attr| unsafe { query(context, port, attr, size) })
            .explained(|_| self.check_port(port.into()))
    }

    fn query_port_speed(&self, port: u32) -> Result<u64> {
        let query = offered(self.verbs.ibv_query_port_speed, "querying a port's effective speed")?;
        // SAFETY: the context is live.
        filled(|speed| unsafe { query(self.context.as_ptr(), port, speed) })
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        let (query, context) = (self.verbs._ibv_query_gid_ex, self.context.as_ptr());
        // SAFETY: the context is live, and the struct has that size.
        match filled(|entry| unsafe { query(context, port, index, entry, 0, GID_SIZE) }) {
            Err(error) if error.errno() == Errno::ENODATA => Ok(None),
            entry => entry.map(Some).explained(|_| self.check_gid_index(port, index)),
        }
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        let (query, context) = (self.verbs._ibv_query_gid_table, self.context.as_ptr());
        let mut entries = vec![ibv_gid_entry::default(); GID_ROOM];
        // SAFETY: the context is live, and there is that much room.
        let count = unsafe { query(context, entries.as_mut_ptr(), GID_ROOM, 0, GID_SIZE) };
        let count = usize::try_from(count).map_err(|_| refused(errno_of(-count as i32)))?;
        Ok(entries[..count].to_vec())
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        let (query, context) = (self.verbs.ibv_query_pkey, self.context.as_ptr());
        // SAFETY: the context is live.
        filled(|pkey| unsafe { query(context, port, index.cast_signed(), pkey) })
            .map(u16::from_be)
            .explained(|_| self.check_pkey_index(port, index))
    }
}

impl Device for System {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        let fd = self.slots.context.cmd_fd;
        // SAFETY: the context keeps it open.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.slots.context.async_fd) }
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        self.read_async_event()
    }

    fn completion_vectors(&self) -> u32 {
        self.slots.context.num_comp_vectors.cast_unsigned()
    }

    fn clock(&self) -> Result<u64> {
        let query = offered(self.slots.query_rt_values, "reading its clock")?;
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is live.
        done(|| unsafe { query(self.context.as_ptr(), &raw mut values) })?;
        // Adapters put the whole count into the second field.
        Ok((values.seconds.cast_unsigned() * 1_000_000_000).wrapping_add_signed(values.nanoseconds))
    }
}
