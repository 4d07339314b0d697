//! Protection domains that a parent domain can stand for.

use std::{borrow::Borrow, sync::Arc};

use ibvrs_core::{Created, Errno, Error, Result, ThreadDomain};

use crate::{Pd, Uverbs, refused};

/// A PD, or a parent domain, which the kernel knows nothing of.
#[derive(Debug)]
pub struct Domain {
    /// Parent domains share it.
    pd: Arc<Pd>,
    /// The queues that are made in a parent domain share this.
    parent: Option<Arc<Option<ThreadDomain>>>,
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
    pub fn parent(&self, td: Option<ThreadDomain>) -> Result<Self> {
        match self.parent {
            Some(_) => Err(Error::invalid("the PD is a parent domain itself")),
            None => Ok(Self { pd: self.pd.clone(), parent: Some(td.into()) }),
        }
    }

    /// What keeps a parent domain busy, for a queue to hold.
    pub fn hold(&self) -> Option<Arc<Option<ThreadDomain>>> {
        self.parent.clone()
    }

    /// Its thread domain, if it is a parent domain that has one.
    pub fn thread(&self) -> Option<&ThreadDomain> {
        self.parent.as_deref()?.as_ref()
    }

    /// [`Extended::is_single_threaded`](ibvrs_core::Extended::is_single_threaded).
    pub fn is_single_threaded(&self) -> Option<bool> {
        self.parent.as_deref().map(Option::is_some)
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
