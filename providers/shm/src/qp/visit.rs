//! Carrying out requests on the peer's QP, under its claim.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;

use super::{
    Obstacle,
    access::Access,
    link::Route,
    mailboxes::Mailboxes,
    pending::{Pending, Request},
    target::Target,
};
use crate::{
    fabric::Peer,
    node::Node,
    os::Direction,
    shared::{Envelope, Held, Message, Places, QpRecord, Receive, SRQ, Standing, Urgency},
};

pub struct Visit<'a> {
    pub node: &'a Node,
    /// The PD of our own QP.
    pub pd: u32,
    pub route: &'a Route,
    pub peer: &'a Peer,
    pub record: &'a QpRecord,
    pub target: &'a mut Target,
    pub mailboxes: &'a mut Mailboxes,
    pub psn: &'a mut u32,
    pub held: Option<Held<'a>>,
    /// What the peer has not been told of yet.
    pub news: Option<Urgency>,
}

#[inline(always)]
fn consumes_a_receive(request: &Request) -> bool {
    matches!(
        request.opcode,
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV | IBV_WR_RDMA_WRITE_WITH_IMM
    )
}

impl<'a> Visit<'a> {
    /// Carries out the first pending request and perhaps some more, up to `most`. Returns how many.
    #[inline(always)]
    pub fn carry_out(&mut self, pending: &Pending, most: usize) -> Result<usize, Obstacle> {
        let (request, mut ours) = (&pending.requests[0], Places::new());
        pending.local(self.node, self.pd, request, &mut ours)?;
        let outcome = if self.route.peer_kind == IBV_QPT_XRC_RECV {
            self.through_srq(pending, &mut ours, most)
        } else if consumes_a_receive(request) {
            self.two_sided(request, &ours).map(|()| 1)
        } else {
            self.place_earlier().and_then(|()| self.access().one_sided(pending, &mut ours, most))
        };
        let count = outcome.inspect_err(|&obstacle| self.fail_peer(obstacle))?;
        for done in pending.requests.iter().take(count) {
            *self.psn = self.route.psn_after(*self.psn, done.length);
        }
        self.record.arrivals.psn.store(*self.psn, Relaxed);
        Ok(count)
    }

    /// Tells the peer of the messages that it has been sent, which the end of the visit does too.
    #[inline(always)]
    pub fn announce(&mut self) {
        if let Some(urgency) = self.news.take() {
            self.peer.segment.announce(self.route.to, urgency);
        }
    }

