//! `struct ibv_context`, what the library keeps for each, and the way there from any object.

#![allow(unsafe_code)]

use std::{any::Any, ffi::c_void, mem::offset_of, ptr::NonNull};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Errno, Error, Queries, Result};

use crate::{
    args::Live,
    device::Device,
    layer::Layer,
    ops::Ops,
    verbs::{COPIES, FEATURES},
};

/// The library's part of a context. The `priv` field of its `verbs_context` points here.
pub struct Private {
    pub ops: Ops,
    pub layer: Option<Layer>,
    /// The structs that the provider was built with. A native provider has the newest.
    pub layout: &'static Layout,
    /// Whether registering pins pages for the device, which `fork` must then leave alone.
    pub pins_pages: bool,
    /// What the operations share: the native provider, or the library's side of a C provider.
    pub provider: Box<dyn Any>,
    pub device: Device,
}

/// The struct that a context ends. That of a C provider may lack the first fields.
pub fn extended(context: Live<ibv_context>) -> *mut verbs_context {
    context.as_ptr().wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
}

fn private_field(context: Live<ibv_context>) -> *mut *mut Private {
    extended(context).wrapping_byte_add(offset_of!(verbs_context, private)).cast()
}

impl Private {
    /// Gives this to a new context.
    ///
    /// # Safety
    ///
    /// The context ends a `verbs_context` of this layout, which no other thread has yet.
    pub unsafe fn attach(self, context: Live<ibv_context>) {
        set!(context.device = self.device.public().as_ptr());
        // SAFETY: every layout has the field, and the context is still this thread's alone.
        unsafe { private_field(context).write(Box::into_raw(Box::new(self))) };
    }

    /// Frees the library's part of a context.
    ///
    /// # Safety
    ///
    /// Neither the context nor its objects are used again.
    pub unsafe fn free(context: Live<ibv_context>) {
        // SAFETY: `attach` leaked the box, and nothing reaches it after this.
        drop(unsafe { Box::from_raw(private_field(context).read()) });
    }

    /// Takes each operation that `given` has, and keeps the others.
    ///
    /// # Safety
    ///
    /// `given` is a `verbs_context_ops` of the context's layout, and no verb is running on the
    /// context.
    pub unsafe fn set_ops(context: Live<ibv_context>, given: *const *const c_void) {
        const SLOT: usize = size_of::<*const c_void>();
        // As the newest release lays them out.
        let mut functions = [std::ptr::null(); size_of::<verbs_context_ops>() / SLOT];
        // SAFETY: each offset is that of a function pointer, and nothing else refers to the table
        // now. A release that has an operation has its slot too, which `slots` tests.
        unsafe {
            for (index, op) in context.private().layout.ops().enumerate() {
                functions[op / SLOT] = given.add(index).read();
            }
            let set = |place: *mut *const c_void, function: *const c_void| {
                if !function.is_null() {
                    place.write(function);
                }
            };
            let table =
                (&raw mut (*private_field(context).read()).ops.verbs).cast::<*const c_void>();
            functions.iter().enumerate().for_each(|(at, &function)| set(table.add(at), function));
            for &(op, slot) in COPIES {
                set(extended(context).wrapping_byte_add(slot).cast(), functions[op / SLOT]);
            }
        }
    }

    /// Replaces the table with a layer's.
    ///
    /// # Safety
    ///
    /// No verb is running on the context, and `ops` has no operation that its provider's table lacks.
    pub unsafe fn set_layer(context: Live<ibv_context>, layer: Layer, ops: Ops) {
        // SAFETY: nothing else refers to the private part now. Each offset is that of a function pointer, and a
        // release that has an operation has its slot too.
        unsafe {
            let private = private_field(context).read();
            ((*private).ops, (*private).layer) = (ops, Some(layer));
            for &(op, slot) in COPIES {
                let function = (&raw const ops.verbs).byte_add(op).cast::<*const c_void>().read();
                if !function.is_null() {
                    extended(context)
                        .wrapping_byte_add(slot)
                        .cast::<*const c_void>()
                        .write(function);
                }
            }
        }
    }

    /// The provider, for a function that works only on contexts of that type.
    pub fn provider<P: 'static>(&self) -> Result<&P> {
        self.provider.downcast_ref().ok_or_else(|| Error::unsupported("another provider's calls"))
    }

    /// The error for an operation that the provider has not set.
    pub fn lacks(&self, op: usize) -> Error {
        if !self.layout.ops().any(|known| known == op) {
            let cause = "the verb is newer than the rdma-core that the device's provider is from";
            return Error::new(Errno::EOPNOTSUPP, cause);
        }
        let feature = FEATURES.iter().find(|pair| pair.0 == op);
        Error::unsupported(feature.map_or("this verb", |pair| pair.1))
    }
}

/// A C object that belongs to a context, or the context itself.
pub trait InContext: Copy {
    fn context(self) -> Live<ibv_context>;

    fn private(&self) -> &Private {
        // SAFETY: a context outlives its objects, and has its private part until it is closed.
        unsafe { &**private_field(self.context()) }
    }

    /// What reads the device's GID and P_Key tables.
    fn queries(&self) -> Result<&dyn Queries> {
        (self.private().ops.queries)(self.private())
    }

    /// Checks that `other` is of the same context, and so of the same provider.
    fn same_context<U: InContext>(self, other: U) -> Result<U> {
        let same = self.context().as_ptr() == other.context().as_ptr();
        same.then_some(other).ok_or(Error::invalid("the objects belong to different contexts"))
    }
}

impl InContext for Live<ibv_context> {
    fn context(self) -> Self {
        self
    }
}

macro_rules! in_context {
    ($($type:ident $(.$public:ident)?),*) => {$(
        impl InContext for Live<$type> {
            fn context(self) -> Live<ibv_context> {
                let object = self;
                // SAFETY: the field is set when the object is made, to a context that outlives it.
                unsafe { Live::at(NonNull::new_unchecked(get!(object$(.$public)?.context))) }
            }
        }
    )*};
}

in_context! {
    ibv_pd, ibv_td, ibv_mr, ibv_mw, ibv_comp_channel, ibv_cq, ibv_qp, ibv_srq, ibv_ah, ibv_dm, ibv_dmah,
    ibv_xrcd, ibv_comp_cntr, ibv_wq, ibv_rwq_ind_table, ibv_flow, verbs_mr.ibv_mr, verbs_dm.dm,
    verbs_dmah.dmah, verbs_xrcd.xrcd, verbs_flow_action.action, verbs_counters.counters
}
