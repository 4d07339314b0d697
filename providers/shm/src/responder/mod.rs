//! What a responder's adapter would do with a request, done by the requester's thread.
//!
//! Every check comes before the first byte is written. The thread holds a lane meanwhile, which
//! whoever takes a right away waits out or evicts. Each step can be interrupted and taken again.
//! The error classes are those of the InfiniBand specification's "Responder Side Behavior".
//!
//! - `receive`, `atomic`: the requests that are more than a copy.
//! - `data`, `copy`: a request's buffers, and moving their bytes.
//! - `service`: the same work on the responder's own progress thread, for requests that are handed over.

mod atomic;
mod copy;
mod data;
mod reason;
mod receive;
mod service;

use std::{ops::Range, sync::atomic::Ordering::*, time::Duration};

use ibvrs_abi::verbs::*;

use self::{Reason::*, service::Partial};
pub use self::{
    copy::copy_own,
    data::Data,
    reason::{Reason, STOPPED},
    receive::wait_for_queue,
    service::Service,
};
use crate::{
    context::Context,
    fabric::Peer,
    limits::QP_INDEX_BITS,
    os::{Backoff, Direction, Evicted, Poster},
    shared::*,
};

/// A post that other requests have held up for so long returns, and leaves its own to polls and timers.
const PATIENCE: Duration = Duration::from_millis(10);

/// A request on its way to a responder.
pub struct Request<'a> {
    pub context: &'a Context,
    pub poster: &'a Poster,
    pub peer: &'a Peer,
    pub packet: &'a Packet,
    /// The requester's buffers, for all of its bytes or for a piece.
    pub data: &'a Data<'a>,
}

/// One step of a request, in a lane.
struct Responder<'a> {
    request: &'a Request<'a>,
    segment: &'a Segment,
    access: &'a Access<'a>,
    record: &'a QpRecord,
    progress: &'a mut Progress,
    /// On the responder's own progress thread: the receive that the earlier pieces went into.
    partial: Option<&'a mut Option<Partial>>,
}

/// What ends a step early.
enum Break {
    Evicted,
    Wait(Wait),
    /// The responder's program has unmapped the memory.
    Unmapped,
    Reason(Reason),
}

/// What a request leaves its lane to wait for.
enum Wait {
    Lane,
    /// Pages are being unmapped or moved, or a CQ is being given room.
    Moment,
    Atomics,
    /// The lock of the [`Aliases`] with this index.
    Alias(usize),
    /// The receive queue of the record with this number.
    Queue(u32),
}

/// Whether the request is finished.
type Step<T = bool> = Result<T, Break>;

impl From<Evicted> for Break {
    fn from(_: Evicted) -> Self {
        Self::Evicted
    }
}

impl From<Reason> for Break {
    fn from(reason: Reason) -> Self {
        Self::Reason(reason)
    }
}

const UNMAPPED: &str = "the peer has unmapped the registered memory";

impl Request<'_> {
    /// Carries out all of it, or a piece, and returns whether it is finished. `lane` is the usual one.
    #[inline]
    pub fn respond(&self, lane: &mut u8, progress: &mut Progress) -> Result<bool, Reason> {
        self.respond_with(lane, progress, None)
    }

    fn respond_with(
        &self,
        lane: &mut u8,
        progress: &mut Progress,
        mut partial: Option<&mut Option<Partial>>,
    ) -> Result<bool, Reason> {
        let (segment, packet) = (&self.peer.segment, self.packet);
        let writes = if packet.opcode == IBV_WR_RDMA_READ { 0 } else { WRITES };
        let record =
            segment.qp(packet.to).ok_or_else(|| self.unheard("the peer has no such QP"))?.0;
        // Ending an XRC QP waits for the requests to its SRQs, if those are in the same endpoint.
        let qp = if self.is_beside_its_qp() { packet.qp } else { packet.to };
        let (mut backoff, mut evictions) = (Backoff::default(), 0);
        loop {
            let (request, progress, partial) = (self, &mut *progress, partial.as_deref_mut());
            let step = match &segment.lanes.take(lane, self.poster, qp, writes) {
                Some(access) => {
                    Responder { request, segment, access, record, progress, partial }.step()
                }
                None => Err(Break::Wait(Wait::Lane)),
            };
            match step {
                Ok(is_finished) => return Ok(is_finished),
                Err(Break::Reason(reason)) => return Err(reason),
                Err(_) if !self.peer.is_alive() => return Err(PeerGone),
                Err(Break::Wait(what)) if backoff.waited() < PATIENCE => {
                    self.wait(what, &mut backoff)
                }
                Err(Break::Evicted) if evictions < 2 => evictions += 1,
                Err(_) => return Err(Busy),
            }
        }
    }

    fn is_beside_its_qp(&self) -> bool {
        (self.packet.to ^ self.packet.qp) >> QP_INDEX_BITS == 0
    }

    /// What comes of a request that nothing takes.
    #[cold]
    fn unheard(&self, why: &'static str) -> Reason {
        match self.packet.kind {
            SRQ => Nak(IBV_WC_REM_INV_REQ_ERR, "the peer's XRC domain has no such SRQ"),
            _ => Timeout(why),
        }
    }

    #[cold]
    fn wait(&self, what: Wait, backoff: &mut Backoff) {
        let (segment, me, is_overdue) =
            (&self.peer.segment, self.poster.id(), backoff.is_overdue());
        match what {
            Wait::Lane => {
                segment.lanes.sweep();
                backoff.pause();
            }
            Wait::Moment => backoff.pause(),
            Wait::Atomics => segment.atomics.wait(me, backoff, |holder, note| {
                segment.lanes.has_ended(holder, is_overdue).then_some(note)
            }),
            Wait::Alias(index) => atomic::wait_for_alias(self.context, index, me, backoff),
            Wait::Queue(number) => wait_for_queue(segment, number, me, backoff),
        }
    }
}

