//! Posting memory whose lifetime the program manages itself.
//!
//! A raw request's completion has its id and no buffer, and an unsignalled one has none unless it
//! fails. Raw and safe requests can share a queue and a CQ. Each counts towards its queue's depth until
//! the CQ has been polled past it.
//!
//! ```
//! use libibverbs_rs::{Access, Rc, Request};
//! # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
//! # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
//! # let mut qp = pd.create_qp::<Rc>(&cq)?;
//! # qp.connect(&qp.endpoint())?;
//!
//! let mut memory = [*b"ping", [0; 4]];
//! // SAFETY: the memory outlives the region, and is not touched while requests name it.
//! unsafe {
//!     let region = pd.register_raw(memory.as_flattened_mut().into(), Access::NONE)?;
//!     qp.receive_raw(1, &[region.sge(4..)])?;
//!     qp.post_raw(&Request::send(&[region.sge(..4)][..]).id(2).unsignalled())?;
//!     assert_eq!(cq.wait()?.id(), 1);
//! }
//! assert_eq!(&memory[1], b"ping");
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```
//!
//! # Handles for C
//!
//! Where a `libibverbs.so.1` drives the device, a context, a domain, a CQ, a QP, an SRQ and each kind of region
//! have a C object, which their `as_raw` lends, such as for `mlx5dv_*`. That is so by default on any real
//! adapter, and with `IBVRS_PROVIDERS=hosted` on rxe and siw. Elsewhere there is no such object, and it gives
//! `None`.
//!
//! The pointer is valid while its owner lives. C code may query the object, and make objects of its own from
//! a context or a domain, which it destroys before those go. It must not:
//!
//! - destroy the object, register it again, or change its `*_context` field;
//! - post to the QP or the SRQ, reset the QP, poll the CQ, or have a queue of its own complete there: each
//!   `wr_id` there is a pointer of this crate's;
//! - have a queue of its own raise an asynchronous event while the program reads the context's.

use std::{fmt, ops::RangeBounds, ptr::NonNull};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use crate::{
    Access, Error, ProtectionDomain, Remote, Result, Slice, SliceMut,
    memory::{registration::Registration, slice::Span, within},
};

/// A piece of registered memory, which says nothing about how long that lives.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
#[doc(alias = "ibv_sge")]
pub struct Sge(ibv_sge);

impl Sge {
    /// `length` bytes at `address`, in the region with this lkey.
    #[inline]
    pub fn new(address: u64, length: u32, key: u32) -> Self {
        Self(ibv_sge { addr: address, length, lkey: key })
    }

    /// The lkey of its region.
    #[doc(alias = "lkey")]
    pub fn key(&self) -> u32 {
        self.0.lkey
    }

    #[inline]
    #[track_caller]
    fn of(span: Span<'_>) -> Self {
        Self::new(span.address, span.length.try_into().expect("less than 4 GiB"), span.key)
    }

    #[inline(always)]
    pub(crate) fn all(sges: &[Self]) -> &[ibv_sge] {
        // SAFETY: the type is transparent.
        unsafe { std::slice::from_raw_parts(sges.as_ptr().cast(), sges.len()) }
    }
}

/// It panics if the slice has 4 GiB or more.
impl From<Slice<'_>> for Sge {
    #[inline]
    fn from(slice: Slice<'_>) -> Self {
        Self::of(slice.0)
    }
}

/// It panics if the slice has 4 GiB or more.
impl From<SliceMut<'_>> for Sge {
    #[inline]
    fn from(slice: SliceMut<'_>) -> Self {
        Self::of(slice.0)
    }
}

/// The registration of memory that it does not own. Dropping it deregisters.
#[doc(alias = "ibv_mr")]
pub struct RawRegion {
    span: Span<'static>,
    pub(crate) registration: Registration,
}

impl ProtectionDomain {
    /// Registers any memory, for the device to read and write, and for peers as `access` says.
    ///
    /// Memory that is mapped read-only, such as a static or a file, is registered for reading alone,
    /// unless peers are to write it. It can be sent and read, and a receive into it fails.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until the region has been dropped. Until then, nothing refers to bytes
    /// that a peer may write.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register_raw(&self, memory: NonNull<[u8]>, access: Access) -> Result<RawRegion> {
        // SAFETY: the caller keeps the memory mapped, and unreferenced where a peer may write it.
        let register = |access| unsafe { Registration::new(self, memory, access) };
        let only_reads = IBV_ACCESS_REMOTE_READ.contains(access.rights().0);
        let made = match register(access.0 | IBV_ACCESS_LOCAL_WRITE) {
            Err(error) if only_reads && error.errno() == Errno::EFAULT => register(access.0),
            made => made,
        };
        let registration = made.map_err(Error::of("register memory"))?;
        Ok(RawRegion { span: Span::new(memory, &registration).in_one_domain(), registration })
    }
}

impl RawRegion {
    /// A piece of it.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, or has 4 GiB or more.
    #[inline]
    #[track_caller]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        Sge::of(self.span.part(within(range, self.span.length)))
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> Remote {
        Remote::new(self.span.address, self.span.length as u64, self.registration.keys.rkey)
    }
}

impl fmt::Debug for RawRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawRegion").field(&self.remote()).finish()
    }
}
