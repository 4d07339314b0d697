//! Requests that consume a receive: sends, and writes with immediate data.
//!
//! The data is put in place first. Adding the completion to the CQ is the one step that consumes the
//! receive, so a requester that stops or dies before it leaves the receive to the next.

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;

use super::{Break, Data, Partial, Reason::*, Responder, Step, UNMAPPED, Wait};
use crate::{
    os::{Backoff, Direction},
    shared::*,
};

/// The receive that a request goes into.
#[derive(Clone, Copy)]
struct Target<'a> {
    /// The record whose queue it is in.
    queue: &'a QpRecord,
    receives: Receives<'a>,
    receive: Receive,
}

/// Why a receive completes with an error, and how its request does.
struct Unfit {
    receive: ibv_wc_status,
    request: ibv_wc_status,
    why: &'static str,
}

const DAMAGED: Break = Break::Reason(Timeout("the peer's queues cannot be mapped, or are damaged"));

/// Waits a little for the lock of a receive queue with many requesters.
pub fn wait_for_queue(segment: &Segment, number: u32, me: u32, backoff: &mut Backoff) {
    let (Some((queue, _)), is_overdue) = (segment.qp(number), backoff.is_overdue()) else { return };
    queue.requests.lock.wait(me, backoff, |holder, note| {
        let has_ended = segment.lanes.has_ended(holder, is_overdue);
        has_ended.then(|| Cursor::unpack(note).recover(segment, queue).pack())
    });
}

impl<'a> Responder<'a> {
    pub(super) fn receive(&mut self) -> Step {
        let (packet, srq) = (self.request.packet, self.record.settings.srq.load(Relaxed));
        match srq {
            0 if matches!(packet.kind, IBV_QPT_RC | IBV_QPT_UC) => self.receive_alone(),
            0 => self.receive_among_many(self.record, packet.to),
            _ => self.receive_among_many(self.segment.qp(srq).ok_or(DAMAGED)?.0, srq),
        }
    }

    /// From a connected QP's own queue, which no other requester uses.
    fn receive_alone(&mut self) -> Step {
        let (queue, number, sequence) =
            (self.record, self.request.packet.to, self.record.requests.sequence());
        let mut cursor = Cursor { next: sequence.receive, qp: number };
        if sequence.is_receiving && self.progress.is_accepted == 0 {
            cursor = cursor.recover(self.segment, queue);
        }
        let receives = Receives::of(self.segment, queue.settings.shape()).ok_or(DAMAGED)?;
        let receive = receives.get(cursor.next).ok_or(Rnr(self.progress.min_rnr_timer))?;
        self.accept(Some(cursor.next))?;
        let (step, is_consumed) = self.fill(Target { queue, receives, receive }, PIECE);
        if is_consumed {
            // If we are evicted before this, the next request works it out.
            let _ = self.set_sequence(queue.requests.sequence().received());
        }
        step
    }

    /// From the queue of a UD QP or an SRQ. Its lock is held until the receive is consumed, which makes
    /// the completions come in the order of posting.
    fn receive_among_many(&mut self, queue: &'a QpRecord, number: u32) -> Step {
        let Self { request, access, .. } = *self;
        let packet = request.packet;
        let is_in_pieces = packet.is_send() && request.data.bytes() != (0..packet.length);
        if is_in_pieces && self.partial.is_none() {
            // Only the owner can give back a receive that is left half filled.
            return Err(Unreachable.into());
        }
        let ours = |note| Cursor { qp: packet.to, ..Cursor::unpack(note) }.pack();
        let mut lock =
            queue.requests.lock.try_take(access, ours)?.ok_or(Break::Wait(Wait::Queue(number)))?;
        let cursor = Cursor::unpack(lock.note);
        let receives = Receives::of(self.segment, queue.settings.shape()).ok_or(DAMAGED)?;
        let earlier = self.partial.as_deref().and_then(Option::as_ref).map(|it| it.receive);
        let Some(receive) = earlier.or(receives.get(cursor.next)) else {
            self.check_limit((queue, number), &receives, cursor.next);
            return Err(Rnr(self.progress.min_rnr_timer).into());
        };
        if earlier.is_none() && packet.is_send() {
            // Whatever an earlier try has copied went into a receive that may be another's by now.
            self.progress.done = packet.start;
        }
        self.accept(None)?;
        let most = if packet.is_send() { u32::MAX } else { PIECE };
        let target = Target { queue, receives, receive };
        let (step, is_consumed) = self.fill(target, most);
        let has_begun =
            is_in_pieces && matches!(step, Ok(false)) && self.progress.done != packet.start;
        if earlier.is_none() && (is_consumed || has_begun) {
            lock.note = cursor.advanced().pack();
            self.check_limit((queue, number), &receives, cursor.advanced().next);
        }
        if let Some(partial) = &mut self.partial {
            if is_consumed {
                **partial = None;
            } else if has_begun && earlier.is_none() {
                lock.release()?;
                **partial = Some(Partial { srq: number, receive });
            }
        }
        step
    }