impl<'a> Responder<'a> {
    fn step(&mut self) -> Step {
        self.admit()?;
        let step = match self.execute() {
            Err(Break::Unmapped) => Err(Nak(IBV_WC_REM_ACCESS_ERR, UNMAPPED).into()),
            step => step,
        };
        if let Err(Break::Reason(Nak(status, why))) = step {
            self.segment.refusal.note(self.request.packet, why);
            self.refuse(status)?;
        }
        step
    }

    /// The checks that an adapter answers with silence.
    fn admit(&mut self) -> Step<()> {
        let (Request { packet, peer, .. }, settings) = (self.request, &self.record.settings);
        let status = settings.status();
        if !peer.is_alive() {
            return Err(PeerGone.into());
        }
        if packet.kind == SRQ {
            let is_in_domain = self.record.requests.xrcd.load(Relaxed) == self.progress.xrcd;
            if !status.is_ready() || settings.kind() != SRQ || !is_in_domain {
                return Err(self.request.unheard("").into());
            }
            let qp = self.segment.qp(packet.qp).filter(|_| self.request.is_beside_its_qp());
            return match qp.is_none_or(|(qp, _)| qp.settings.status().is_ready()) {
                true => Ok(()),
                false => Err(Timeout("the peer's QP is no longer in RTR").into()),
            };
        }
        packet.is_heard(settings, status).map_err(Timeout)?;
        if !peer.port.admits(settings.pkey_index.load(Relaxed), packet.pkey) {
            return Err(Timeout("the P_Keys of the two QPs do not match").into());
        }
        if packet.kind == IBV_QPT_UD {
            return Ok(());
        }

        if self.progress.is_accepted != 0
            && self.progress.generation != settings.generation.load(Relaxed)
        {
            *self.progress = Progress::default();
        }
        let sequence = self.record.requests.sequence();
        // An unreliable QP takes up whatever number a new message has.
        if self.progress.is_accepted == 0 && sequence.psn != packet.psn && packet.kind != IBV_QPT_UC
        {
            return Err(Timeout("the peer's rq_psn differs from this QP's sq_psn").into());
        }
        if !sequence.is_established {
            self.set_sequence(Sequence { is_established: true, ..sequence })?;
            if status.state() == IBV_QPS_RTR {
                self.raise(Some(IBV_EVENT_COMM_EST), false)?;
            }
        }
        Ok(())
    }

    fn execute(&mut self) -> Step {
        let packet = self.request.packet;
        if !matches!(packet.kind, IBV_QPT_UD | SRQ) {
            self.check_against_the_qp()?;
        }
        if packet.kind == IBV_QPT_XRC_RECV {
            return self.pass_to_srq();
        }
        // An atomic on cold pages is a read and a write, between which nothing else may write.
        let (atomics, reads) = (&self.segment.atomics, packet.opcode == IBV_WR_RDMA_READ);
        let exclusive = match !reads && atomics.is_in_demand() {
            true => Some(atomics.try_take(self.access, |_| 0)?.ok_or(Break::Wait(Wait::Atomics))?),
            false => None,
        };
        if packet.consumes_a_receive() {
            return self.receive();
        }
        let is_finished = if packet.is_indivisible() {
            self.atomic(exclusive)?
        } else {
            let theirs = self.remote()?;
            self.accept(None)?;
            self.copy(if reads { Direction::FromPeer } else { Direction::ToPeer }, &theirs, PIECE)?
        };
        if is_finished {
            self.record.requests.served.count(packet);
        }
        Ok(is_finished)
    }

