//! Moving an id's QP through its states, with the attributes that the transport gives.

use ibvrs_abi::verbs::*;
use ibvrs_core::Result;

use super::{Id, PublicId, State};
use crate::{
    Ece,
    verbs::{Device, QueuePair},
};

impl<F: PublicId> Id<F> {
    /// The attributes that take a QP to `to`, for a caller that moves its own.
    pub fn qp_attributes(&self, to: ibv_qp_state) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        self.state().transport().and_then(|(transport, id)| transport.qp_attributes(id, to))
    }

    /// Readies a new QP for this id: a UD one to send, any other to take receives.
    pub fn prepare_qp(&self, qp: &impl QueuePair) -> Result<()> {
        let state = &mut *self.state();
        let (ours, theirs) = (qp.ece()?, state.remote_ece);
        state.local_ece = ours;
        if theirs.vendor_id != 0 {
            // Another vendor's options mean nothing here.
            let attr_mod = if theirs.vendor_id == ours.vendor_id { theirs.attr_mod } else { 0 };
            qp.set_ece(Ece { attr_mod, ..ours })?;
        }
        state.advance(qp, IBV_QPS_INIT, |_| ())?;
        if self.is_datagram() {
            enter(qp, IBV_QPS_RTR)?;
            let ready = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() };
            qp.modify(&ready, IBV_QP_STATE | IBV_QP_SQ_PSN)?;
        }
        if theirs.vendor_id != 0 {
            state.local_ece.attr_mod = qp.ece()?.attr_mod;
        }
        Ok(())
    }

    /// The ECE options to offer, for a caller that moves its own QP.
    pub fn set_local_ece(&self, ece: Ece) {
        self.state().local_ece = ece;
    }

    /// Those that the peer offered.
    pub fn remote_ece(&self) -> Ece {
        self.state().remote_ece
    }

    /// Flushes the QP, if there is one. A failure leaves nothing to do: it is being given up.
    pub(super) fn fail_qp(&self) {
        if let Some(qp) = self.public_id.qp() {
            let _ = enter(&qp, IBV_QPS_ERR);
        }
    }
}

impl<F: PublicId> State<F> {
    fn advance(
        &self,
        qp: &impl QueuePair,
        to: ibv_qp_state,
        adjust: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<()> {
        let (transport, id) = self.transport()?;
        let (mut attributes, mask) = transport.qp_attributes(id, to)?;
        adjust(&mut attributes);
        qp.modify(&attributes, mask)
    }

    /// Connects the QP to the peer's. The accepting end gives the depths that it is about to offer.
    pub(super) fn connect_qp(&self, qp: &impl QueuePair, depths: Option<(u8, u8)>) -> Result<()> {
        // The access rights depend on what the peer asked for, so INIT is entered again.
        self.advance(qp, IBV_QPS_INIT, |_| ())?;
        self.advance(qp, IBV_QPS_RTR, |attributes| {
            attributes.max_dest_rd_atomic = depths.map_or(attributes.max_dest_rd_atomic, |d| d.0);
        })?;
        self.advance(qp, IBV_QPS_RTS, |attributes| {
            attributes.max_rd_atomic = depths.map_or(attributes.max_rd_atomic, |d| d.1);
        })
    }

    /// Stops the QP for a disconnection. On iWARP, draining it is what closes TCP in good order.
    pub(super) fn stop_qp(&self, qp: &impl QueuePair) -> Result<()> {
        enter(qp, if self.device()?.attributes().is_iwarp() { IBV_QPS_SQD } else { IBV_QPS_ERR })
    }
}

pub fn enter(qp: &impl QueuePair, qp_state: ibv_qp_state) -> Result<()> {
    qp.modify(&ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
}
