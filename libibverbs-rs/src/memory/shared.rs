//! Memory that nobody writes, and so everybody may read.

use std::{
    fmt,
    ops::{Deref, RangeBounds},
    ptr::NonNull,
    sync::Arc,
};

use ibvrs_abi::verbs::IBV_ACCESS_REMOTE_READ;

use super::{Access, Region, Remote, Slice, registration::Registration, slice::Span, within};
use crate::{Error, ProtectionDomain, Refused, Result};

/// Registered bytes that never change. Clones and [parts](Self::part) share them without a copy, and it
/// dereferences to them.
///
/// Any number of requests, on any QPs of its domain, can send or write from it at once. Each keeps the
/// memory until its completion has been polled, so there is nothing to wait for or to get back.
///
/// ```
/// use std::sync::Arc;
/// use libibverbs_rs::{Access, Rc, Request};
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
/// # let mut qps = [pd.create_qp::<Rc>(&cq)?, pd.create_qp::<Rc>(&cq)?];
/// # for qp in &mut qps { qp.connect(&qp.endpoint())?; qp.receive(0, pd.buffer(64)?)?; }
///
/// let weights: Arc<[u8]> = Arc::from(&b"the same for all"[..]);
/// let weights = pd.register_shared(weights, Access::NONE)?;
/// for qp in &mut qps {
///     qp.post(Request::send(&weights))?;
/// }
/// # for _ in 0..4 { cq.wait()?.check()?; }
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_mr")]
pub struct SharedRegion {
    /// Nothing writes them while the registration lives.
    bytes: NonNull<[u8]>,
    registration: Arc<Registration>,
}

// SAFETY: it gives what an `Arc<[u8]>` gives.
unsafe impl Send for SharedRegion {}
// SAFETY: likewise.
unsafe impl Sync for SharedRegion {}

impl ProtectionDomain {
    /// Registers memory that is only read, such as an `Arc<[u8]>`, a `Bytes`, a `&'static [u8]` or a mapped
    /// file. With [`Access::READ`], peers can read it too.
    ///
    /// The memory is dropped by whatever lets go of it last, which may be a poll within some other call. So its
    /// `Drop` must not use the connection or the QP that it was sent on.
    ///
    /// For several devices, register a clone of the memory, or of the result, in a domain of each.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_shared<M>(&self, memory: M, access: Access) -> Result<SharedRegion, Refused<M>>
    where
        M: AsRef<[u8]> + Send + 'static,
    {
        if !IBV_ACCESS_REMOTE_READ.contains(access.rights().0) {
            let cause = format_args!("shared memory is only read, so it cannot have {access:?}");
            return Err(Refused::new(Error::invalid("register memory", cause), memory));
        }
        // SAFETY: the bytes are borrowed from the owner for as long as it lives, and are only read.
        let made =
            unsafe { Registration::owning(self, memory, |it| (*it).as_ref().into(), access.0) };
        made.map(|(registration, bytes)| SharedRegion { bytes, registration })
    }
}

impl Region {
    /// Gives up writing it, so that it can be shared. That registers nothing.
    pub fn freeze(self) -> SharedRegion {
        SharedRegion { bytes: self.bytes, registration: self.registration }
    }
}

impl SharedRegion {
    /// A part of it, which keeps the whole registered.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[must_use]
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Self {
        let bytes = self[within(range, self.len())].into();
        Self { bytes, registration: self.registration.clone() }
    }

    /// A part of it, for a [`Scope`](crate::Scope) to gather with borrowed memory. It panics as
    /// [`part`](Self::part) does.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        Slice::new(self.span().part(within(range, self.len())))
    }

    /// What a peer needs to read it, if it was registered with [`Access::READ`].
    ///
    /// The key opens all that was registered with it, and ends with the last clone, part and request of that.
    pub fn remote(&self) -> Option<Remote> {
        let remote =
            Remote::new(self.span().address, self.len() as u64, self.registration.keys.rkey);
        self.registration.access().contains(IBV_ACCESS_REMOTE_READ).then_some(remote)
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        Span::new(self.bytes, &self.registration)
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Arc<Registration> {
        &self.registration
    }
}

impl Deref for SharedRegion {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the registration keeps the bytes, and nothing writes them.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsRef<[u8]> for SharedRegion {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}
