//! What a new object may ask for.

use std::fmt::Display;

use ibvrs_abi::verbs::*;

use crate::{Errno, Error, Region, Result};

/// Checks that `asked` of the capability `name` is within `limit`.
pub fn at_most<T: PartialOrd + Display>(name: &str, asked: T, limit: T) -> Result<()> {
    if asked > limit {
        return Err(Error::invalid(format!(
            "{name} is {asked}, but the device's limit is {limit}"
        )));
    }
    Ok(())
}

fn within(name: &str, asked: u32, limit: i32) -> Result<()> {
    at_most(name, i64::from(asked), i64::from(limit))
}

fn positive(name: &str, asked: u32, limit: i32) -> Result<()> {
    if !(1..=i32::MAX as u32).contains(&asked) {
        let asked = asked.cast_signed();
        return Err(Error::invalid(format!("{name} is {asked}, but must be from 1 to {limit}")));
    }
    within(name, asked, limit)
}

/// Checks the size of a CQ.
pub fn check_cq(device: &ibv_device_attr, entries: u32) -> Result<()> {
    positive("cqe", entries, device.max_cqe)
}

/// Checks a CQ's choice among `vectors` completion vectors.
pub fn check_vector(vector: u32, vectors: u32) -> Result<()> {
    at_most("comp_vector", i64::from(vector), i64::from(vectors) - 1)
}

/// Checks the capacities of a QP. With an SRQ, those of its own receive queue are ignored.
pub fn check_qp(device: &ibv_device_attr, cap: &ibv_qp_cap, has_srq: bool) -> Result<()> {
    within("max_send_wr", cap.max_send_wr, device.max_qp_wr)?;
    within("max_send_sge", cap.max_send_sge, device.max_sge)?;
    if !has_srq {
        within("max_recv_wr", cap.max_recv_wr, device.max_qp_wr)?;
        within("max_recv_sge", cap.max_recv_sge, device.max_sge)?;
    }
    Ok(())
}

/// Checks the capacities of an SRQ.
pub fn check_srq(device: &ibv_device_attr, attr: &ibv_srq_attr) -> Result<()> {
    positive("max_wr", attr.max_wr, device.max_srq_wr)?;
    within("max_sge", attr.max_sge, device.max_srq_sge)
}

/// Checks the access rights and the range of a region.
pub fn check_region(device: &ibv_device_attr, region: &Region) -> Result<()> {
    let Region { start, length, iova, access } = *region;
    let unknown = access - ibv_access_flags::all();
    if !unknown.is_empty() {
        return Err(Error::invalid(format!("the access flags {unknown:?} are unknown")));
    }
    let writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if !writes.is_empty() && !access.contains(IBV_ACCESS_LOCAL_WRITE) {
        return Err(Error::invalid(format!("{writes:?} needs IBV_ACCESS_LOCAL_WRITE")));
    }
    if start.checked_add(length).is_none() || iova.checked_add(length).is_none() {
        return Err(Error::invalid(format!("a length of {length} wraps the address space")));
    }
    // Pages are 4 KiB or a multiple of it on every architecture.
    if (start ^ iova) % 4096 != 0 {
        return Err(Error::invalid(format!(
            "the iova {iova:#x} and the address {start:#x} differ in their offset within a page"
        )));
    }
    at_most("the length", length, device.max_mr_size)
}

/// The error for a region that is not all mapped with the rights that `access` needs.
pub fn unmapped(start: u64, length: u64, access: ibv_access_flags) -> Error {
    let rights = if access.contains(IBV_ACCESS_LOCAL_WRITE) { "writable" } else { "readable" };
    let cause = format!("the {length} bytes at {start:#x} are not all mapped and {rights}");
    Error::new(Errno::EFAULT, cause)
}
