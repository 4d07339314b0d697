//! Memory that the device knows of, and what owns it.

use std::{
    any::Any,
    iter,
    mem::ManuallyDrop,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Keys, Region, Result, WorkError};

use crate::{ProtectionDomain, Refused, backend, domain::DomainId, error::note};

pub const FOREIGN: WorkError =
    WorkError::Invalid(&"the memory belongs to another protection domain");

/// What keeps some memory valid. It is not a `Box`, since moving one would claim sole access to the
/// bytes that may be inside it.
pub struct Owner(NonNull<dyn Any + Send>);

// SAFETY: the value is `Send`, and is touched only by value.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Owner {}

impl Owner {
    /// Takes `value`, and the memory that `bytes` finds in it, which is valid until this ends.
    fn new<M: Any + Send>(
        value: M,
        bytes: impl FnOnce(&mut M) -> NonNull<[u8]>,
    ) -> (Self, NonNull<[u8]>) {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        let owner = Self(value);
        // SAFETY: the value is live, and nothing uses it again until the owner ends.
        (owner, bytes(unsafe { value.as_mut() }))
    }

    pub fn into_inner<M: Any>(self) -> Option<M> {
        // SAFETY: it came from a box, and `self` is not dropped.
        let value = unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) };
        value.downcast().ok().map(|value| *value)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A registered range, which requests name by its own addresses, or by its offsets in a dma-buf.
pub struct Registration {
    pub keys: Keys,
    pub pd: ProtectionDomain,
    region: Region,
    takes_receives: bool,
    /// `None` once it has been deregistered.
    object: Option<Box<dyn backend::Mr>>,
    /// That of the same memory in a further domain. It ends before this one.
    next: OnceLock<Box<Registration>>,
    /// `None` for memory that is only borrowed.
    owner: Option<Owner>,
}

/// A registration that owns its memory, and those bytes.
type Registered = (Arc<Registration>, NonNull<[u8]>);

impl Registration {
    /// # Safety
    ///
    /// Until this is dropped the memory stays valid, and the device and its peers may do to it what
    /// `access` allows.
    pub unsafe fn new(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Self> {
        if memory.is_empty() {
            return Err(Error::invalid("the memory is empty"));
        } else if access.contains(IBV_ACCESS_ON_DEMAND) && !pd.context().limits().on_demand_paging {
            return Err(Error::unsupported("on-demand paging"));
        }
        let (start, length) = (memory.as_ptr().expose_provenance() as u64, memory.len() as u64);
        let region = Region { start, length, iova: start, access };
        // SAFETY: `reg_mr` needs valid memory that the device may use as `access` allows, until it is
        // deregistered. The caller keeps it so until this is dropped, which deregisters.
        unsafe { pd.object().reg_mr(&region) }.map(|made| Self::adopt(pd, region, made))
    }

    /// The kernel keeps the dma-buf.
    pub fn of_dmabuf(
        pd: &ProtectionDomain,
        dmabuf: BorrowedFd<'_>,
        region: Region,
    ) -> Result<Self> {
        let mut new = Self::adopt(pd, region, pd.object().reg_dmabuf_mr(dmabuf, &region)?);
        new.takes_receives = !pd.context().is_mellanox();
        Ok(new)
    }

    fn adopt(pd: &ProtectionDomain, region: Region, made: (Box<dyn backend::Mr>, Keys)) -> Self {
        let (object, keys, (next, owner)) = (Some(made.0), made.1, Default::default());
        Self { keys, pd: pd.clone(), region, takes_receives: true, object, next, owner }
    }

    pub fn access(&self) -> ibv_access_flags {
        self.region.access
    }

    pub fn object(&self) -> Option<&dyn backend::Mr> {
        self.object.as_deref()
    }

    /// mlx5 puts a short message into its completion, and the provider copies that to the receive's address.
    /// In a dma-buf that is no address of this process.
    pub fn check_receive(&self) -> Result<(), WorkError> {
        const WHY: &str = "mlx5 delivers short messages with the processor, which cannot reach a \
                           dma-buf; have the peer write there, with immediate data";
        if self.takes_receives { Ok(()) } else { Err(WorkError::Invalid(&WHY)) }
    }

    /// This one and those in further domains.
    #[inline(always)]
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |it| it.next.get().map(Box::as_ref))
    }

    #[inline(always)]
    fn find(&self, domain: DomainId) -> Option<&Self> {
        self.all().find(|it| it.pd.id() == domain)
    }

    #[inline(always)]
    pub fn key_in(&self, domain: DomainId) -> Result<u32, WorkError> {
        std::hint::cold_path();
        self.find(domain).map(|it| it.keys.lkey).ok_or(FOREIGN)
    }

    /// Registers the same memory in `pd` too, unless it is there already, and returns its keys there. It is
    /// not of a dma-buf.
    pub fn extend(&self, pd: &ProtectionDomain) -> Result<Keys> {
        if let Some(known) = self.find(pd.id()) {
            return Ok(known.keys);
        }
        // SAFETY: the memory and the access are this one's, and it ends before this one does.
        let made = unsafe { pd.object().reg_mr(&self.region) }?;
        let mut new = Box::new(Self::adopt(pd, self.region, made));
        let keys = new.keys;
        while let Err(overtaken) = self.all().last().unwrap_or(self).next.set(new) {
            new = overtaken;
        }
        Ok(keys)
    }

    /// Registers the memory that `bytes` finds in `owner`. It keeps that until the memory has been
    /// deregistered, and for ever if that fails.
    ///
    /// # Safety
    ///
    /// The memory is valid while the owner is untouched, and the device and its peers may do to it what
    /// `access` allows.
    pub unsafe fn owning<M: Any + Send>(
        pd: &ProtectionDomain,
        owner: M,
        bytes: impl FnOnce(&mut M) -> NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Registered, Refused<M>> {
        let (owner, bytes) = Owner::new(owner, bytes);
        // SAFETY: the registration keeps the owner, and the caller answers for the rest.
        match unsafe { Self::new(pd, bytes, access) } {
            Ok(mut made) => {
                made.owner = Some(owner);
                Ok((Arc::new(made), bytes))
            }
            Err(cause) => {
                let owner = owner.into_inner().expect("the type that it was made of");
                Err(Refused::new(crate::Error::new("register memory", cause), owner))
            }
        }
    }

    /// Deregisters the memory and gives up its owner, unless anything else has a part of it.
    pub fn release(this: &mut Arc<Self>, sharers: &'static str) -> Result<Option<Owner>> {
        let this = Arc::get_mut(this).ok_or(Error::new(Errno::EBUSY, sharers))?;
        this.deregister().map(|()| this.owner.take())
    }

    fn deregister(&mut self) -> Result<()> {
        self.next.get_mut().map_or(Ok(()), |next| next.deregister())?;
        self.next.take();
        self.object.as_ref().map_or(Ok(()), |object| object.destroy())?;
        self.object = None;
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if note("deregister memory, which is leaked", self.deregister()).is_err() {
            std::mem::forget(self.owner.take());
            // If it is a further domain that has failed, the key here can still end.
            let _ = self.next.get().and(self.object.as_ref()).map(|object| object.destroy());
        }
    }
}
