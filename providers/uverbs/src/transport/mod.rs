//! How a command reaches the kernel.
//!
//! Commands have two encodings: a list of attributes for a native method ([`ioctl`]), and a fixed
//! struct ([`write`]), which travels inside the `INVOKE_WRITE` method or through `write()`. What
//! the kernel turns out to lack is remembered, and not tried again.

mod ioctl;
mod write;

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use ibvrs_abi::kernel::ioctl::rdma_driver_id;
use ibvrs_core::{Errno, Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::{ioctl::Method, write::write_raw};
use crate::Node;

/// A value that is exchanged with the kernel as its bytes. `()` is no data.
pub trait Wire: FromBytes + IntoBytes + Immutable + Default {}

impl<T: FromBytes + IntoBytes + Immutable + Default> Wire for T {}

/// A driver's private part of a command and of its reply.
#[derive(Debug, Default)]
pub struct Udata<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
}

impl<'a> Udata<'a> {
    /// Private data in both directions.
    pub fn new(input: &'a impl Wire, output: &'a mut impl Wire) -> Self {
        Self { input: input.as_bytes(), output: output.as_mut_bytes() }
    }

    /// A private reply only.
    pub fn reply(output: &'a mut impl Wire) -> Self {
        Self::new(&(), output)
    }
}

/// An open uverbs character device.
#[derive(Debug)]
pub struct Uverbs {
    pub(crate) node: Node,
    pub(crate) file: File,
    driver: rdma_driver_id,
    /// For each object id, a bit for each method that the kernel lacks.
    lacking: [AtomicU16; 32],
}

impl Uverbs {
    /// Opens `node`. The kernel refuses ioctls that name another `driver` than its own.
    pub fn open(node: &Node, driver: rdma_driver_id) -> Result<Self> {
        Ok(Self { file: node.open()?, node: node.clone(), driver, lacking: Default::default() })
    }

    /// Runs a native method. Returns `false`, having done nothing, if the kernel lacks it.
    pub(crate) fn try_method<const N: usize>(
        &self,
        method: &mut Method<'_, N>,
    ) -> Result<bool, Errno> {
        let (lacking, bit) = (&self.lacking[usize::from(method.object())], 1 << method.id());
        if lacking.load(Relaxed) & bit != 0 {
            return Ok(false);
        }
        match method.execute(self.as_fd(), self.driver) {
            Ok(()) => return Ok(true),
            Err(Errno::ENOTTY) => self.lacking.iter().for_each(|all| all.store(!0, Relaxed)),
            Err(Errno::EPROTONOSUPPORT) => _ = lacking.fetch_or(bit, Relaxed),
            Err(errno) => return Err(errno),
        }
        Ok(false)
    }

    /// Runs a native method that has no other encoding.
    pub(crate) fn method<const N: usize>(&self, method: &mut Method<'_, N>) -> Result<(), Errno> {
        self.try_method(method)?.then_some(()).ok_or(Errno::EOPNOTSUPP)
    }
}

impl AsFd for Uverbs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Words the kernel's bare errno as well as the errno alone allows.
pub fn refused(errno: Errno) -> Error {
    match errno {
        Errno::EIO => Error::new(errno, "the device has failed or been removed"),
        Errno::EAGAIN => Error::new(errno, "nothing is ready"),
        Errno::EBUSY => Error::new(errno, "other objects still use this one"),
        Errno::EOPNOTSUPP => Error::unsupported("this verb, or these options of it"),
        _ => Error::new(errno, format!("the kernel refused: {}", errno.desc())),
    }
}
