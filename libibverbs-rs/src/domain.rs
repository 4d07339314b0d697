//! Protection domains.

use std::{fmt, sync::Arc};

use crate::{Context, Error, Result, backend, error::note};

/// A protection domain: the memory and the queues that may be used together. Clones share it.
#[derive(Clone)]
#[doc(alias("ibv_pd", "ibv_dealloc_pd"))]
pub struct ProtectionDomain(Arc<Shared>);

struct Shared {
    object: Box<dyn backend::Pd>,
    context: Context,
}

/// Tells domains apart for as long as its holder keeps its own alive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DomainId(usize);

impl Context {
    /// Makes a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        let object = self.backend().alloc_pd().map_err(Error::of("create PD"))?;
        Ok(ProtectionDomain(Arc::new(Shared { object, context: self.clone() })))
    }
}

impl ProtectionDomain {
    /// The device that it is on.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    #[allow(clippy::borrowed_box, reason = "a `QpSpec` borrows a sized type")]
    pub(crate) fn object(&self) -> &Box<dyn backend::Pd> {
        &self.0.object
    }

    #[inline]
    pub(crate) fn id(&self) -> DomainId {
        DomainId(Arc::as_ptr(&self.0).addr())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = note("destroy PD", self.object.destroy());
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(self.context()).finish()
    }
}
