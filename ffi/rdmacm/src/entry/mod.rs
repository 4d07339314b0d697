//! The functions that C calls, a file for each subject.
//!
//! Their argument types carry what the caller guarantees, so most bodies are safe code. A function
//! is `unsafe` where the types cannot say it all: it frees an object, or takes an address and a
//! length.

#![allow(unsafe_code)]

pub mod addrinfo;
pub mod connect;
pub mod device;
pub mod endpoint;
pub mod event;
pub mod id;
pub mod multicast;
pub mod queues;
pub mod socket;

use std::{ffi::c_void, fmt};

use ibvrs_boundary::args::array;
use ibvrs_cm::Address;
use ibvrs_core::{Errno, Error, Result};
use libc::sockaddr;

/// NULL, or a socket address of the size that its family has.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Sockaddr(*const sockaddr);

impl Sockaddr {
    pub fn get(self) -> Result<Address> {
        self.optional()?.ok_or(Error::invalid("an address is NULL"))
    }

    pub fn optional(self) -> Result<Option<Address>> {
        if self.0.is_null() {
            return Ok(None);
        }
        // SAFETY: every socket address starts with its family, which gives its size.
        let (family, bytes) = unsafe {
            let family = self.0.cast::<u16>().read_unaligned();
            (family, Address::size_of(family.into()).and_then(|size| array(self.0.cast(), size)))
        };
        let unknown = || {
            Error::invalid(format!("the address family {family} is not AF_INET, AF_INET6 or AF_IB"))
        };
        bytes.and_then(Address::parse).ok_or_else(unknown).map(Some)
    }
}

impl fmt::Debug for Sockaddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get() {
            Ok(address) => write!(f, "{address}"),
            Err(_) => self.0.fmt(f),
        }
    }
}

/// A caller's buffer.
///
/// # Safety
///
/// `start` is NULL, or has `length` bytes that stay unchanged for `'a`.
unsafe fn bytes<'a>(start: *const c_void, length: usize) -> Result<&'a [u8]> {
    // SAFETY: `array` checks for NULL, and otherwise needs just what this function's contract
    // gives.
    unsafe { array(start.cast(), length) }.ok_or(Error::new(Errno::EFAULT, "a buffer is NULL"))
}