    /// Has the owner raise an SRQ's event if fewer receives than its limit are left from `next` on. It
    /// also calls for a requester that has come that far, and then stopped.
    fn check_limit(&self, (queue, number): (&QpRecord, u32), receives: &Receives<'_>, next: u32) {
        let (word, guard) = (&queue.requests.limit, &self.access.guard);
        let found = word.load(Relaxed);
        let is_below = |limit: u32| receives.get(next.wrapping_add(limit - 1)).is_none();
        if (found as u32 != 0 && is_below(found as u32))
            && guard.compare_and_swap(word, found, LIMIT_REACHED) == Ok(found)
            || found & LIMIT_REACHED != 0
        {
            self.segment.call_attention(number);
        }
    }

    /// Places up to `most` bytes, and completes the receive after the last. Also says whether it has.
    fn fill(&mut self, target: Target<'a>, most: u32) -> (Step, bool) {
        let kind = self.request.packet.kind;
        let (status, step) = match self.place(target, most) {
            Ok(Ok(true)) => (IBV_WC_SUCCESS, Ok(true)),
            Ok(Ok(false)) => return (Ok(false), false),
            Err(interruption) => return (Err(interruption), false),
            Ok(Err(Unfit { receive, request, why })) => {
                self.segment.refusal.note(self.request.packet, why);
                // A datagram that is too long costs only itself. The QP fails first, since a program
                // that has polled the error may look at its state.
                let fails = kind != SRQ && (kind, receive) != (IBV_QPT_UD, IBV_WC_LOC_LEN_ERR);
                if fails && self.raise(None, true).is_err() {
                    return (Err(Break::Evicted), false);
                }
                (receive, Err(Failed(request, why).into()))
            }
        };
        match self.complete(target, status) {
            Ok(()) if status == IBV_WC_SUCCESS => {
                self.record.requests.served.count(self.request.packet);
                (step, true)
            }
            Ok(()) => (step, true),
            Err(interruption) => (step.and(Err(interruption)), false),
        }
    }

    fn place(&mut self, target: Target<'a>, most: u32) -> Step<Result<bool, Unfit>> {
        let packet = self.request.packet;
        let unfit = |receive, request, why| Ok(Err(Unfit { receive, request, why }));
        if !packet.is_send() {
            let step = self.remote().and_then(|theirs| self.copy(Direction::ToPeer, &theirs, most));
            let why = match step {
                _ if packet.kind == IBV_QPT_UC => return step.map(Ok),
                Err(Break::Reason(Nak(_, why))) => why,
                Err(Break::Unmapped) => UNMAPPED,
                _ => return step.map(Ok),
            };
            return unfit(IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR, why);
        }

        let (need, mut theirs) =
            (Need::local(target.queue.settings.pd.load(Relaxed), true), Data::new(0));
        let sges = target.receives.sges(target.receive);
        if let Err(why) = theirs.push_list(self.segment, sges, packet.length, need) {
            return unfit(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, why);
        }
        if theirs.bytes().end < packet.length {
            let why = "the peer's receive is too short";
            return unfit(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR, why);
        }
        let window = self.window_to_invalidate()?;
        let is_finished = match self.copy(Direction::ToPeer, &theirs, most) {
            Err(Break::Unmapped) => return unfit(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, UNMAPPED),
            step => step?,
        };
        if let Some(window) = window.filter(|_| is_finished) {
            // Such a window is for this QP alone, so nobody else can be using it.
            window.revoke_as(self.access)?;
            self.progress.has_invalidated = 1;
        }
        Ok(Ok(is_finished))
    }

    fn window_to_invalidate(&self) -> Step<Option<&'a KeyRecord>> {
        const WHY: &str = "the key to invalidate is not that of a window bound to the peer's QP";

        let packet = self.request.packet;
        if packet.opcode != IBV_WR_SEND_WITH_INV || self.progress.has_invalidated != 0 {
            return Ok(None);
        }
        let is_ours = |record: &&KeyRecord| {
            record.grant(packet.immediate).is_some_and(|it| it.is_for(packet.to))
        };
        let record = self.segment.key(packet.immediate >> 8).map(|(record, _)| record);
        record.filter(is_ours).map(Some).ok_or(Nak(IBV_WC_REM_INV_REQ_ERR, WHY).into())
    }

    fn complete(&self, target: Target<'_>, status: ibv_wc_status) -> Step<()> {
        let (packet, cq) = (self.request.packet, Cq::of(self.segment, self.record).ok_or(DAMAGED)?);
        match packet.complete(self.access, (&target.receives, target.receive.tag), &cq, status) {
            Ok(()) => Ok(()),
            Err(NotAdded::Evicted) => Err(Break::Evicted),
            Err(NotAdded::Full) if cq.record.drops.load(Relaxed) != 0 => {
                self.segment.call_attention(packet.to);
                let is_dropped = packet.kind == IBV_QPT_UD && self.request.peer.is_stopped();
                Err(if is_dropped { super::STOPPED.into() } else { Break::Wait(Wait::Moment) })
            }
            Err(NotAdded::Full) => {
                self.raise(Some(IBV_EVENT_CQ_ERR), false)?;
                self.raise(
                    Some(IBV_EVENT_QP_FATAL).filter(|_| packet.kind != SRQ),
                    packet.kind != SRQ,
                )?;
                Err(Failed(IBV_WC_REM_OP_ERR, "the peer's CQ has overrun").into())
            }
        }
    }
}
