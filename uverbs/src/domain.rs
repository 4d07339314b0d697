//! Protection domains that a parent domain can stand for.

use std::{borrow::Borrow, sync::Arc};

use ibvrs_core::{Created, Errno, Error, ParentDomain, Result, ThreadDomain};

use crate::{Pd, Uverbs, refused};

/// A PD, or a parent domain, which the kernel knows nothing of.
#[derive(Debug)]
pub struct Domain {
    /// Parent domains share it.
    pd: Arc<Pd>,
    parent: Option<Arc<ParentDomain>>,
}

impl Domain {
    /// Wraps a new PD.
    pub fn new(Created { object, handle, .. }: Created<Pd>) -> Created<Self> {
        Created { object: Self { pd: object.into(), parent: None }, handle, granted: () }
    }

    /// The kernel's PD.
    pub fn pd(&self) -> Pd {
        *self.pd
    }

    /// Makes a parent domain of this PD.
    pub fn with_parent(&self, parent: ParentDomain) -> Result<Self> {
        match self.parent {
            Some(_) => Err(Error::invalid("the PD is a parent domain itself")),
            None => Ok(Self { pd: self.pd.clone(), parent: Some(parent.into()) }),
        }
    }

    /// What it has as a parent domain. A queue holds a clone, which keeps it busy.
    pub fn parent(&self) -> Option<&Arc<ParentDomain>> {
        self.parent.as_ref()
    }

    /// Its thread domain, if it is a parent domain that has one.
    pub fn thread(&self) -> Option<&ThreadDomain> {
        self.parent.as_ref()?.thread.as_ref()
    }

    /// `ibv_dealloc_pd`.
    pub fn dealloc(&self, uverbs: &Uverbs) -> Result<()> {
        match &self.parent {
            Some(parent) if Arc::strong_count(parent) == 1 => Ok(()),
            None if Arc::strong_count(&self.pd) == 1 => {
                uverbs.dealloc_pd(*self.pd).map_err(refused)
            }
            _ => Err(refused(Errno::EBUSY)),
        }
    }
}

impl Borrow<Pd> for Domain {
    fn borrow(&self) -> &Pd {
        &self.pd
    }
}
