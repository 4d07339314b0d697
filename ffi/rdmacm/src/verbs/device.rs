//! An open device, with the PD and the XRC domain that its ids share.

use std::{
    fs::File,
    ops::Deref,
    os::fd::AsRawFd,
    ptr::NonNull,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_cm::{
    Medium,
    verbs::{Device, DeviceKey, Facts},
};
use ibvrs_core::{Result, lock};

use super::{registry, sys::*};

/// A context, which is closed when this is dropped.
pub struct Context(NonNull<ibv_context>);

// SAFETY: verbs may be called from any thread, and at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn as_ptr(&self) -> *mut ibv_context {
        self.0.as_ptr()
    }

    pub fn port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut found = ibv_port_attr::default();
        // SAFETY: the context is live.
        done(unsafe { ibv_query_port(self.as_ptr(), port, &raw mut found) }, "query the port")
            .map(|()| found)
    }

    /// An entry of a port's GID table, unless it is empty.
    pub fn gid(&self, port: u8, index: u32) -> Option<ibv_gid_entry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is live, and the entry has that size.
        let status = unsafe {
            _ibv_query_gid_ex(self.as_ptr(), port.into(), index, &raw mut entry, 0, size)
        };
        (status == 0).then_some(entry)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing of ours uses it, and the program was told that its device is gone.
        unsafe { ibv_close_device(self.as_ptr()) };
    }
}

pub struct Open {
    pub facts: Facts,
    pub pd: NonNull<ibv_pd>,
    xrcd: Mutex<Option<NonNull<ibv_xrcd>>>,
    removed: AtomicBool,
    pub context: Context,
}

// SAFETY: as for `Context`.
unsafe impl Send for Open {}
// SAFETY: as for `Context`.
unsafe impl Sync for Open {}

impl Open {
    /// # Safety
    ///
    /// The device is in a list that has not been freed.
    pub unsafe fn new(device: NonNull<ibv_device>) -> Result<Self> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: the caller's promise, and then the context is live.
        let (context, transport) = unsafe {
            let context = Context(made(ibv_open_device(device.as_ptr()), "open the device")?);
            done(ibv_query_device(context.as_ptr(), &raw mut limits), "query the device")?;
            (context, (*device.as_ptr()).transport_type)
        };
        // 255 stands for "the most" in a connection's terms.
        let depth = |limit: i32| limit.clamp(0, 254) as u8;
        let is_ethernet =
            |port| context.port(port).is_ok_and(|port| port.link_layer == IBV_LINK_LAYER_ETHERNET);
        let facts = Facts {
            transport,
            max_qp_wr: limits.max_qp_wr.cast_unsigned(),
            max_initiator_depth: depth(limits.max_qp_init_rd_atom),
            max_responder_resources: depth(limits.max_qp_rd_atom),
            // SAFETY: the context is live. Only shm0 has no file of the kernel's.
            has_link: unsafe { (*context.as_ptr()).cmd_fd } >= 0,
            ethernet: (1..=limits.phys_port_cnt).map(is_ethernet).collect(),
        };
        // SAFETY: the context is live.
        let pd = made(unsafe { ibv_alloc_pd(context.as_ptr()) }, "allocate a PD")?;
        Ok(Self { facts, pd, xrcd: Mutex::default(), removed: false.into(), context })
    }

    pub fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let xrcd = &mut *lock(&self.xrcd);
        if xrcd.is_none() {
            // SAFETY: the context is live.
            *xrcd = Some(unsafe { open_xrcd(self.context.as_ptr()) }?);
        }
        Ok(xrcd.map_or(std::ptr::null_mut(), NonNull::as_ptr))
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(SeqCst)
    }

    /// Lets go of the kernel's files, which is what the removal of the device waits for.
    ///
    /// The context's memory stays, since programs free their own PDs and CQs after their last id.
    /// So that those calls cannot reach another file, the numbers stay taken, by one that refuses.
    fn disconnect(&self) {
        let Ok(nothing) = File::open("/dev/null") else { return };
        let context = self.context.as_ptr();
        // SAFETY: the context is live, and owns the two descriptors.
        unsafe {
            for fd in [(*context).cmd_fd, (*context).async_fd] {
                libc::dup3(nothing.as_raw_fd(), fd, libc::O_CLOEXEC);
            }
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: nothing uses them any more. What the device refuses goes with the context.
        unsafe {
            lock(&self.xrcd).take().map(|xrcd| close_xrcd(self.context.as_ptr(), xrcd));
            ibv_dealloc_pd(self.pd.as_ptr());
        }
    }
}

/// A use of an open device, by an id or by a list that the program holds.
#[derive(Clone)]
pub struct Verbs(pub(super) Arc<Use>);

/// What all the uses of a device share. The registry keeps the device open without one.
pub struct Use(pub(super) Arc<Open>);

impl Drop for Use {
    fn drop(&mut self) {
        // With no other owner the context is about to be closed properly.
        if self.0.is_removed() && Arc::strong_count(&self.0) > 1 {
            self.0.disconnect();
        }
    }
}

impl Deref for Verbs {
    type Target = Open;

    fn deref(&self) -> &Open {
        &self.0.0
    }
}

impl Device for Verbs {
    /// A process has only the one.
    type Registry = ();

    fn medium((): &()) -> Result<Medium> {
        registry::medium()
    }

    fn find((): &(), key: DeviceKey) -> Result<Self> {
        registry::find(key)
    }

    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn set_removed(&self) {
        self.removed.store(true, SeqCst);
    }
}
