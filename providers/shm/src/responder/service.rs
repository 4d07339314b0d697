//! The progress thread's work for requesters that cannot reach this process's memory: those that Yama
//! or seccomp confines, those of other PID namespaces, and any if the process is not dumpable.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;
use rustc_hash::FxHashMap;

use super::{Break, Data, Reason, Request, Responder, Step};
use crate::{
    context::{Context, Tables},
    fabric::{Peer, PeerCache},
    limits::{MAX_MESSAGE, MAX_QP},
    os::{Direction, Span},
    shared::{Message, Receive},
};

/// A requester that sends no piece for so long loses its receive, and starts again if it comes back.
const ABANDONED: Duration = Duration::from_millis(200);
/// How soon to try again what could not be mapped.
const SOON: Duration = Duration::from_millis(10);

/// A receive that has been taken from an SRQ, and that has part of a message.
pub(super) struct Partial {
    pub srq: u32,
    pub receive: Receive,
}

#[derive(Default)]
pub struct Service {
    /// They are let go once nothing has been handed over for a while, since they may have died.
    peers: PeerCache,
    last_served: Option<Instant>,
    lane: u8,
    /// By the number of the requester's QP, each with the time of its last piece.
    partial: FxHashMap<u32, (Partial, Instant)>,
}

impl Service {
    /// Carries out what has been handed over. Returns when to call again, even if nobody rings.
    pub fn run(&mut self, context: &Context) -> Option<Duration> {
        let requesters = &context.segment().requesters;
        requesters.drain(|slot| {
            self.last_served = Some(Instant::now());
            if self.serve(context, slot).is_err_and(|error| error.errno() != Errno::ENOENT) {
                requesters.insert(slot);
            }
        });
        for (_, (partial, _)) in self.partial.extract_if(|_, (_, last)| last.elapsed() > ABANDONED)
        {
            partial.give_back(context);
        }
        if self.last_served.take_if(|last| last.elapsed() >= ABANDONED).is_some() {
            self.peers = PeerCache::default();
        }
        let has_work = !self.partial.is_empty() || !requesters.is_empty();
        has_work.then_some(SOON).or(self.last_served.map(|_| ABANDONED))
    }

    fn serve(&mut self, context: &Context, slot: u32) -> ibvrs_core::Result<()> {
        let own = context.endpoint.slot();
        let (us, requester) =
            (self.peers.get(context, own)?.clone(), self.peers.get(context, slot)?.clone());
        for handover in requester.segment.all_handovers() {
            let Some(mut message) = handover.take(own) else { continue };
            let outcome = self.respond(context, &us, &mut message, handover.buffer());
            message.outcome = outcome.map_or_else(|why| [0, why.encode()], |done| [done.into(), 0]);
            if handover.answer(message) {
                requester.segment.call_attention(message.packet.from);
            }
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    fn respond(
        &mut self,
        context: &Context,
        peer: &Peer,
        Message { packet, progress, piece: [start, end], .. }: &mut Message,
        buffer: Span,
    ) -> Result<bool, Reason> {
        let (length, mut data) = (end.wrapping_sub(*start) as usize, Data::new(*start));
        if length > buffer.length
            || *end > packet.length
            || packet.length > MAX_MESSAGE
            || *start > *end
        {
            return Err(Reason::Timeout("the request is damaged"));
        }
        // SAFETY: the caller keeps the requester's segment mapped, and has taken this buffer of it.
        unsafe { data.push_plain(Span { length, ..buffer }) };
        let mut partial = self.partial.remove(&packet.from).map(|(partial, _)| partial);
        let srq_of = |qp| context.segment().qp(qp).map(|(it, _)| it.settings.srq.load(Relaxed));
        let is_continued = |it: &Partial| {
            packet.is_send()
                && progress.done != 0
                && (it.srq == packet.to || Some(it.srq) == srq_of(packet.to))
        };
        if packet.kind != IBV_QPT_XRC_RECV {
            partial.take_if(|it| !is_continued(it)).inspect(|it| it.give_back(context));
        }
        let request =
            Request { context, poster: context.posters.current(), peer, packet, data: &data };
        let outcome = request.respond_with(&mut self.lane, progress, Some(&mut partial));
        self.partial.extend(partial.map(|partial| (packet.from, (partial, Instant::now()))));
        outcome
    }
}

impl Partial {
    fn give_back(&self, context: &Context) {
        context.srq(self.srq % MAX_QP as u32).inspect(|srq| srq.queue.post_again(self.receive));
    }
}

impl Responder<'_> {
    /// On the progress thread, checks buffers against this process's own list of regions. Any endpoint
    /// can write to the segment, and one that the host keeps out of our memory must not get in that way.
    #[inline]
    pub(super) fn check_privately(&self, theirs: &Data<'_>, direction: Direction) -> Step<()> {
        let is_registered = |tables: &Tables| {
            let writes = direction == Direction::ToPeer;
            theirs.buffers().iter().all(|it| tables.keys.covers(it.region_index, it.span, writes))
        };
        match self.partial.is_none() || is_registered(&self.request.context.tables()) {
            true => Ok(()),
            false => Err(Break::Unmapped),
        }
    }
}
