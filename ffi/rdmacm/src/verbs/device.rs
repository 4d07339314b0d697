//! An open device, with the PD and the XRC domain that its ids share.

use std::{
    ops::Deref,
    ptr::NonNull,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_bindings::{Owned, done, linked::*, made};
use ibvrs_cm::{
    TransportKind,
    verbs::{Device, DeviceAttributes, DeviceKey},
};
use ibvrs_core::{Errno, Result, generation, lock};

use super::{context::Context, registry};

pub struct OpenDevice {
    pub attributes: DeviceAttributes,
    domains: Mutex<Domains>,
    removed: AtomicBool,
    /// Whether the program has been given the context, and so may have objects of its own on it.
    lent: AtomicBool,
    /// The [`generation`] of the process that opened it.
    opener: u32,
    pub context: Context,
}

/// What the ids of a device share. They count against the limits of the device and of the job's
/// cgroup, so each is made when an id first needs it, and goes with the last.
#[derive(Default)]
struct Domains {
    /// The ids, and the lists that the program holds: with a list, it may keep an id's PD.
    users: usize,
    pd: Option<NonNull<ibv_pd>>,
    xrcd: Option<Owned<ibv_xrcd>>,
}

// SAFETY: the pointer is to a PD, and any thread may call a verb on it.
unsafe impl Send for OpenDevice {}
// SAFETY: as for `Send`.
unsafe impl Sync for OpenDevice {}

impl OpenDevice {
    /// # Safety
    ///
    /// The device is in a list that has not been freed.
    pub unsafe fn new(device: NonNull<ibv_device>) -> Result<Self> {
        // SAFETY: by this function's contract, a list keeps the device alive.
        let (context, transport) =
            unsafe { (Context::open(device)?, (*device.as_ptr()).transport_type) };
        let limits = context.query_device()?;
        // 255 stands for "the most" in a connection's parameters.
        let depth = |limit: i32| limit.clamp(0, 254) as u8;
        let is_ethernet =
            |port| context.port(port).is_ok_and(|port| port.link_layer == IBV_LINK_LAYER_ETHERNET);
        let attributes = DeviceAttributes {
            transport,
            max_qp_wr: limits.max_qp_wr.cast_unsigned(),
            max_initiator_depth: depth(limits.max_qp_init_rd_atom),
            max_responder_resources: depth(limits.max_qp_rd_atom),
            is_kernels: context.is_kernel_device(),
            ethernet: (1..=limits.phys_port_cnt).map(is_ethernet).collect(),
        };
        let (domains, removed, lent) = Default::default();
        Ok(Self { attributes, domains, removed, lent, opener: generation(), context })
    }

    /// The context, for the program.
    pub fn lend_context(&self) -> *mut ibv_context {
        self.lent.store(true, SeqCst);
        self.context.as_ptr()
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(SeqCst)
    }

    fn free(domains: &mut Domains) {
        domains.xrcd = None;
        // A PD on which the program still has regions serves the next id too.
        domains.pd.take_if(|pd| {
            // SAFETY: no id uses the PD, and it is forgotten unless it stays valid. What a removed
            // device refuses goes with the context.
            let freed = done(unsafe { ibv_dealloc_pd(pd.as_ptr()) }, "free the PD");
            !freed.is_err_and(|error| error.errno() == Errno::EBUSY)
        });
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        OpenDevice::free(&mut lock(&self.domains));
    }
}

/// A device in a list that the program holds.
pub struct ListedDevice(Arc<OpenDevice>);

impl ListedDevice {
    pub(super) fn new(open: Arc<OpenDevice>) -> Self {
        lock(&open.domains).users += 1;
        Self(open)
    }
}

impl Deref for ListedDevice {
    type Target = OpenDevice;

    fn deref(&self) -> &OpenDevice {
        &self.0
    }
}

impl Drop for ListedDevice {
    fn drop(&mut self) {
        // As in rdma-core, only the end of an id frees the domains.
        lock(&self.0.domains).users -= 1;
    }
}

/// One id's use of a device. Its clones are for the objects that the library makes for the id.
#[derive(Clone)]
pub struct Verbs(Arc<DeviceUse>);

pub struct DeviceUse {
    open: Arc<OpenDevice>,
    pub pd: NonNull<ibv_pd>,
}

// SAFETY: the pointer is to a PD, and any thread may call a verb on it.
unsafe impl Send for DeviceUse {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceUse {}

impl Verbs {
    pub(super) fn new(open: Arc<OpenDevice>) -> Result<Self> {
        let mut domains = lock(&open.domains);
        let pd = match domains.pd {
            Some(pd) => pd,
            // SAFETY: the context is live.
            None => made(unsafe { ibv_alloc_pd(open.context.as_ptr()) }, "allocate a PD")?,
        };
        domains.pd = Some(pd);
        domains.users += 1;
        drop(domains);
        Ok(Self(Arc::new(DeviceUse { open, pd })))
    }

    pub fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let xrcd = &mut lock(&self.domains).xrcd;
        if xrcd.is_none() {
            // SAFETY: `OpenDevice` frees its domains before it drops its context.
            *xrcd = Some(unsafe { self.context.open_xrcd() }?);
        }
        Ok(xrcd.as_ref().map_or(std::ptr::null_mut(), Owned::as_ptr))
    }
}

impl Drop for DeviceUse {
    fn drop(&mut self) {
        // A forked child shares the kernel's objects with its parent, which still uses them.
        if self.opener != generation() {
            return;
        }
        let mut domains = lock(&self.domains);
        domains.users -= 1;
        if domains.users > 0 {
            return;
        }
        OpenDevice::free(&mut domains);
        drop(domains);
        // Only rsockets have used it, so nothing is left that its removal need wait for.
        if self.is_removed() && !self.lent.load(SeqCst) {
            registry::close(&self.open);
        }
    }
}

impl Deref for Verbs {
    type Target = DeviceUse;

    fn deref(&self) -> &DeviceUse {
        &self.0
    }
}

impl Deref for DeviceUse {
    type Target = OpenDevice;

    fn deref(&self) -> &OpenDevice {
        &self.open
    }
}

impl Device for Verbs {
    /// A process has only the one.
    type Registry = ();

    fn transport_kind((): &()) -> Result<TransportKind> {
        registry::transport_kind()
    }

    fn find((): &(), key: DeviceKey) -> Result<Self> {
        registry::find(key)
    }

    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn set_removed(&self) {
        self.removed.store(true, SeqCst);
    }
}
