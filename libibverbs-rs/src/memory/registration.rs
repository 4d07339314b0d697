//! Memory that the device knows of, and what owns it.

use std::{any::Any, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

use ibvrs_abi::verbs::ibv_access_flags;
use ibvrs_core::{Errno, Error, Keys, Result};

use crate::{ProtectionDomain, backend, error::note};

/// What keeps some memory valid. It is not a `Box`, since moving one would claim sole access to the
/// bytes that may be inside it.
pub struct Owner(NonNull<dyn Any + Send>);

// SAFETY: the value is `Send`, and is touched only by value.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Owner {}

impl Owner {
    /// Takes `value`, and the memory that `bytes` finds in it, which is valid until this ends.
    pub fn new<M: Any + Send>(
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

/// A registered range, which requests name by its own addresses.
pub struct Registration {
    pub keys: Keys,
    pub pd: ProtectionDomain,
    /// `None` once it has succeeded.
    deregister: Option<backend::Destroy>,
    /// `None` for memory that is only borrowed.
    owner: Option<Owner>,
}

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
        }
        let (start, length) = (memory.as_ptr().expose_provenance() as u64, memory.len() as u64);
        let region = ibvrs_core::Region { start, length, iova: start, access };
        // SAFETY: `reg_mr` needs valid memory that the device may use as `access` allows, until it is
        // deregistered. The caller keeps it so until this is dropped, which deregisters.
        let (deregister, keys) = unsafe { pd.object().reg_mr(&region) }?;
        Ok(Self { keys, pd: pd.clone(), deregister: Some(deregister), owner: None })
    }

    /// Keeps `owner` until the memory has been deregistered, and for ever if that fails.
    pub fn owning(mut self, owner: Owner) -> Arc<Self> {
        self.owner = Some(owner);
        Arc::new(self)
    }

    /// Deregisters the memory and gives up its owner, unless anything else has a part of it.
    pub fn release(this: &mut Arc<Self>, sharers: &'static str) -> Result<Option<Owner>> {
        let this = Arc::get_mut(this).ok_or(Error::new(Errno::EBUSY, sharers))?;
        this.deregister().map(|()| this.owner.take())
    }

    fn deregister(&mut self) -> Result<()> {
        self.deregister.as_ref().map_or(Ok(()), |deregister| deregister())?;
        self.deregister = None;
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if note("deregister memory, which is leaked", self.deregister()).is_err() {
            std::mem::forget(self.owner.take());
        }
    }
}
