//! Batches of sends.

#![allow(unsafe_code)]

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Batch, Rejected, SendBatch, SendRequest, SpinGuard, Target, WorkError, operation_bit,
};

use crate::{
    System,
    chain::Chain,
    memory::window_key,
    provider::{Ah, Qp},
    srd,
};

/// What stands for the region when a window is unbound. Some providers read its key all the same.
struct NoRegion(ibv_mr);

// SAFETY: its pointers are null, and it is only read.
unsafe impl Sync for NoRegion {}

// SAFETY: zero is a value of every field.
static NO_REGION: NoRegion = NoRegion(unsafe { std::mem::zeroed() });

/// What a QP of this kind can send by `ibv_post_send`, which has no room for a flush or an atomic
/// write. No verb tells, so this is whatever the device's attributes do not rule out.
pub fn operations(system: &System, kind: ibv_qp_type) -> ibv_qp_create_send_ops_flags {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let connected = sends | writes | windows | IBV_QP_EX_WITH_SEND_WITH_INV;
    let reliable = connected | atomics | IBV_QP_EX_WITH_RDMA_READ;
    let mut operations = match kind {
        IBV_QPT_RC => reliable,
        IBV_QPT_XRC_SEND if system.has_xrc() => reliable,
        IBV_QPT_UC if !system.is_iwarp => connected,
        IBV_QPT_UD if !system.is_iwarp => sends,
        IBV_QPT_DRIVER if system.limits.vendor_id == srd::EFA_VENDOR => sends,
        IBV_QPT_RAW_PACKET => IBV_QP_EX_WITH_SEND,
        _ => ibv_qp_create_send_ops_flags::empty(),
    };
    if system.limits.atomic_cap == IBV_ATOMIC_NONE {
        operations -= atomics;
    }
    if system.limits.max_mw == 0 {
        operations -= windows;
    }
    operations
}

/// A batch of sends.
pub struct Sends<'a> {
    /// What an SRD QP has in place of the chain, from its first request on.
    builder: Option<srd::Builder>,
    chain: SpinGuard<'a, Chain<ibv_send_wr>>,
    system: &'a System,
    qp: &'a Qp,
    /// The SRQ that an XRC QP's next request is for.
    srq: u32,
}

impl<'a> Sends<'a> {
    #[inline(always)]
    pub(crate) fn begin(system: &'a System, qp: &'a Qp) -> Self {
        Self { builder: None, chain: Chain::begin(&qp.sends), system, qp, srq: 0 }
    }

    /// Writes the target into `wr`. The provider follows whatever pointers the opcode and the QP's
    /// kind imply, so the target has to be theirs.
    #[inline(always)]
    fn aim(&self, wr: &mut ibv_send_wr, target: Target<'_, Ah>) -> Result<(), WorkError> {
        let (datagram, binds) = (self.qp.kind == IBV_QPT_UD, wr.opcode == IBV_WR_BIND_MW);
        match target {
            Target::Datagram { ah, qpn: remote_qpn, qkey: remote_qkey } if datagram => {
                wr.wr.ud = ibv_send_ud { ah: ah.0.as_ptr(), remote_qpn, remote_qkey };
            }
            Target::Window { rkey, new_rkey, lkey, address: addr, length, access, .. } if binds => {
                let (mw, mr) = self.window_and_region(rkey, lkey, length)?;
                let mw_access_flags = ibv_access_flags(access);
                let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags };
                wr.bind_mw = ibv_send_bind_mw { mw, rkey: new_rkey, bind_info };
            }
            _ if datagram => return Err(WorkError::Invalid(&"a datagram needs an address handle")),
            _ if binds => return Err(WorkError::Invalid(&"a bind needs a window")),
            Target::None => {}
            Target::Memory { address: remote_addr, rkey } => {
                wr.wr.rdma = ibv_send_rdma { remote_addr, rkey };
            }
            Target::Atomic { address: remote_addr, rkey, compare_add, swap } => {
                wr.wr.atomic = ibv_send_atomic { remote_addr, compare_add, swap, rkey };
            }
            _ => return Err(WorkError::Invalid(&"the opcode does not take that target")),
        }
        Ok(())
    }

    /// The objects of a bind, which C names by pointer.
    fn window_and_region(
        &self,
        rkey: u32,
        lkey: u32,
        length: u64,
    ) -> Result<(*mut ibv_mw, *mut ibv_mr), WorkError> {
        let objects = &self.system.objects;
        let window = objects.windows.by_key(window_key(rkey));
        let window = window.ok_or(WorkError::Invalid(&"no window has the key to bind"))?;
        // The provider reads the window's present key from the window, and not before the post.
        if self.chain.requests().iter().any(|earlier| earlier.bind_mw.mw == window.as_ptr()) {
            return Err(WorkError::Invalid(&"a batch can bind a window only once"));
        }
        // SAFETY: the window is live, and belongs to this request until that completes.
        let kind = unsafe {
            (*window.as_ptr()).rkey = rkey;
            (*window.as_ptr()).mw_type
        };
        let region = match objects.regions.by_key(lkey) {
            Some(region) => region.as_ptr(),
            None if length == 0 && kind == IBV_MW_TYPE_1 => (&raw const NO_REGION.0).cast_mut(),
            None => return Err(WorkError::Invalid(&"no region has the key to bind the window to")),
        };
        Ok((window.as_ptr(), region))
    }
}

impl SendBatch<Ah> for Sends<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let SendRequest { id: wr_id, opcode, flags: send_flags, immediate: imm_data, .. } =
            *request;
        if !self.qp.operations.intersects(operation_bit(opcode)) {
            return Err(WorkError::Opcode(opcode));
        }
        let length = request.checked_length(&self.qp.cap)?;
        if self.qp.kind == IBV_QPT_DRIVER {
            if request.is_inline() && request.sges.len() > 1 {
                return Err(WorkError::TooManySges(1));
            }
            // SAFETY: that is SRD, the request has been checked, and this has the contract of `push`.
            return unsafe {
                self.builder.get_or_insert_with(|| srd::Builder::start(self.qp)).push(request)
            };
        }
        self.chain.check_room()?;
        let mut wr = ibv_send_wr { wr_id, opcode, send_flags, imm_data, ..Default::default() };
        wr.remote_srqn = self.srq;
        self.aim(&mut wr, request.target)?;
        // SAFETY: the room and the QP's limits have been checked, and inline data is readable.
        unsafe {
            if request.is_inline() {
                let copy = [self.chain.keep(request, length)];
                self.chain.push(wr, if length == 0 { &[] } else { &copy });
            } else {
                self.chain.push(wr, request.sges);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn aim_at_srq(&mut self, srq: u32) {
        self.srq = srq;
    }
}

impl Batch for Sends<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        if let Some(builder) = self.builder.take() {
            return builder.commit();
        }
        // SAFETY: the QP is this device's and live, and `push` was promised what requests name.
        unsafe { self.chain.post(self.system.data_path.post_send, self.qp.raw.as_ptr()) }
    }
}
