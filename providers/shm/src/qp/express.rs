//! The short way for a request that is posted alone, with one buffer, on a connection that is in
//! good order. It can only succeed: at the first thing out of the ordinary it gives up, and the
//! request joins the queue, whose code knows every error.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;
use ibvrs_core::{SendRequest, Target};

use super::{Ah, Qp, link::Link, pending::message};
use crate::{
    limits::MAX_MESSAGE,
    node::Node,
    os::{self, Direction, Span},
    shared::{Control, Need, Standing},
};

impl Link {
    /// Carries out a send, a write or a read, with every check that a [`Visit`](super::visit::Visit)
    /// makes. If it returns `None`, the request can be done again from its start.
    ///
    /// # Safety
    ///
    /// Inline data is readable. The caller has the send queue's lock, and no request is pending.
    #[inline(always)]
    pub unsafe fn express(
        &mut self,
        node: &Node,
        qp: &Qp,
        request: &SendRequest<'_, Ah>,
    ) -> Option<()> {
        let (Some(peer), Some(target), [sge]) = (&self.peer, &mut self.target, request.sges) else {
            return None;
        };
        let (route, length) = (&self.route, sge.length);
        // Found once: after each atomic step the compiler would follow the pointers again.
        let (own, segment): (&Control, &Control) = (&node.segment, &peer.segment);
        let (from, to, generation) = (qp.number, route.to, target.generation);
        let record = segment.qp(to);
        let (settings, arrivals) = (&record.settings, &record.arrivals);
        // What else a visit looks at cannot change within a generation.
        let is_same = || settings.generation.load(Relaxed) == generation;
        if !route.is_plain || node.member.port().is_disturbed() || !is_same() {
            return None;
        }
        let _sending = qp.sending.take_alone(&node.member);
        let visit = arrivals.visit.try_take(&node.member)?;
        os::fence_after_exchange();
        own.note_busy(from);
        segment.note_busy(to);
        let answers = settings.is_ready() && is_same() && segment.pulse.beats();
        let in_step =
            settings.pkey_index.load(Relaxed) == 0 && arrivals.psn.load(Relaxed) == self.psn;
        if !answers || !in_step || !(1..=MAX_MESSAGE).contains(&length) {
            return None;
        }

        let reads = request.opcode == IBV_WR_RDMA_READ;
        let ours = match request.is_inline() {
            true => Span { address: sge.addr as usize, length: length as usize },
            false => {
                let access = if reads { IBV_ACCESS_LOCAL_WRITE } else { ibv_access_flags::empty() };
                let need = Need::local(qp.domain().0, access, Standing::Valid);
                own.keys.resident(*sge, need)?.span
            }
        };
        let pd = settings.pd.load(Relaxed);
        let news = match (request.opcode, request.target) {
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, _) => {
                let ordinal = arrivals.messages.load(Relaxed);
                if target.pool.is_some() || !target.inbox.has_receive(ordinal) {
                    return None;
                }
                let need = Need::local(pd, IBV_ACCESS_LOCAL_WRITE, Standing::Valid);
                let theirs = target.inbox.receive(ordinal).first(length, &segment.keys, need)?;
                let SendRequest { opcode, flags, immediate, .. } = *request;
                let message = message(opcode, flags, immediate, length, ordinal as u16);
                // SAFETY: our buffer is registered or inline, and as long as the message.
                unsafe { target.try_carry(record, message, &[ours], || theirs.is_shared()) }
                    .then_some(Some(message.urgency()))?
            }
            (IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ, Target::Memory { address, rkey }) => {
                let (way, access) = match reads {
                    true => (Direction::FromPeer, IBV_ACCESS_REMOTE_READ),
                    false => (Direction::ToPeer, IBV_ACCESS_REMOTE_WRITE),
                };
                let allowed = ibv_access_flags(settings.access.load(SeqCst));
                if target.unplaced || !allowed.contains(access) {
                    return None;
                }
                let need = Need { pd, qp: to, access, standing: Standing::Valid };
                let theirs = segment.keys.translate(rkey, address, length.into(), need).ok()?;
                // SAFETY: both buffers were checked for this access, under the claims that we hold.
                unsafe { peer.copy_one(way, ours, theirs.span, theirs.is_shared()) }
                    .then_some(None)?
            }
            _ => return None,
        };
        self.psn = route.psn_after(self.psn, length);
        arrivals.psn.store(self.psn, Relaxed);
        drop(visit);
        if let Some(urgency) = news {
            segment.announce(to, urgency);
        }
        Some(())
    }
}
