//! Taking one request to one responder, by the best way that the host allows.

#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc, time::Duration};

use ibvrs_abi::verbs::*;

use super::pending::Buffers;
use crate::{
    context::Context,
    fabric::{Heap, Peer, slot_of},
    os::{Direction, Part, Span},
    responder::{Data, Reason, Request, copy_own},
    shared::{Handover, Message, Packet, Progress},
};

/// A request's way, and how far it has come. Each way is tried when the one before has failed.
#[derive(Default)]
pub struct Transfer {
    pub progress: Progress,
    /// `None` while the data goes straight between the two sides' registered memory.
    staging: Option<Staging>,
    /// The lane that the last request had.
    pub lane: u8,
}

/// The data goes through a handover's buffer, a piece at a time.
struct Staging {
    handover: Part<Handover>,
    heap: Arc<Heap>,
    /// Whether it is the responder's progress thread that copies between that buffer and its memory.
    is_handed_over: bool,
    /// While it has a piece: which bytes, and the id of its endpoint.
    posted: Option<(Range<u32>, u64)>,
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.heap.return_handover(self.handover.clone());
    }
}

/// What a transfer is of.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub context: &'a Context,
    pub peer: &'a Peer,
    pub packet: &'a Packet,
    pub buffers: Buffers<'a>,
    /// How long the thread may sleep for a piece that is handed over.
    pub patience: Duration,
}

impl Transfer {
    #[inline(always)]
    pub fn is_staged(&self) -> bool {
        self.staging.is_some()
    }

    /// Forgets the way, for a request's next responder.
    #[inline]
    pub fn turn(&mut self) {
        self.staging = None;
    }

    /// Forgets the request.
    #[inline]
    pub fn clear(&mut self) {
        self.turn();
        self.progress = Progress::default();
    }

    /// Goes on from where the last call stopped.
    #[inline]
    pub fn run(&mut self, job: &Job<'_>) -> Result<(), Reason> {
        while self.staging.is_none() {
            match if job.peer.is_near { self.direct(job) } else { Err(Reason::Unreachable) } {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Reason::Unreachable) => self.begin_staging(job)?,
                Err(reason) => return Err(reason),
            }
        }
        while !self.staged(job)? {}
        Ok(())
    }

    #[inline]
    fn direct(&mut self, job: &Job<'_>) -> Result<bool, Reason> {
        let (Job { context, peer, packet, .. }, poster) = (*job, job.context.posters.current());
        let (mut data, mut old) = (Data::new(0), 0u64);
        let word = Span { address: &raw mut old as usize, length: 8 };
        let using_keys = poster.using_keys.enter();
        if packet.is_atomic() {
            // SAFETY: the word outlives the list.
            unsafe { data.push_plain(word) };
        } else if job.has_data() {
            // A read needs its own keys only for the answer, so the responder's errors come first.
            let later = |error| if packet.reads() { Reason::Unreachable } else { error };
            job.buffers.list(context, packet, &mut data).map_err(later)?;
        }
        let request = Request { context, poster, peer, packet, data: &data };
        let is_finished = request.respond(&mut self.lane, &mut self.progress)?;
        drop(using_keys);
        if packet.is_atomic() && job.has_data() {
            // SAFETY: the word may be read.
            unsafe { job.copy(Direction::ToPeer, word, 0..8) }?;
        }
        Ok(is_finished)
    }

    #[cold]
    fn begin_staging(&mut self, job: &Job<'_>) -> Result<(), Reason> {
        let (heap, why) =
            (job.context.heap.clone(), "the fabric's folder has no room for its data");
        let handover =
            heap.take_handover().map_err(|_| Reason::Local(IBV_WC_LOC_QP_OP_ERR, why))?;
        self.staging =
            Some(Staging { handover, heap, is_handed_over: !job.peer.is_near, posted: None });
        Ok(())
    }

    /// Moves one piece, and returns whether it was the last.
    #[cold]
    fn staged(&mut self, job: &Job<'_>) -> Result<bool, Reason> {
        let (Job { context, peer, packet, .. }, progress) = (*job, &mut self.progress);
        let staging = self.staging.as_mut().expect("it has begun");
        let buffer = staging.handover.buffer();
        let (piece, outcome) = match staging.posted.clone() {
            Some((_, id)) if id != peer.id => return Err(Reason::PeerGone),
            Some((piece, _)) => (piece, staging.collect(job, progress)?),
            None => {
                // A datagram is one piece, GRH and all.
                let start =
                    if packet.kind == IBV_QPT_UD { 0 } else { progress.done.min(packet.length) };
                let piece = start..packet.length.min(start + buffer.length as u32);
                let buffer = Span { length: piece.len(), ..buffer };
                if job.has_data() && !packet.reads() {
                    // SAFETY: the buffer is ours while nothing is posted.
                    unsafe { job.copy(Direction::FromPeer, buffer, piece.clone()) }?;
                }
                let (mut data, poster) = (Data::new(start), context.posters.current());
                // SAFETY: the same.
                unsafe { data.push_plain(buffer) };
                let request = Request { context, poster, peer, packet, data: &data };
                match (!staging.is_handed_over).then(|| request.respond(&mut self.lane, progress)) {
                    None | Some(Err(Reason::Unreachable)) => {
                        staging.post(job, *progress, piece.clone());
                        (piece, staging.collect(job, progress)?)
                    }
                    Some(outcome) => (piece, outcome),
                }
            }
        };
        let filled = piece.start..progress.done.clamp(piece.start, piece.end);
        if job.has_data() && packet.reads() && (outcome.is_ok() || !filled.is_empty()) {
            // SAFETY: the buffer is ours again.
            unsafe {
                job.copy(Direction::ToPeer, Span { length: filled.len(), ..buffer }, filled)
            }?;
        }
        outcome
    }
}

