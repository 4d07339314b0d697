//! Membership of multicast groups.

use std::sync::Arc;

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Result};

use super::{Id, PublicId, new_cookie};
use crate::{Address, Outstanding, acks::Acks, transport::Handle, verbs::QueuePair};

pub struct Group {
    pub cookie: Cookie,
    /// The caller's word, which the group's events carry.
    pub tag: usize,
    pub acks: Arc<Acks>,
    address: Address,
    /// `None` from the moment it is left, until its last event has been acknowledged.
    handle: Option<Handle>,
    role: rdma_cm_mc_join_flags,
    /// The group's GID and LID, once the id's QP is attached to them.
    attached: Option<(ibv_gid, u16)>,
}

impl Group {
    /// The subnet has granted the membership. Only a full member receives.
    pub fn joined(&mut self, qp: Option<impl QueuePair>, at: &ibv_ah_attr) -> Result<()> {
        let receives = self.role == RDMA_MC_JOIN_FLAG_FULLMEMBER && self.handle.is_some();
        if let Some(qp) = qp.filter(|_| receives) {
            qp.attach(&at.grh.dgid, at.dlid)?;
            self.attached = Some((at.grh.dgid, at.dlid));
        }
        Ok(())
    }
}

impl<F: PublicId> Id<F> {
    /// Starts to join a group. The event that says so carries `tag`.
    pub fn join(
        self: &Arc<Self>,
        address: &Address,
        role: rdma_cm_mc_join_flags,
        tag: usize,
    ) -> Result<()> {
        let mut state = self.state();
        let (transport_id, cookie) = (state.transport_id()?, new_cookie());
        transport_id.channel.register(cookie, self);
        let joined =
            transport_id.channel.transport.join(transport_id.handle, cookie, address, role);
        let handle = Some(joined.inspect_err(|_| transport_id.channel.unregister(cookie))?);
        let (address, acks) = (*address, Arc::default());
        state.groups.push(Group { cookie, tag, acks, address, handle, role, attached: None });
        Ok(())
    }

    /// Leaves a group. `wait` is given its events that were read.
    pub fn leave(&self, address: &Address, wait: impl FnOnce(Outstanding)) -> Result<()> {
        let mut state = self.state();
        let channel = state.transport_id()?.channel.clone();
        let mut groups = state.groups.iter_mut().rev().filter(|group| group.address == *address);
        let (handle, group) =
            groups.find_map(|group| Some((group.handle.take()?, group))).ok_or_else(|| {
                Error::new(Errno::EADDRNOTAVAIL, format!("the id has not joined {address}"))
            })?;
        if let Some((qp, (gid, lid))) = self.public_id.qp().zip(group.attached.take()) {
            // The caller may have detached the QP itself.
            let _ = qp.detach(&gid, lid);
        }
        let (cookie, left) = (group.cookie, channel.transport.leave(handle));
        let outstanding = left.map(|reported| group.acks.of(reported));
        drop(state);
        let outcome = outstanding.map(wait);
        self.state().groups.retain(|group| group.cookie != cookie);
        channel.unregister(cookie);
        outcome
    }
}
