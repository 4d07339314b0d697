//! An open device: its functions, and the objects that end with it.

#![allow(unsafe_code)]

use std::{
    mem, process,
    sync::{Arc, Mutex},
};

use ibvrs_abi::verbs::*;
use ibvrs_bindings::{DataOps, Symbols, extended_slots};
use ibvrs_core::{Queries, Result, lock};

use crate::{
    events::Subscriber,
    object::{Owned, Raw, Table},
};

/// A device that a [`Library`](crate::Library) has opened.
///
/// Dropping it destroys every object but its channels, which keep the C context until they go too.
#[derive(Debug)]
pub struct System {
    pub(crate) objects: Objects,
    pub(crate) context: Arc<Owned<ibv_context>>,
    pub(crate) verbs: Arc<Symbols>,
    /// A copy of the context, for the functions that `verbs.h` has inline.
    pub(crate) slots: verbs_context,
    pub(crate) data_path: DataOps,
    pub(crate) limits: ibv_device_attr,
    pub(crate) is_iwarp: bool,
    opener: u32,
}

// SAFETY: of `slots`, only numbers and functions are used, and any thread may call those.
unsafe impl Send for System {}
// SAFETY: as for `Send`.
unsafe impl Sync for System {}

/// Closing a C context frees none of its objects, and a queue that stays mapped keeps them all
/// alive in the kernel. So they are destroyed one by one, in the order of these fields.
#[derive(Debug, Default)]
pub(crate) struct Objects {
    /// The multicast groups that QPs are in. A member cannot be destroyed.
    pub groups: Mutex<Vec<(Raw<ibv_qp>, ibv_gid, u16)>>,
    pub windows: Table<ibv_mw>,
    pub qps: Table<ibv_qp, Arc<Subscriber>>,
    pub addresses: Table<ibv_ah>,
    pub srqs: Table<ibv_srq, Arc<Subscriber>>,
    pub domains: Table<ibv_xrcd>,
    pub cqs: Table<ibv_cq, Arc<Subscriber>>,
    pub regions: Table<ibv_mr>,
    pub pds: Table<ibv_pd>,
}

impl System {
    pub(crate) fn new(verbs: Arc<Symbols>, context: Owned<ibv_context>) -> Result<Self> {
        // SAFETY: the context is live, and nothing else uses it yet.
        let slots = unsafe {
            verbs_context { context: *context.as_ptr(), ..extended_slots(context.as_ptr()) }
        };
        // SAFETY: a context keeps its device.
        let is_iwarp = unsafe { (*slots.context.device).transport_type } == IBV_TRANSPORT_IWARP;
        let data_path = DataOps::of(&slots.context.ops)?;
        let (objects, limits) = Default::default();
        let (context, opener) = (Arc::new(context), process::id());
        let mut system =
            Self { objects, context, verbs, slots, data_path, limits, is_iwarp, opener };
        system.limits = system.query_device()?.orig_attr;
        Ok(system)
    }
}

impl Drop for System {
    fn drop(&mut self) {
        // A child of `fork` shares the kernel's objects with the process that is still using them.
        if process::id() != self.opener {
            return mem::forget(mem::take(&mut self.objects));
        }
        for (qp, gid, lid) in lock(&self.objects.groups).iter() {
            if let Ok(qp) = self.objects.qps.get(qp) {
                // SAFETY: the QP is live.
                unsafe { (self.verbs.ibv_detach_mcast)(qp.as_ptr(), gid, *lid) };
            }
        }
    }
}
