//! rsockets. Each function is that of the C library without the `r`.

pub mod control;
pub mod data;
pub mod readiness;

use std::{ffi::c_int, sync::Arc};

use ibvrs_cm::Address;
use ibvrs_core::{Errno, Error, PerProcess, Result};
use ibvrs_rsockets::{Descriptor, Sockets};
use libc::{sockaddr, socklen_t};
use zerocopy::IntoBytes;

use super::bytes;
use crate::verbs::Verbs;

fn sockets() -> Result<&'static Sockets<Verbs>> {
    static SOCKETS: PerProcess<Sockets<Verbs>> = PerProcess::new();
    SOCKETS.get_or_make(|| Ok(Sockets::default()))
}

fn descriptor(fd: c_int) -> Result<Arc<Descriptor<Verbs>>> {
    sockets()?.get(fd)
}

/// # Safety
///
/// `address` is NULL or has `length` bytes.
unsafe fn read_address(address: *const sockaddr, length: socklen_t) -> Result<Address> {
    // SAFETY: `bytes` takes NULL or `length` bytes, as this function does, and they are parsed at
    // once.
    let given = unsafe { bytes(address.cast(), length as usize) }?;
    Address::parse(given).ok_or(Error::invalid("the address is too short, or of no known family"))
}

/// Writes as much of `value` as there is room for, and returns how much that was.
///
/// # Safety
///
/// `length` is NULL or says how many bytes `to` has.
unsafe fn write_value(value: &[u8], to: *mut u8, length: *mut socklen_t) -> Result<socklen_t> {
    // SAFETY: `length` is read only if it is not NULL, and no more is written than the room that it
    // gives.
    unsafe {
        let fault = Error::new(Errno::EFAULT, "the room for a result is NULL");
        let room = length.as_ref().filter(|&&room| room == 0 || !to.is_null()).ok_or(fault)?;
        let written = value.len().min(*room as usize);
        to.copy_from_nonoverlapping(value.as_ptr(), written);
        Ok(written as socklen_t)
    }
}

/// As [`write_value`], and sets `length` to the address's whole size.
///
/// # Safety
///
/// As for that.
unsafe fn write_address(
    address: &Address,
    to: *mut sockaddr,
    length: *mut socklen_t,
) -> Result<()> {
    // SAFETY: the contract is that of `write_value`, which fails if `length` is NULL.
    unsafe {
        write_value(&address.storage().as_bytes()[..address.size()], to.cast(), length)?;
        length.write(address.size() as socklen_t);
    }
    Ok(())
}
