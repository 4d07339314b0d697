//! Local regions.

use std::{
    any::{Any, TypeId},
    fmt,
    num::NonZeroU32,
    ops::{Deref, DerefMut, RangeBounds},
    ptr::NonNull,
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Doing;
use memmap2::MmapMut;

use super::{
    Access, Buffer, Slice, SliceMut,
    registration::{Owner, Registration},
    slice::Span,
    within,
};
use crate::{Error, ProtectionDomain, Refused, Result};

/// Registered memory that no peer can reach. It dereferences to its bytes.
///
/// To post it, [lend](Self::slice) parts of it to a [`Scope`](crate::Scope), or turn it into
/// [`Buffer`]s, or [freeze](Self::freeze) it. To let peers in, [expose](Self::expose) it.
///
/// ```
/// # let pd = libibverbs_rs::shm::Fabric::private()?.open()?.create_pd()?;
/// let mut header = pd.register(vec![7; 4096])?;
/// let body = header.split_off(96);
/// let buffers: Vec<_> = body.into_buffers(1000).collect();
/// assert_eq!((header.len(), buffers.len(), buffers[3][999]), (96, 4, 7));
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[doc(alias("ibv_mr", "ibv_dereg_mr"))]
pub struct Region {
    /// No other value has any of these bytes.
    pub(super) bytes: NonNull<[u8]>,
    pub(super) registration: Arc<Registration>,
    /// The type of the memory's owner.
    owner: TypeId,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Region {}
// SAFETY: a shared reference can only read the bytes.
unsafe impl Sync for Region {}

impl ProtectionDomain {
    /// Allocates and registers `length` zeroed bytes, which start on a page. On shm0, peers reach
    /// such memory without a system call.
    #[doc(alias = "ibv_reg_mr")]
    pub fn allocate(&self, length: usize) -> Result<Region> {
        self.allocate_with(length, Access::NONE)
    }

    /// As [`allocate`](Self::allocate), with [relaxed ordering](Access::RELAXED_ORDERING) or
    /// [on-demand paging](Access::ON_DEMAND). It keeps those when it is exposed.
    #[doc(alias = "ibv_reg_mr")]
    pub fn allocate_with(&self, length: usize, manner: Access) -> Result<Region> {
        const CALL: &str = "allocate memory";
        let is_pinned = !manner.0.contains(IBV_ACCESS_ON_DEMAND);
        if !(is_pinned && self.context().provider().wants_shareable_buffers()) {
            let pages = MmapMut::map_anon(length).doing(format_args!("map {length} bytes"));
            return Ok(self.register_with(pages.map_err(Error::of(CALL))?, manner)?);
        }
        let pages = ibvrs_shareable::Buffer::new(length).map_err(Error::of(CALL))?;
        // SAFETY: the buffer has that many zeroed bytes, which are its own.
        let bytes = |pages: &mut ibvrs_shareable::Buffer| unsafe {
            NonNull::from(std::slice::from_raw_parts_mut(pages.as_ptr(), length))
        };
        Ok(self.adopt(pages, manner, bytes)?)
    }

    /// Registers memory that the program has already, such as a `Vec<u8>` or a mapping of huge pages.
    /// [`Region::into_inner`] gives it back.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M>(&self, memory: M) -> Result<Region, Refused<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        self.register_with(memory, Access::NONE)
    }

    /// As [`register`](Self::register), with the flags of [`allocate_with`](Self::allocate_with).
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_with<M>(&self, memory: M, manner: Access) -> Result<Region, Refused<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        self.adopt(memory, manner, |memory| memory.as_mut().into())
    }

    fn adopt<M: Any + Send>(
        &self,
        memory: M,
        manner: Access,
        bytes: impl FnOnce(&mut M) -> NonNull<[u8]>,
    ) -> Result<Region, Refused<M>> {
        if manner.rights() != Access::NONE {
            let cause =
                format_args!("a region cannot have {:?}; `expose` lets peers in", manner.rights());
            return Err(Refused::new(Error::invalid("register memory", cause), memory));
        }
        // SAFETY: the bytes are the owner's alone. The device writes only what a request names.
        let made =
            unsafe { Registration::owning(self, memory, bytes, manner.0 | IBV_ACCESS_LOCAL_WRITE) };
        made.map(|(registration, bytes)| Region { bytes, registration, owner: TypeId::of::<M>() })
    }
}

