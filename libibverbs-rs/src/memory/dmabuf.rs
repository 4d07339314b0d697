//! Memory of another device.

use std::{fmt, ops::RangeBounds, os::fd::AsFd, sync::Arc};

use ibvrs_abi::verbs::*;

use super::{Access, Remote, registration::Registration, slice::Span, within};
use crate::{Error, ProtectionDomain, Result};

/// A registered range of a dma-buf, which is how a GPU's memory is registered. Clones and
/// [parts](Self::part) share it.
///
/// This crate never touches its bytes, so any number of requests can read and write them at once. Keeping
/// those in order with the GPU's own work is up to the program. Each request keeps the registration until its
/// completion has been polled.
///
/// On mlx5 it cannot take a receive: have the peer write, with [immediate data](crate::Request::immediate).
///
/// ```no_run
/// use libibverbs_rs::{Access, Request};
/// # fn run(qp: &mut libibverbs_rs::QueuePair<libibverbs_rs::Rc>, exported: std::os::fd::OwnedFd,
/// #        theirs: libibverbs_rs::Remote) -> libibverbs_rs::Result<()> {
///
/// // Such as from cuMemGetHandleForAddressRange.
/// let cache = qp.pd().register_dmabuf(exported, 0, 1 << 30, Access::WRITE)?;
/// qp.post(Request::read(cache.part(..65536), theirs))?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_mr")]
pub struct DmaBufRegion {
    /// In the dma-buf. Requests use it as the address.
    offset: u64,
    length: usize,
    registration: Arc<Registration>,
}

impl ProtectionDomain {
    /// Registers `length` bytes of a dma-buf from `offset` on, for the device to read and write, and for peers
    /// as `access` says. The descriptor may be closed afterwards.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dmabuf(
        &self,
        dmabuf: impl AsFd,
        offset: u64,
        length: usize,
        access: Access,
    ) -> Result<DmaBufRegion> {
        const CALL: &str = "register dma-buf";
        if length == 0 || offset.checked_add(length as u64).is_none() {
            return Err(Error::invalid(
                CALL,
                format_args!("no range has {length} bytes from {offset}"),
            ));
        }
        let access = access.0 | IBV_ACCESS_LOCAL_WRITE;
        let region =
            ibvrs_core::Region { start: offset, length: length as u64, iova: offset, access };
        let made =
            Registration::of_dmabuf(self, dmabuf.as_fd(), region).map_err(Error::of(CALL))?;
        Ok(DmaBufRegion { offset, length, registration: made.into() })
    }
}

impl DmaBufRegion {
    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A part of it, which keeps the whole registered.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[must_use]
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Self {
        let Span { address: offset, length, .. } = self.span().part(within(range, self.length));
        Self { offset, length, registration: self.registration.clone() }
    }

    /// What a peer needs to reach it. The key opens all that was registered with it, and ends with the last
    /// clone, part and request of that.
    pub fn remote(&self) -> Remote {
        Remote::new(self.offset, self.length as u64, self.registration.keys.rkey)
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        Span::at(self.offset, self.length, &self.registration)
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Arc<Registration> {
        &self.registration
    }
}

impl fmt::Debug for DmaBufRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DmaBufRegion").field(&self.remote()).finish()
    }
}
