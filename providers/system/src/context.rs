//! An open device: its functions, and the objects that end with it.

#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    mem::{self, offset_of},
    process,
    sync::{Arc, Mutex, atomic::AtomicU32},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Queries, Result, lock};

use crate::{
    events::Subscriber,
    object::{Owned, Raw, Table},
    status::offered,
    symbols::Symbols,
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
    pub(crate) data_path: DataPath,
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
    /// How many XRC domains were ever opened. That names the next, for C shows no handle of one.
    pub domains_opened: AtomicU32,
    pub cqs: Table<ibv_cq, Arc<Subscriber>>,
    pub regions: Table<ibv_mr>,
    pub pds: Table<ibv_pd>,
}

/// Posts a list of `Request`s to a `Queue`, and points to the first that it refuses.
pub(crate) type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// The provider's own functions.
#[derive(Debug)]
pub(crate) struct DataPath {
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    pub post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

impl System {
    pub(crate) fn new(verbs: Arc<Symbols>, context: Owned<ibv_context>) -> Result<Self> {
        // SAFETY: the context is live, and nothing else uses it yet.
        let slots = unsafe { extended(context.as_ptr()) };
        // SAFETY: a context keeps its device.
        let is_iwarp = unsafe { (*slots.context.device).transport_type } == IBV_TRANSPORT_IWARP;
        let ops = &slots.context.ops;
        let data_path = DataPath {
            post_send: offered(ops.post_send, "sending")?,
            post_recv: offered(ops.post_recv, "receiving")?,
            post_srq_recv: offered(ops.post_srq_recv, "receiving")?,
            poll_cq: offered(ops.poll_cq, "polling")?,
            req_notify_cq: offered(ops.req_notify_cq, "completion events")?,
        };
        let (objects, limits) = Default::default();
        let (context, opener) = (Arc::new(context), process::id());
        let mut system =
            Self { objects, context, verbs, slots, data_path, limits, is_iwarp, opener };
        system.limits = system.query_device()?.orig_attr;
        Ok(system)
    }
}

/// Copies the `verbs_context` that ends with `context`. That struct has grown at the front, and
/// the slots that this one is too old for come out empty.
///
/// # Safety
///
/// The context is live, and no other thread is using it.
unsafe fn extended(context: *mut ibv_context) -> verbs_context {
    const WHOLE: usize = size_of::<verbs_context>();
    const SIZE_FIELD: usize = offset_of!(verbs_context, context) - offset_of!(verbs_context, sz);
    let mut copy = verbs_context::default();
    // SAFETY: the caller's promise. `abi_compat` says whether `sz` exists, and that how much does.
    unsafe {
        let size = match (*context).abi_compat {
            usize::MAX => context.byte_sub(SIZE_FIELD).cast::<usize>().read().min(WHOLE),
            _ => size_of::<ibv_context>(),
        };
        let from = context.add(1).cast::<u8>().sub(size);
        (&raw mut copy).cast::<u8>().add(WHOLE - size).copy_from_nonoverlapping(from, size);
    }
    copy
}

impl Drop for System {
    fn drop(&mut self) {
        // A child of `fork` shares the kernel's objects with the process that is still using them.
        if process::id() != self.opener {
            return mem::forget(mem::take(&mut self.objects));
        }
        for (qp, gid, lid) in lock(&self.objects.groups).iter() {
            if let Ok(qp) = self.objects.qps.get(qp.name()) {
                // SAFETY: the QP is live.
                unsafe { (self.verbs.ibv_detach_mcast)(qp.as_ptr(), gid, *lid) };
            }
        }
    }
}