impl Region {
    /// Keeps the first `at` bytes and returns the rest. Both share the one registration.
    ///
    /// # Panics
    ///
    /// If `at` is past the end.
    #[must_use]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (front, back) = self.split_at_mut(at);
        let (front, bytes) = (NonNull::from(front), NonNull::from(back));
        self.bytes = front;
        Self { bytes, registration: self.registration.clone(), owner: self.owner }
    }

    /// Splits it into buffers of `capacity` bytes. The last may have fewer.
    ///
    /// # Panics
    ///
    /// If `capacity` is 0.
    #[track_caller]
    pub fn into_buffers(mut self, capacity: u32) -> impl Iterator<Item = Buffer> {
        let capacity = NonZeroU32::new(capacity).expect("a capacity above 0").get() as usize;
        std::iter::from_fn(move || {
            let rest = (!self.is_empty()).then(|| self.split_off(capacity.min(self.len())))?;
            Some(Buffer::new(std::mem::replace(&mut self, rest)))
        })
    }

    /// A part of it for the device to read.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        Slice::new(self.span().part(within(range, self.len())))
    }

    /// A part of it for the device to write. It panics as [`slice`](Self::slice) does.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> SliceMut<'_> {
        SliceMut::new(self.span().part(within(range, self.len())))
    }

    /// Registers the same memory in another domain too, which may be of another device. All of its buffers,
    /// slices and parts can then be posted there, also those that were split off before.
    ///
    /// ```
    /// use libibverbs_rs::{Rc, Request};
    /// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
    /// # let (pd, other_pd, mut cq) = (context.create_pd()?, context.create_pd()?, context.create_cq(64)?);
    /// # let mut qp = other_pd.create_qp::<Rc>(&cq)?;
    ///
    /// let region = pd.allocate(4096)?;
    /// region.register_in(&other_pd)?;
    /// for buffer in region.into_buffers(1024) {
    ///     qp.receive(0, buffer)?;
    /// }
    /// # Ok::<(), libibverbs_rs::Error>(())
    /// ```
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_in(&self, pd: &ProtectionDomain) -> Result<()> {
        self.registration.extend(pd).map(drop).map_err(Error::of("register memory"))
    }

    /// Has the device fault in the pages of an [on-demand](Access::ON_DEMAND) region now, for writing, so
    /// that no request waits for them.
    #[doc(alias = "ibv_advise_mr")]
    pub fn prefetch(&self) -> Result<()> {
        const STEP: usize = 1 << 30;
        let prefetch = |registration: &Registration| {
            let lkey = registration.keys.lkey;
            let piece = |it: &[u8]| ibv_sge {
                addr: it.as_ptr().addr() as u64,
                length: it.len() as u32,
                lkey,
            };
            self.chunks(STEP).try_for_each(|bytes| registration.pd.object().prefetch(piece(bytes)))
        };
        self.registration.all().try_for_each(prefetch).map_err(Error::of("prefetch memory"))
    }

    /// Deregisters it, and returns what was given to [`ProtectionDomain::register`].
    ///
    /// It fails if that was no `M`, or while parts that were split off exist.
    pub fn into_inner<M: Any>(mut self) -> Result<M, Refused<Self>> {
        const CALL: &str = "deregister memory";
        if self.owner != TypeId::of::<M>() {
            let cause = format_args!("the region was not made of a {}", std::any::type_name::<M>());
            return Err(Refused::new(Error::invalid(CALL, cause), self));
        }
        match Registration::release(&mut self.registration, "other parts of the region still exist")
        {
            Ok(owner) => Ok(owner.and_then(Owner::into_inner).expect("the type that was checked")),
            Err(cause) => Err(Refused::new(Error::new(CALL, cause), self)),
        }
    }

    pub(crate) fn registration(&self) -> &Registration {
        &self.registration
    }

    pub(super) fn span(&self) -> Span<'_> {
        Span::new(self.bytes, &self.registration)
    }
}

impl Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours, and the device writes them only while they are lent mutably.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are ours, and are not lent.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