    #[inline(always)]
    fn access(&self) -> Access<'a> {
        let (node, own_pd, peer, settings) = (self.node, self.pd, self.peer, &self.record.settings);
        let (pd, allowed) =
            (settings.pd.load(Relaxed), ibv_access_flags(settings.access.load(SeqCst)));
        let receive_pd = self.target.pool.as_ref().map_or(pd, |pool| pool.1);
        Access { node, own_pd, peer, pd, receive_pd, qp: self.route.to, allowed }
    }

    /// Fails the peer's QP if its adapter would. An unreliable one just drops what it refuses.
    #[cold]
    fn fail_peer(&mut self, obstacle: Obstacle) {
        let event = match obstacle {
            Obstacle::Unfit(_) => None,
            Obstacle::Refusal(status, _) if self.route.is_reliable() => Some(match status {
                IBV_WC_REM_ACCESS_ERR => IBV_EVENT_QP_ACCESS_ERR,
                IBV_WC_REM_INV_REQ_ERR => IBV_EVENT_QP_REQ_ERR,
                _ => IBV_EVENT_QP_FATAL,
            }),
            _ => return,
        };
        self.record.settings.fail();
        match event {
            Some(event) => self.peer.segment.raise(self.route.to, event),
            None => self.peer.segment.call_attention(self.route.to),
        }
        self.news = Some(Urgency::Solicited);
    }

    fn no_receive(&self) -> Obstacle {
        Obstacle::NoReceive(self.record.settings.rnr_timer.load(Relaxed))
    }

    /// Takes the peer's next receive, and returns its index.
    #[inline(always)]
    fn take_receive(&mut self) -> Result<u16, Obstacle> {
        let (ordinal, target) = (self.record.arrivals.messages.load(Relaxed), &mut *self.target);
        let Some((pool, _)) = &target.pool else {
            return target
                .inbox
                .has_receive(ordinal)
                .then_some(ordinal as u16)
                .ok_or_else(|| self.no_receive());
        };
        let is_full = |completed| ordinal.wrapping_sub(completed) >= target.inbox.shape().depth;
        if is_full(target.completed) {
            target.completed = self.record.placement.completed.load(Acquire);
            if is_full(target.completed) {
                self.peer.segment.call_attention(self.route.to);
                return Err(Obstacle::Busy("the peer is stopped, and its inbox is full"));
            }
        }
        self.peer
            .take_receive(pool, &self.node.member, self.route.to)
            .ok_or_else(|| self.no_receive())
    }

    #[inline(always)]
    fn receive(&self, index: u16) -> Receive<'_> {
        match &self.target.pool {
            Some((shared, _)) => shared.pool.receive(index),
            None => self.target.inbox.receive(index.into()),
        }
    }

    #[inline(always)]
    fn two_sided(&mut self, request: &Request, ours: &Places) -> Result<(), Obstacle> {
        let (message, mut theirs) = (request.message(self.take_receive()?), Places::new());
        let may_carry = matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
            && self
                .access()
                .destination(
                    self.receive(message.receive),
                    message.length,
                    Standing::Valid,
                    &mut theirs,
                )
                .is_ok()
            && !theirs.on_demand;
        let (record, is_shared) = (self.record, || theirs.shared);
        // SAFETY: our buffers are registered or inline, and add up to the request's length.
        if may_carry && unsafe { self.target.try_carry(record, message, &ours.spans, is_shared) } {
            self.news = self.news.max(Some(message.urgency()));
            return Ok(());
        }
        self.land(request, ours, message)
    }

    /// Puts the data in place, and then adds the message.
    #[inline(never)]
    fn land(&mut self, request: &Request, ours: &Places, message: Message) -> Result<(), Obstacle> {
        let outcome = self
            .place_earlier()
            .and_then(|()| self.access().land(request, ours, self.receive(message.receive)));
        match (consumed_by(message, outcome), &self.target.pool) {
            (Some(message), _) => {
                self.target.inbox.add(&self.record.arrivals, message);
                self.news = self.news.max(Some(message.urgency()));
            }
            (None, Some((pool, _))) => self.peer.return_receive(pool, message.receive),
            (None, None) => {}
        }
        outcome
    }

    /// An XRC request goes on to the SRQ that it names, whose process and PD are the ones that count.
    #[inline(never)]
    fn through_srq(
        &mut self,
        pending: &Pending,
        ours: &mut Places,
        most: usize,
    ) -> Result<usize, Obstacle> {
        const NO_SRQ: Obstacle =
            Obstacle::Refusal(IBV_WC_REM_INV_REQ_ERR, "the peer's XRC domain has no such SRQ");

        let (request, node, access, no_receive) =
            (&pending.requests[0], self.node, self.access(), self.no_receive());
        let srq = self.mailboxes.find(node, SRQ, request.srq & 0xff_ffff).map_err(|obstacle| {
            match obstacle {
                Obstacle::Busy(_) => obstacle,
                _ if !self.peer.segment.pulse.beats() => Obstacle::PeerGone,
                _ => NO_SRQ,
            }
        })?;
        let (record, lanes) = (srq.record(), &srq.record().arrivals.lanes);
        let lane = (lanes.iter().find_map(|lane| lane.try_take(&node.member)))
            .or_else(|| lanes.iter().find_map(|lane| lane.take(&node.member)));
        let _lane = lane.ok_or(Obstacle::Busy("stopped processes are using the peer's SRQ"))?;
        srq.peer.segment.note_busy(srq.number);
        if !srq.is_ready() || record.own.xrcd.load(Relaxed) != self.record.own.xrcd.load(Relaxed) {
            return Err(NO_SRQ);
        }
        let pd = record.settings.pd.load(Relaxed);
        let access = Access { peer: &srq.peer, pd, receive_pd: pd, ..access };
        if !consumes_a_receive(request) {
            return access.one_sided(pending, ours, most);
        }
        let message = request.message(srq.take_receive(node).ok_or(no_receive)?);
        let outcome = access.land(request, ours, srq.pool.pool.receive(message.receive));
        let envelope = Envelope { from: self.route.from, to: self.route.to, sl: self.route.sl };
        match consumed_by(message, outcome) {
            // SAFETY: the letter carries no data.
            Some(message) => unsafe { srq.deliver(message, envelope, Default::default(), None) },
            None => srq.peer.return_receive(&srq.pool, message.receive),
        }
        outcome.map(|()| 1)
    }

    /// Puts our earlier sends in place, which the peer may not have polled for, so that the access
    /// about to be made comes after them.
    #[inline(always)]
    fn place_earlier(&mut self) -> Result<(), Obstacle> {
        if self.target.unplaced {
            self.place_inbox()?;
            self.target.unplaced = false;
        }
        Ok(())
    }

    #[inline(never)]
    fn place_inbox(&self) -> Result<(), Obstacle> {
        let (placement, sent) =
            (&self.record.placement, self.record.arrivals.messages.load(Relaxed));
        if placement.messages.load(Acquire) == sent {
            return Ok(());
        }
        let _placing = (placement.claim.take_soon(&self.node.member))
            .ok_or(Obstacle::Busy("the peer is stopped in the middle of a poll"))?;
        for _ in 0..self.target.inbox.shape().depth {
            let ordinal = placement.messages.load(Relaxed);
            let Some(arrival) = self.target.inbox.arrival(ordinal) else { break };
            if let Some(data) = arrival.data {
                let (access, length, mut theirs) =
                    (self.access(), data.length as u32, Places::new());
                (access.destination(
                    self.receive(arrival.message.receive),
                    length,
                    Standing::Revoked,
                    &mut theirs,
                ))
                .map_err(|_| {
                    Obstacle::Refusal(IBV_WC_REM_OP_ERR, "the peer's shared state is corrupt")
                })?;
                access.copy_all(Direction::ToPeer, &[data], &theirs, length)?;
            }
            arrival.mark_placed(ordinal, placement);
        }
        Ok(())
    }
}

/// The message that a receive completes with after this outcome, or `None` if it stays unused.
fn consumed_by(message: Message, outcome: Result<(), Obstacle>) -> Option<Message> {
    match outcome {
        Ok(()) => Some(message),
        Err(Obstacle::Unfit(unfit)) => Some(message.failed(unfit.status())),
        Err(_) => None,
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // First, so that the peer does not find the QP in use when it comes to flush it.
        self.held = None;
        self.announce();
    }
}