    /// The checks of a connected QP that need no key.
    fn check_against_the_qp(&mut self) -> Step<()> {
        let (packet, settings) = (self.request.packet, &self.record.settings);
        self.progress.access = ibv_access_flags(settings.access.load(Relaxed));
        self.progress.min_rnr_timer = settings.min_rnr_timer.load(Relaxed);
        let mtu = settings.mtu.load(Relaxed);
        let why = if !self.progress.access.contains(packet.rights()) {
            "the qp_access_flags of the peer's QP do not allow it"
        } else if packet.needs_resources() && settings.max_dest_rd_atomic.load(Relaxed) == 0 {
            "the max_dest_rd_atomic of the peer's QP is 0"
        } else if mtu != packet.mtu && packet.length > mtu.min(packet.mtu) {
            // All packets but a message's last must be as long as the path MTU of the QP that gets them.
            const WHY: &str = "the two QPs have different path_mtu, and it needs several packets";
            if packet.opcode == IBV_WR_RDMA_READ {
                return Err(Failed(IBV_WC_BAD_RESP_ERR, WHY).into());
            }
            WHY
        } else {
            return Ok(());
        };
        Err(Nak(IBV_WC_REM_INV_REQ_ERR, why).into())
    }

    /// An XRC request goes on to the SRQ that it names, whose endpoint and PD are the ones that count.
    /// It comes back here if that refuses it.
    fn pass_to_srq(&mut self) -> Step {
        match Some(self.request.packet.refusal.into()).filter(|&code| code != 0).map(Reason::decode)
        {
            None => self.accept(None)?,
            Some(Nak(status, _)) => self.refuse(status)?,
            Some(_) => self.raise(None, true)?,
        }
        self.progress.xrcd = self.record.requests.xrcd.load(Relaxed);
        Ok(true)
    }

    /// Checks the remote key, and finds the bytes that it names.
    fn remote(&self) -> Step<Data<'a>> {
        let (packet, mut theirs) = (self.request.packet, Data::new(0));
        // The key of no bytes is not looked at.
        if packet.length != 0 {
            let (pd, access) = (self.record.settings.pd.load(Relaxed), packet.rights());
            let need = Need { pd, qp: (packet.kind != SRQ).then_some(packet.to), access };
            let bytes = (packet.rkey, packet.address, packet.length.into());
            let found = self.segment.translate(bytes, need);
            theirs.push(found.map_err(|why| Nak(IBV_WC_REM_ACCESS_ERR, why))?);
        }
        Ok(theirs)
    }

    /// Moves the QP's PSN past the request, once. `receive` is the ordinal that it takes from the QP's
    /// own queue.
    fn accept(&mut self, receive: Option<u32>) -> Result<(), Evicted> {
        let packet = self.request.packet;
        if self.progress.is_accepted == 0 && !matches!(packet.kind, IBV_QPT_UD | SRQ) {
            let old = Sequence { psn: packet.next_psn, ..self.record.requests.sequence() };
            let taking = |receive| Sequence { receive, is_receiving: true, ..old };
            self.set_sequence(receive.map_or(old, taking))?;
            self.progress.generation = self.record.settings.generation.load(Relaxed);
            self.progress.is_accepted = 1;
        }
        Ok(())
    }

    fn set_sequence(&self, sequence: Sequence) -> Result<(), Evicted> {
        self.access.guard.store(&self.record.requests.sequence, sequence.pack())
    }

    /// The bytes that are next, up to `most`, and that the requester's buffers are for.
    fn next_bytes(&self, most: u32) -> Range<u32> {
        let (done, ours) = (self.progress.done, self.request.data.bytes());
        let end = ours.end.min(self.request.packet.length).min(done.saturating_add(most));
        done..if ours.start <= done { end.max(done) } else { done }
    }

    /// Fails a reliable QP for a request that it refuses. An unreliable one just drops that.
    #[cold]
    fn refuse(&self, status: ibv_wc_status) -> Result<(), Evicted> {
        let event = match status {
            _ if !matches!(self.request.packet.kind, IBV_QPT_RC | IBV_QPT_XRC_RECV) => {
                return Ok(());
            }
            IBV_WC_REM_ACCESS_ERR => IBV_EVENT_QP_ACCESS_ERR,
            IBV_WC_REM_INV_REQ_ERR => IBV_EVENT_QP_REQ_ERR,
            _ => IBV_EVENT_QP_FATAL,
        };
        self.raise(Some(event), true)
    }

    /// Has the owner raise an event of the QP, or flush it, or both.
    #[cold]
    fn raise(&self, event: Option<ibv_event_type>, fails: bool) -> Result<(), Evicted> {
        let change =
            |status: Status| event.map_or(status, |it| status.with_event(it)).failed_if(fails);
        self.record.settings.change_as(self.access, change)?;
        self.segment.call_attention(self.request.packet.to);
        Ok(())
    }
}
