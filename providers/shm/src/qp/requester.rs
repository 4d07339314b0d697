//! Finding a request's responder: the connected QP, the SRQ behind an XRC QP, or a datagram's QPs.

use std::{sync::Arc, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, log};

use super::{
    fast::MappedPath,
    pending::{Aim, Buffers, Request},
    route::Route,
    transfer::{Job, Transfer},
};
use crate::{
    context::Context,
    fabric::{Peer, PeerCache},
    limits::QP_INDEX_BITS,
    responder::{Data, Reason},
    shared::{Packet, SRQ},
    subnet::Port,
};

/// A QP's side of its traffic.
#[derive(Default)]
pub struct Requester {
    pub route: Route,
    /// The packet sequence number of the next request.
    pub(super) psn: u32,
    pub(super) fast_path: Option<MappedPath>,
    /// The subnet's epoch in which a request last found nothing in its way to the peer, or 0.
    pub(super) clear_at: u64,
    /// The endpoint of the connected QP.
    pub(super) peer: Option<Arc<Peer>>,
    /// Those of the UD QPs or XRC SRQs that it has sent to.
    pub(super) others: PeerCache,
    /// The rest is of the request that is being carried out.
    pub(super) transfer: Transfer,
    pub(super) stage: Stage,
}

/// How far a request with several responders has come.
#[derive(Clone, Copy, Default)]
pub(super) enum Stage {
    #[default]
    First,
    /// The XRC QP has passed it on.
    Srq,
    /// The SRQ has refused it, and the XRC QP is still to fail.
    Refused(Reason),
    /// The entries of the multicast groups before this one are done.
    Member(usize),
}

/// What comes of a request whose responder's endpoint cannot be mapped.
#[cold]
pub(super) fn unmappable(error: Error, if_absent: Reason) -> Reason {
    if error.errno() == Errno::ENOENT {
        return if_absent;
    }
    log::warn(format_args!("{error}"));
    Reason::Local(IBV_WC_LOC_QP_OP_ERR, "the peer's shared memory cannot be mapped")
}

pub(super) const NOBODY: Reason = Reason::Timeout("no process has the destination QP");

impl Requester {
    pub fn set_route(&mut self, route: Route, changed: ibv_qp_attr_mask) {
        (self.route, self.clear_at) = (route, 0);
        self.fast_path.iter_mut().for_each(MappedPath::forget);
        if changed.contains(IBV_QP_SQ_PSN) {
            self.psn = route.first_psn;
        }
        if changed.contains(IBV_QP_AV) {
            (self.fast_path, self.peer) = (None, None);
        }
    }

    /// Maps the endpoint of the peer's QP.
    pub fn connect(&mut self, context: &Context) -> ibvrs_core::Result<()> {
        let peer = context.peer(self.route.to >> QP_INDEX_BITS)?;
        (self.fast_path, self.peer) = (MappedPath::towards(context, &peer), Some(peer));
        Ok(())
    }

    /// The port that a request goes to, if that is one port and is known.
    pub fn destination(&mut self, context: &Context, request: &Request) -> Option<&Port> {
        match request.aim {
            _ if request.is_local() => None,
            Aim::Datagram { qp, .. } => {
                Some(&self.others.get(context, qp >> QP_INDEX_BITS).ok()?.port)
            }
            _ => {
                self.peer.is_none().then(|| self.connect(context));
                Some(&self.peer.as_ref()?.port)
            }
        }
    }

    /// Forgets the first request, which has ended in any way.
    #[inline]
    pub fn finish(&mut self) {
        self.transfer.clear();
        self.stage = Stage::First;
    }

    /// Whether nothing has been done for the first request.
    #[inline(always)]
    pub fn is_fresh(&self) -> bool {
        self.transfer.progress.is_accepted == 0 && !self.transfer.is_staged()
    }

