//! Batches of receives.

#![allow(unsafe_code)]

use ibvrs_abi::verbs::*;
use ibvrs_bindings::DataOps;
use ibvrs_core::{Batch, RecvBatch, Rejected, SpinGuard, SpinLock, WorkError, checked_length};

use crate::{chain::Chain, object::Raw};

/// What a QP or an SRQ keeps for its receives.
#[derive(Debug)]
pub struct RecvQueue {
    chain: SpinLock<Chain<ibv_recv_wr>>,
    max_sge: u32,
}

/// Whose queue it is.
pub enum Owner<'a> {
    Qp(&'a Raw<ibv_qp>),
    Srq(&'a Raw<ibv_srq>),
}

impl RecvQueue {
    pub fn new(depth: u32, max_sge: u32) -> Self {
        Self { chain: SpinLock::new(Chain::new(depth, max_sge, 0)), max_sge }
    }

    pub fn resize(&self, depth: u32) {
        *self.chain.lock() = Chain::new(depth, self.max_sge, 0);
    }

    #[inline(always)]
    pub(crate) fn begin<'a>(&'a self, data_path: &'a DataOps, owner: Owner<'a>) -> Recvs<'a> {
        Recvs { chain: Chain::begin(&self.chain), max_sge: self.max_sge, data_path, owner }
    }
}

/// A batch of receives.
pub struct Recvs<'a> {
    chain: SpinGuard<'a, Chain<ibv_recv_wr>>,
    max_sge: u32,
    data_path: &'a DataOps,
    owner: Owner<'a>,
}

impl RecvBatch for Recvs<'_> {
    #[inline(always)]
    unsafe fn push(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), WorkError> {
        checked_length(sges, self.max_sge)?;
        self.chain.check_room()?;
        // SAFETY: both conditions have just been checked.
        unsafe { self.chain.push(ibv_recv_wr { wr_id, ..Default::default() }, sges) };
        Ok(())
    }
}

impl Batch for Recvs<'_> {
    #[inline(always)]
    fn commit(mut self) -> Result<(), Rejected> {
        // SAFETY: the queue is this device's and live, and `push` was promised the buffers.
        unsafe {
            match self.owner {
                Owner::Qp(qp) => self.chain.post(self.data_path.post_recv, qp.as_ptr()),
                Owner::Srq(srq) => self.chain.post(self.data_path.post_srq_recv, srq.as_ptr()),
            }
        }
    }
}
