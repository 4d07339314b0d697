//! EFA's SRD QPs. Their reads and writes can be posted only through `ibv_qp_ex`.

#![allow(unsafe_code)]

use std::{mem, sync::Arc};

use ibvrs_abi::{efadv::*, verbs::*};
use ibvrs_bindings::Efadv;
use ibvrs_core::{Rejected, Result, SendRequest, Target, WorkError, errno_of_status};

use crate::{
    System,
    events::Subscriber,
    object::Owned,
    provider::{Ah, Qp},
    status::filled,
};

/// An EFA's `vendor_id`, which is Amazon's number among PCI vendors.
pub const EFA_VENDOR: u32 = 0x1d0f;

impl System {
    /// Makes a QP with all the operations that the adapter has, and notes in `init` what it was granted.
    ///
    /// # Safety
    ///
    /// `pd` and the objects in `init` are live.
    pub(crate) unsafe fn create_srd(
        &self,
        pd: *mut ibv_pd,
        init: &mut ibv_qp_init_attr,
        (sl, subscriber): (u8, Arc<Subscriber>),
    ) -> Result<(Owned<ibv_qp, Arc<Subscriber>>, ibv_qp_create_send_ops_flags)> {
        let (efadv, context) = (Efadv::load()?, self.context.as_ptr());
        let size = size_of::<efadv_device_attr>() as u32;
        // SAFETY: the context is live, and the struct has that size.
        let caps = filled(|attr| unsafe { (efadv.query_device)(context, attr, size) })?.device_caps;
        let mut operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        operations.set(IBV_QP_EX_WITH_RDMA_READ, caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ != 0);
        operations.set(writes, caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE != 0);

        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *init;
        let mut attr = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd,
            send_ops_flags: operations,
            ..Default::default()
        };
        let driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD;
        let mut more = efadv_qp_init_attr { driver_qp_type, sl, ..Default::default() };
        let size = size_of_val(&more) as u32;
        // SAFETY: the objects are live, the struct has that size, and the context outlives the tables.
        let qp = unsafe {
            let create = || (efadv.create_qp_ex)(context, &raw mut attr, &raw mut more, size);
            Owned::new(create, self.verbs.ibv_destroy_qp, subscriber)?
        };
        init.cap = attr.cap;
        Ok((qp, operations))
    }
}

/// Calls one of the functions that a QP was made with.
macro_rules! call {
    ($qp:expr, $function:ident $(, $argument:expr)*) => {
        (*$qp).$function.expect(stringify!($function))($qp $(, $argument)*)
    };
}

/// A send queue between `ibv_wr_start` and `ibv_wr_complete`. Dropping it aborts.
pub struct Builder(*mut ibv_qp_ex);

impl Builder {
    /// # Safety
    ///
    /// The QP is an SRD one, and outlives this.
    pub unsafe fn start(qp: &Qp) -> Self {
        let qp = qp.raw.as_ptr().cast::<ibv_qp_ex>();
        // SAFETY: a QP that is made with operations is an extended one.
        unsafe { call!(qp, wr_start) };
        Self(qp)
    }

    /// # Safety
    ///
    /// As for [`SendBatch::push`](ibvrs_core::SendBatch::push). The QP has the request's operation, and
    /// the data is within its limits.
    #[inline(always)]
    pub unsafe fn push(&mut self, request: &SendRequest<'_, Ah>) -> Result<(), WorkError> {
        let (qp, immediate) = (self.0, request.immediate);
        let is_send = matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM);
        let ((ah, qpn, qkey), (rkey, address)) = match request.target {
            Target::Datagram { ah, qpn, qkey } if is_send => ((ah, qpn, qkey), (0, 0)),
            Target::MemoryAt { .. } if request.is_inline() => {
                return Err(WorkError::Invalid(&"a write on EFA cannot be inline"));
            }
            Target::MemoryAt { ah, qpn, qkey, address, rkey } if !is_send => {
                ((ah, qpn, qkey), (rkey, address))
            }
            _ => return Err(WorkError::Invalid(&"a request on EFA needs an address handle")),
        };
        // SAFETY: the queue is locked, and each function is of an operation that it has.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (request.id, request.flags - IBV_SEND_INLINE);
            match request.opcode {
                IBV_WR_SEND => call!(qp, wr_send),
                IBV_WR_SEND_WITH_IMM => call!(qp, wr_send_imm, immediate),
                IBV_WR_RDMA_READ => call!(qp, wr_rdma_read, rkey, address),
                IBV_WR_RDMA_WRITE => call!(qp, wr_rdma_write, rkey, address),
                _ => call!(qp, wr_rdma_write_imm, rkey, address, immediate),
            }
            match request.sges {
                [only] if request.is_inline() => {
                    call!(qp, wr_set_inline_data, only.addr as _, only.length as usize);
                }
                sges => call!(qp, wr_set_sge_list, sges.len(), sges.as_ptr()),
            }
            call!(qp, wr_set_ud_addr, ah.0.as_ptr(), qpn, qkey);
        }
        Ok(())
    }

    /// The provider takes all the requests or none.
    pub fn commit(self) -> Result<(), Rejected> {
        let qp = mem::ManuallyDrop::new(self).0;
        // SAFETY: the queue is locked, and this unlocks it.
        match unsafe { call!(qp, wr_complete) } {
            0 => Ok(()),
            status => {
                Err(Rejected { accepted: 0, error: WorkError::Kernel(errno_of_status(status)) })
            }
        }
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        // SAFETY: the queue is locked, and this unlocks it.
        unsafe { call!(self.0, wr_abort) }
    }
}
