//! `struct rdma_cm_id` and `struct rdma_event_channel`, each the start of an `ibvrs-cm` object.
//!
//! Programs write to an id's fields, the QP above all. So the struct is the only record of them.

#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    ffi::c_void,
    ptr::{NonNull, null_mut},
    sync::{Arc, Mutex},
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_boundary::{
    args::{Handle, Live, Padding, zero_padding},
    call::already_explained,
};
use ibvrs_cm::{PrivateData, PublicId, Route, verbs::QueuePair};
use ibvrs_core::{Errno, Result, generation, lock};
use ibvrs_layers::{
    finding::{self, Finding},
    objects,
};

use crate::verbs::{Qp, Verbs};

pub type Id = ibvrs_cm::Id<CId>;
pub type Channel = ibvrs_cm::Channel<CId>;

#[repr(C)]
pub struct CId {
    c: UnsafeCell<rdma_cm_id>,
    /// What `route.path_rec` points to.
    paths: Mutex<Vec<ibv_sa_path_rec>>,
    pub endpoint: Mutex<EndpointDefaults>,
    /// That of the process that made it.
    generation: u32,
}

/// What `rdma_create_ep` leaves for later calls.
#[derive(Default)]
pub struct EndpointDefaults {
    /// For the QP of each request to a listener.
    pub qp: Option<ibv_qp_init_attr>,
    /// To go before the caller's private data in a request.
    pub preamble: PrivateData,
}

// SAFETY: the struct is shared with C, whose rules say which thread writes which field and when.
unsafe impl Send for CId {}
// SAFETY: as for `Send`.
unsafe impl Sync for CId {}

impl CId {
    pub fn new(context: *mut c_void, ps: rdma_port_space, qp_type: ibv_qp_type) -> Self {
        let c = rdma_cm_id { context, ps, qp_type, ..Default::default() }.into();
        Self { c, paths: Mutex::default(), endpoint: Mutex::default(), generation: generation() }
    }

    /// The struct, for as long as `self` is borrowed.
    pub fn c(&self) -> Live<rdma_cm_id> {
        // SAFETY: it is part of `self`.
        unsafe { Live::at(NonNull::from(&self.c).cast()) }
    }
}

impl PublicId for CId {
    type Device = Verbs;

    fn qp(&self) -> Option<impl QueuePair> {
        let id = self.c();
        // SAFETY: `rdma_destroy_qp` takes the QP out of the id under the lock that the caller holds.
        NonNull::new(get!(id.qp)).map(|qp| unsafe { Qp::new(qp) })
    }

    fn for_request(&self) -> Self {
        let id = self.c();
        Self::new(get!(id.context), get!(id.ps), get!(id.qp_type))
    }

    fn set_channel(&self, channel: &Arc<Channel>) {
        let id = self.c();
        set!(id.channel = Arc::as_ptr(channel).cast_mut().cast());
    }

    fn set_device(&self, device: &Verbs) {
        let id = self.c();
        set!(id.verbs = device.lend_context());
        set!(id.pd = device.pd.as_ptr());
    }

    fn set_route(&self, route: &Route) {
        let (id, mut paths) = (self.c(), lock(&self.paths));
        // An id's route is resolved once, and C may keep the pointer.
        if paths.is_empty() {
            paths.extend(route.records());
            paths.iter_mut().for_each(|path| _ = zero_padding(path));
        }
        let [src_addr, dst_addr] = [route.source, route.destination]
            .map(|end| end.map(|end| end.storage()).unwrap_or_default());
        let path_rec = if paths.is_empty() { null_mut() } else { paths.as_mut_ptr() };
        let (Route { sgid, dgid, pkey, port, .. }, num_paths) = (route, paths.len() as i32);
        set!(
            id.route = rdma_route {
                src_addr,
                dst_addr,
                sgid: *sgid,
                dgid: *dgid,
                pkey: *pkey,
                path_rec,
                num_paths
            }
        );
        // SAFETY: the route is part of `self`, and only its padding is written.
        unsafe { Padding::zero_padding(&raw mut (*id.as_ptr()).route) };
        set!(id.port_num = *port);
    }
}

/// A C struct that starts an object in an `Arc`, of which C holds one reference.
///
/// # Safety
///
/// Every such struct that C passes in came from `lend`, and `Whole` is `repr(C)` and starts with it.
pub unsafe trait Shared: Sized {
    type Whole;

    /// The struct's name.
    const KIND: &str;

    /// Whether a parent of this process made it.
    fn is_inherited(_: &Self::Whole) -> bool {
        false
    }

    /// Gives C its reference.
    fn lend(whole: Arc<Self::Whole>) -> *mut Self {
        objects::made(Self::KIND, Arc::as_ptr(&whole) as u64, 0);
        Arc::into_raw(whole).cast_mut().cast()
    }

    /// Another reference.
    fn share(handle: &Handle<Self>) -> Result<Arc<Self::Whole>> {
        let whole = usable(handle)?.as_ptr().cast_const().cast::<Self::Whole>();
        // SAFETY: C's reference keeps it alive.
        let shared = unsafe {
            Arc::increment_strong_count(whole);
            Arc::from_raw(whole)
        };
        if Self::is_inherited(&shared) {
            let message = format_args!(
                "a forked child uses the {} at {whole:p}, which was made before the fork",
                Self::KIND
            );
            Finding::new(finding::Id::UseAfterFork, message).report();
        }
        Ok(shared)
    }

    /// Takes C's reference back.
    ///
    /// # Safety
    ///
    /// C does not use it again.
    unsafe fn reclaim(handle: &Handle<Self>) -> Result<Arc<Self::Whole>> {
        let whole = usable(handle)?.as_ptr().cast_const();
        destroyed(whole as u64);
        // SAFETY: the pointer is from `lend`, by the trait's contract, and this function's contract
        // ends C's use of that reference.
        Ok(unsafe { Arc::from_raw(whole.cast()) })
    }
}

/// An object that C passes, unless the checker knows that it has been destroyed.
pub fn usable<T>(handle: &Handle<T>) -> Result<Live<T>> {
    let object = handle.get()?;
    objects::is_usable("librdmacm", object.as_ptr() as u64)
        .then_some(object)
        .ok_or_else(|| already_explained(Errno::EINVAL))
}

/// Tells the checker. Whatever gets the address next is recorded too, so the memory need not be kept.
pub fn destroyed(address: u64) {
    objects::destroying(address).succeeded(Some(Box::new(())));
}

// SAFETY: an `Id` starts with its public id, and that with the struct.
unsafe impl Shared for rdma_cm_id {
    type Whole = Id;

    const KIND: &str = "rdma_cm_id";

    fn is_inherited(id: &Id) -> bool {
        id.public_id().generation != generation()
    }
}

// SAFETY: a `Channel` starts with the struct.
unsafe impl Shared for rdma_event_channel {
    type Whole = Channel;

    const KIND: &str = "rdma_event_channel";
}