impl Staging {
    fn post(&mut self, job: &Job<'_>, progress: Progress, piece: Range<u32>) {
        let message = Message {
            packet: *job.packet,
            progress,
            piece: [piece.start, piece.end],
            outcome: [0; 2],
        };
        (self.is_handed_over, self.posted) = (true, Some((piece, job.peer.id)));
        self.handover.post(slot_of(job.peer.id), message);
        job.peer.segment.requesters.insert(job.context.endpoint.slot());
        job.peer.segment.doorbell.ring();
    }

    /// What the responder has made of the piece.
    fn collect(
        &mut self,
        job: &Job<'_>,
        progress: &mut Progress,
    ) -> Result<Result<bool, Reason>, Reason> {
        // In this order, since it may answer and then end.
        let silence = if job.peer.is_alive() { Reason::HandedOver } else { Reason::PeerGone };
        let answer = self.handover.collect(job.patience).ok_or(silence)?;
        (self.posted, *progress) = (None, answer.progress);
        Ok(match answer.outcome {
            [is_finished, 0] => Ok(is_finished != 0),
            [_, reason] => Err(Reason::decode(reason)),
        })
    }
}

impl Job<'_> {
    /// An XRC QP only passes the request on.
    #[inline(always)]
    fn has_data(&self) -> bool {
        self.packet.kind != IBV_QPT_XRC_RECV && self.packet.opcode != IBV_WR_ATOMIC_WRITE
    }

    /// Copies between memory of this library's and these bytes of the request's own buffers.
    ///
    /// # Safety
    ///
    /// As for [`copy_own`].
    unsafe fn copy(
        &self,
        direction: Direction,
        plain: Span,
        bytes: Range<u32>,
    ) -> Result<(), Reason> {
        let (_using_keys, mut data) =
            (self.context.posters.current().using_keys.enter(), Data::new(0));
        self.buffers.list(self.context, self.packet, &mut data)?;
        // SAFETY: the same contract.
        unsafe { copy_own(self.context, direction, (plain, bytes.start), &data) }
    }
}
