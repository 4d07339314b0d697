//! How a command reaches the kernel.
//!
//! Commands have two encodings: a list of attributes for a native method ([`ioctl`]), and a fixed
//! struct ([`write`]), which travels inside the `INVOKE_WRITE` method or through `write()`. What
//! the kernel turns out to lack is remembered, and not tried again.

mod ioctl;
mod udata;
mod write;

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use ibvrs_abi::kernel::ioctl::{ib_uverbs_attr, rdma_driver_id};
use ibvrs_core::{Errno, Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::{ioctl::Method, write::write_raw};
pub use self::{
    udata::{Encoding, Udata},
    write::Bytes,
};
use crate::Node;

/// A value that is exchanged with the kernel as its bytes. `()` is no data.
pub trait Wire: FromBytes + IntoBytes + Immutable + Default {}

impl<T: FromBytes + IntoBytes + Immutable + Default> Wire for T {}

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
        Ok(Self::adopt(node.open()?, node, driver))
    }

    /// Takes a file of `node` that is open already.
    pub fn adopt(file: File, node: &Node, driver: rdma_driver_id) -> Self {
        Self { file, node: node.clone(), driver, lacking: Default::default() }
    }

    /// Runs a native method. Returns `false`, having done nothing, if the kernel lacks it and the
    /// request fits an older encoding.
    pub(crate) fn try_method<const N: usize>(
        &self,
        method: &mut Method<'_, N>,
    ) -> Result<bool, Errno> {
        let (lacking, bit) = (&self.lacking[usize::from(method.object())], 1 << method.id());
        if lacking.load(Relaxed) & bit == 0 {
            match self.method(method) {
                Ok(()) => return Ok(true),
                Err(Errno::ENOTTY) => self.lacking.iter().for_each(|all| all.store(!0, Relaxed)),
                // It may be just an attribute that the kernel lacks.
                Err(Errno::EPROTONOSUPPORT) if method.is_irreplaceable() => {}
                Err(Errno::EPROTONOSUPPORT) => _ = lacking.fetch_or(bit, Relaxed),
                Err(errno) => return Err(errno),
            }
        }
        if method.is_irreplaceable() { Err(Errno::EOPNOTSUPP) } else { Ok(false) }
    }

    /// Runs a native method that has no other encoding.
    pub(crate) fn method<const N: usize>(&self, method: &mut Method<'_, N>) -> Result<(), Errno> {
        method.execute(self.as_fd(), self.driver)
    }

    /// Runs a method that a driver has laid out itself, and updates the attributes.
    ///
    /// # Safety
    ///
    /// As for [`Udata::with_attributes`].
    #[allow(unsafe_code)]
    pub unsafe fn driver_method(
        &self,
        object: u16,
        method: u16,
        attributes: &mut [ib_uverbs_attr],
    ) -> Result<(), Errno> {
        // SAFETY: this function has the contract of `with_attributes`, and `udata` ends with it.
        let mut udata = unsafe { Udata::default().with_attributes(attributes) };
        self.method(Method::<0>::new(object, method).udata(&mut udata))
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
        Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT | Errno::ENOTTY => {
            Error::unsupported("this verb, or these options of it")
        }
        _ => Error::new(errno, format!("the kernel refused: {}", errno.desc())),
    }
}