    /// Carries out the first request, or goes on with it. `patience` is for a [`Job`].
    pub fn send(
        &mut self,
        context: &Context,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        buffers.check_length()?;
        if self.route.peer_kind == IBV_QPT_UD {
            return self.send_datagram(context, buffers, patience);
        }
        let packet = &self.route.address_in_full(context, buffers.request.packet(), self.psn);
        let outcome = self.send_connected(context, packet, buffers, patience);
        match outcome {
            Ok(()) => self.psn = packet.next_psn,
            // An adapter would have found what is wrong at our own end without the peer.
            Err(Reason::Timeout(_) | Reason::PeerGone) if !packet.reads() => {
                buffers.list(context, packet, &mut Data::new(0))?;
            }
            Err(_) => {}
        }
        outcome
    }

    fn send_connected(
        &mut self,
        context: &Context,
        packet: &Packet,
        buffers: Buffers<'_>,
        patience: Duration,
    ) -> Result<(), Reason> {
        if self.peer.is_none() {
            self.connect(context).map_err(|error| unmappable(error, NOBODY))?;
        }
        let (route, peer) = (&self.route, self.peer.as_deref().ok_or(NOBODY)?);
        let (subnet, ours, theirs) = (context.endpoint.subnet(), &*context.port, &*peer.port);
        let epoch = subnet.epoch();
        let is_clear = epoch == self.clear_at || {
            ours.reaches(&route.path, theirs).map_err(Reason::Timeout)?;
            ours.link_to(theirs).is_clear()
                && theirs.link_to(ours).is_clear()
                && !subnet.directory.countdown.watches(ours, route.from)
        };
        let job = Job { context, peer, packet, buffers, patience };
        if packet.kind == IBV_QPT_XRC_RECV {
            return through_xrc(&mut self.transfer, &mut self.stage, &mut self.others, &job);
        }
        self.transfer.run(&job)?;
        if is_clear {
            self.clear_at = epoch;
            self.learn(buffers.pd, packet);
        }
        Ok(())
    }
}

/// The QP checks the request and the SRQ carries it out. They may be in two processes.
fn through_xrc(
    transfer: &mut Transfer,
    stage: &mut Stage,
    others: &mut PeerCache,
    job: &Job<'_>,
) -> Result<(), Reason> {
    const NO_SRQ: Reason =
        Reason::Nak(IBV_WC_REM_INV_REQ_ERR, "the peer's XRC domain has no such SRQ");

    if let Stage::First = stage {
        if !job.packet.reads() {
            job.buffers.list(job.context, job.packet, &mut Data::new(0))?;
        }
        transfer.run(job)?;
        transfer.turn();
        *stage = Stage::Srq;
    }
    if let Stage::Srq = stage {
        let packet = &Packet { kind: SRQ, to: job.buffers.request.srq & 0xff_ffff, ..*job.packet };
        let is_on_its_adapter = |srq: &&Arc<Peer>| srq.port.number() == job.peer.port.number();
        let peer = (others.get(job.context, packet.to >> QP_INDEX_BITS))
            .map_err(|it| unmappable(it, NO_SRQ))
            .and_then(|peer| Some(peer).filter(is_on_its_adapter).ok_or(NO_SRQ));
        *stage = match peer.and_then(|peer| transfer.run(&Job { peer, packet, ..*job })) {
            Err(_) if !job.peer.is_alive() => return Err(Reason::PeerGone),
            Err(Reason::PeerGone) => Stage::Refused(NO_SRQ),
            Err(reason @ (Reason::Nak(..) | Reason::Failed(..))) => Stage::Refused(reason),
            // The next try starts at the QP, which may have failed by then.
            Err(reason @ (Reason::Rnr(_) | Reason::Timeout(_))) => {
                transfer.turn();
                *stage = Stage::First;
                return Err(reason);
            }
            outcome => return outcome,
        };
        transfer.turn();
    }
    let Stage::Refused(reason) = *stage else { unreachable!("a connection has no members") };
    match transfer
        .run(&Job { packet: &Packet { refusal: reason.encode() as u16, ..*job.packet }, ..*job })
    {
        Err(later @ (Reason::Busy | Reason::HandedOver)) => Err(later),
        _ => Err(reason),
    }
}
