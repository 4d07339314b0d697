//! Protection domains.

use std::{fmt, sync::Arc};

use ibvrs_core::Pd;

use crate::{Context, Error, Result, error::note};

/// A protection domain: the memory and the queues that may be used together. Clones share it.
#[derive(Clone)]
#[doc(alias("ibv_pd", "ibv_dealloc_pd"))]
pub struct ProtectionDomain(Arc<Shared>);

struct Shared {
    handle: Pd,
    context: Context,
}

/// Tells domains apart for as long as its holder keeps its own alive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DomainId(usize);

impl Context {
    /// Makes a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        let handle = self.provider().alloc_pd().map_err(Error::of("create PD"))?;
        Ok(ProtectionDomain(Arc::new(Shared { handle, context: self.clone() })))
    }
}

impl ProtectionDomain {
    /// The device that it is on.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn handle(&self) -> Pd {
        self.0.handle
    }

    #[inline]
    pub(crate) fn id(&self) -> DomainId {
        DomainId(Arc::as_ptr(&self.0).addr())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = note("destroy PD", self.context.provider().dealloc_pd(self.handle));
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(self.context()).finish()
    }
}
