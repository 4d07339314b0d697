//! `struct ibv_context`, and the way from any object to the provider behind it.

#![allow(unsafe_code)]

use std::{mem::offset_of, sync::Arc};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Error, Queries, Result};

use crate::{args::Live, hosted::Hosted, native::Backend};

/// The provider of an open device. The `private` field of its `verbs_context` points here.
#[allow(clippy::large_enum_variant, reason = "each is boxed, and there is one for a context")]
pub enum Driver {
    /// Shared, since objects point at it too.
    Native(Arc<dyn Backend>),
    Hosted(Hosted),
}

/// The struct that a context ends. That of a hosted provider may lack the first fields.
pub fn surrounding(context: *mut ibv_context) -> *mut verbs_context {
    context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
}

/// The field of `context` that points to its [`Driver`].
pub fn driver_field(context: *mut ibv_context) -> *mut *mut Driver {
    surrounding(context).wrapping_byte_add(offset_of!(verbs_context, private)).cast()
}

/// A C struct that belongs to a context.
pub trait Member: Sized {
    fn context(object: Live<Self>) -> *mut ibv_context;
}

impl Member for ibv_context {
    fn context(object: Live<Self>) -> *mut ibv_context {
        object.as_ptr()
    }
}

macro_rules! members {
    ($($type:ident $(.$public:ident)?),*) => {$(
        impl Member for $type {
            fn context(object: Live<Self>) -> *mut ibv_context {
                get!(object$(.$public)?.context)
            }
        }
    )*};
}

members! {
    ibv_pd, ibv_mr, ibv_mw, ibv_comp_channel, ibv_cq, ibv_qp, ibv_srq, ibv_ah, ibv_dm, ibv_dmah,
    ibv_comp_cntr, ibv_wq, ibv_rwq_ind_table, ibv_flow, verbs_mr.ibv_mr, verbs_dm.dm,
    verbs_dmah.dmah, verbs_xrcd.xrcd, verbs_flow_action.action, verbs_counters.counters
}

/// What any object of a context can be asked.
pub trait InContext {
    /// The provider that made this object.
    fn driver(&self) -> &Driver;

    /// Checks that `other` is of the same context, and so of the same provider.
    fn beside<U: Member>(self, other: Live<U>) -> Result<Live<U>>;

    /// The provider, for a function that is only in the tables of native ones.
    fn native(&self) -> Result<&dyn Backend> {
        match self.driver() {
            Driver::Native(native) => Ok(&**native),
            Driver::Hosted(_) => Err(Error::invalid("the object is of another device")),
        }
    }

    /// The provider, for a feature that no native one has.
    fn hosted(&self, feature: &str) -> Result<&Hosted> {
        match self.driver() {
            Driver::Native(_) => Err(Error::unsupported(feature)),
            Driver::Hosted(hosted) => Ok(hosted),
        }
    }

    /// What answers questions about the device.
    fn queries(&self) -> &dyn Queries {
        match self.driver() {
            Driver::Native(native) => &**native,
            Driver::Hosted(hosted) => hosted,
        }
    }
}

impl<T: Member> InContext for Live<T> {
    fn driver(&self) -> &Driver {
        // SAFETY: a context outlives its objects, and owns its driver.
        unsafe { &**driver_field(T::context(*self)) }
    }

    fn beside<U: Member>(self, other: Live<U>) -> Result<Live<U>> {
        let same = T::context(self) == U::context(other);
        same.then_some(other).ok_or(Error::invalid("the objects belong to different contexts"))
    }
}
