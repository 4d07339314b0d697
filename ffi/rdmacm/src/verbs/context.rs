//! An open context, and the verbs that are called on it.

use std::ptr::NonNull;

use ibvrs_abi::verbs::*;
use ibvrs_bindings::{DataOps, Owned, done, extended_slots, linked::*, made, offered};
use ibvrs_core::Result;

/// A context, which is closed when this is dropped.
pub struct Context(Owned<ibv_context>);

impl Context {
    /// # Safety
    ///
    /// The device is in a list that has not been freed.
    pub unsafe fn open(device: NonNull<ibv_device>) -> Result<Self> {
        // SAFETY: the list keeps the device alive during the call, and then the context does.
        unsafe {
            let context = ibv_open_device(device.as_ptr());
            Owned::new(context, ibv_close_device, (), "open the device").map(Self)
        }
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.0.as_ptr()
    }

    /// The slots as they are now. The program has the context too, and may have replaced one.
    fn slots(&self) -> verbs_context {
        // SAFETY: the context is live.
        unsafe { extended_slots(self.as_ptr()) }
    }

    pub fn data_ops(&self) -> Result<DataOps> {
        // SAFETY: the context is live, and no verb writes to its table.
        DataOps::of(unsafe { &(*self.as_ptr()).ops })
    }

    /// Whether it has a file of the kernel's, as every device's has but shm0's.
    pub fn is_kernel_device(&self) -> bool {
        // SAFETY: the context is live.
        unsafe { (*self.as_ptr()).cmd_fd >= 0 }
    }

    pub fn query_device(&self) -> Result<ibv_device_attr> {
        let mut found = ibv_device_attr::default();
        // SAFETY: the context is live.
        let status = unsafe { ibv_query_device(self.as_ptr(), &raw mut found) };
        done(status, "query the device").map(|()| found)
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

    /// `ibv_create_qp_ex`.
    ///
    /// # Safety
    ///
    /// `init` is valid as far as its mask says, and the objects that it names are live.
    pub unsafe fn create_qp(&self, init: *mut ibv_qp_init_attr_ex) -> Result<NonNull<ibv_qp>> {
        // SAFETY: only fields that the mask covers are read, and the extended struct starts with the
        // plain one.
        let qp = unsafe {
            match (*init).comp_mask {
                IBV_QP_INIT_ATTR_PD => ibv_create_qp((*init).pd, init.cast()),
                _ => offered(self.slots().create_qp_ex, "extended QPs")?(self.as_ptr(), init),
            }
        };
        made(qp, "create the QP")
    }

    /// `ibv_create_srq_ex`.
    ///
    /// # Safety
    ///
    /// As for [`create_qp`](Self::create_qp), and the mask has `IBV_SRQ_INIT_ATTR_TYPE`.
    pub unsafe fn create_srq(&self, init: *mut ibv_srq_init_attr_ex) -> Result<NonNull<ibv_srq>> {
        // SAFETY: only fields that the mask covers are read, and the extended struct starts with the
        // plain one.
        let srq = unsafe {
            let plain = (*init).comp_mask == IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
            match (*init).srq_type {
                IBV_SRQT_BASIC if plain => ibv_create_srq((*init).pd, init.cast()),
                _ => offered(self.slots().create_srq_ex, "extended SRQs")?(self.as_ptr(), init),
            }
        };
        made(srq, "create the SRQ")
    }

    /// `ibv_open_xrcd`, of a domain that is this process's alone.
    ///
    /// # Safety
    ///
    /// The result is dropped before `self`.
    pub(super) unsafe fn open_xrcd(&self) -> Result<Owned<ibv_xrcd>> {
        let slots = self.slots();
        let (open, close) = offered(slots.open_xrcd.zip(slots.close_xrcd), "XRC")?;
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut init = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: the context is live, and outlives the domain by this function's contract.
        unsafe { Owned::new(open(self.as_ptr(), &raw mut init), close, (), "open an XRC domain") }
    }
}
