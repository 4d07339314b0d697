//! Making, answering and ending connections.

use ibvrs_abi::{rdmacm::*, verbs::ibv_event_type};
use ibvrs_core::{Error, Result, rules};

use super::{Id, PublicId, State};
use crate::{
    Address, Ece, Params, PrivateData, Reject,
    params::MessageKind,
    verbs::{Device, QueuePair},
};

impl<F: PublicId> Id<F> {
    /// Sends a request, for a connection or for the number of a UD service's QP.
    pub fn connect(&self, params: Option<Params>) -> Result<()> {
        let state = self.state();
        let params = self.check_params(&state, params, (u8::MAX, u8::MAX))?;
        let (transport, id) = state.transport()?;
        let sent = transport.connect(id, &params, state.local_ece);
        self.explain(&state, sent, MessageKind::Request, &params.private_data)
    }

    /// Accepts the request that this id came with, after connecting its QP.
    pub fn accept(&self, params: Option<Params>) -> Result<()> {
        let state = self.state();
        let params = self.check_params(&state, params, state.requested_depths)?;
        if let Some(qp) = self.public_id.qp().filter(|_| !self.is_datagram()) {
            state.connect_qp(&qp, Some((params.responder_resources, params.initiator_depth)))?;
        }
        let (transport, id) = state.transport()?;
        let ece = Ece { vendor_id: state.remote_ece.vendor_id, ..state.local_ece };
        let sent = transport.accept(id, self.cookie, &params, ece).inspect_err(|_| self.fail_qp());
        self.explain(&state, sent, MessageKind::Reply, &params.private_data)
    }

    /// Refuses a request, or the reply to one.
    pub fn reject(&self, reason: Reject, data: &PrivateData) -> Result<()> {
        let state = self.state();
        let sent = state.transport().and_then(|(transport, id)| transport.reject(id, reason, data));
        self.explain(&state, sent, MessageKind::Rejection, data)
    }

    /// Completes a connection whose QP the caller has moved itself. rdma_establish(3) rules out an id
    /// that has a QP.
    pub fn establish(&self) -> Result<()> {
        let state = self.state();
        if self.public_id.qp().is_some() {
            return Err(Error::invalid("an id with a QP establishes its connection by itself"));
        }
        state.transport().and_then(|(transport, id)| transport.establish(id))
    }

    /// Passes on an event of the QP, such as data that overtook the peer's RTU. See rdma_notify(3).
    pub fn notify(&self, event: ibv_event_type) -> Result<()> {
        self.state().transport().and_then(|(transport, id)| transport.notify(id, event))
    }

    /// Stops the QP and ends the connection, or answers the peer's ending of it. By rdma_disconnect(3),
    /// both ends call this.
    pub fn disconnect(&self) -> Result<()> {
        let state = self.state();
        state.device()?;
        self.public_id.qp().map_or(Ok(()), |qp| state.stop_qp(&qp))?;
        state.transport().and_then(|(transport, id)| transport.disconnect(id))
    }

    /// The accepting end has replied: connects `qp`, and tells that end so.
    pub(super) fn process_reply(&self, state: &mut State<F>, qp: &impl QueuePair) -> Result<()> {
        let (ours, theirs) = (state.local_ece, state.remote_ece);
        qp.set_ece(match theirs.vendor_id {
            0 => Ece { attr_mod: 0, ..ours },
            vendor if vendor == ours.vendor_id => theirs,
            _ => return Err(Error::invalid("the peer answered with another vendor's ECE options")),
        })?;
        state.connect_qp(qp, None)?;
        state.transport().and_then(|(transport, id)| transport.establish(id))?;
        state.local_ece.attr_mod = qp.ece()?.attr_mod;
        Ok(())
    }

    /// Checks the caller's parameters, and fills in the QP and the depths, the latter up to `most`.
    /// rdma_connect(3) bounds the depths by the device's limits, in `RDMA_PS_TCP` only.
    fn check_params(
        &self,
        state: &State<F>,
        params: Option<Params>,
        most: (u8, u8),
    ) -> Result<Params> {
        let (attributes, qp) = (state.device()?.attributes(), self.public_id.qp());
        let checked = self.space == RDMA_PS_TCP;
        if checked && params.is_none() && qp.is_none() {
            return Err(Error::invalid("the id has no QP, so the parameters must name one"));
        }
        let depth = |name, given, limit: u8, most| match given {
            RDMA_MAX_RESP_RES => Ok(limit.min(most)),
            _ if checked => rules::at_most(name, u32::from(given), limit.into()).map(|()| given),
            _ => Ok(given),
        };
        let mut params = params.unwrap_or_default();
        let Params { responder_resources: served, initiator_depth: started, .. } = &mut params;
        *served =
            depth("responder_resources", *served, attributes.max_responder_resources, most.0)?;
        *started = depth("initiator_depth", *started, attributes.max_initiator_depth, most.1)?;
        if let Some(qp) = qp {
            (params.qp_num, params.srq) = (qp.number(), qp.has_srq().into());
        }
        Ok(params)
    }

    /// Finds the cause that the kernel's bare errno hides.
    fn explain(
        &self,
        state: &State<F>,
        sent: Result<()>,
        by: MessageKind,
        data: &[u8],
    ) -> Result<()> {
        sent.map_err(|error| {
            error.explained_by(|| match state.device()?.attributes().is_iwarp() {
                true => Ok(()),
                false if by == MessageKind::Request && state.route.paths.is_empty() => {
                    Err(Error::invalid("the route has not been resolved"))
                }
                false => {
                    let over_ip = !matches!(state.route.source, Some(Address::Ib(_)));
                    by.check(data.len(), self.is_datagram(), over_ip)
                }
            })
        })
    }
}
