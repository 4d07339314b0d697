//! Placing the messages of an inbox, and completing their receives.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;

use super::{OwnQueue, Queue, Receiver};
use crate::{
    cq::{Completions, Origin},
    node::Node,
    os::{self, Span},
    shared::{
        Arrival, Inbox, Keys, Message, Need, Places, QpRecord, Receive, Standing, Urgency, Waiter,
    },
};

impl Receiver {
    #[inline(always)]
    pub(super) fn harvest_inbox(
        &self,
        node: &Node,
        inbox: &Inbox,
        completions: &mut Completions,
    ) -> bool {
        let record = self.record(node);
        // Once the QP has failed and no visitor is left, no more messages come, and no buffer is
        // being written. Only then may the receives without a message be given back.
        let failed = record.settings.state() == IBV_QPS_ERR;
        let flush = failed && record.arrivals.visit.is_free(&node.member);
        let mut next = self.completed.load(Relaxed);
        if inbox.has_message(next) {
            let Some(_placing) = record.placement.claim.take(&node.member) else { return false };
            if let Queue::Own(own) = &self.queue {
                next = self.complete_small(node, own, next, completions);
            }
            if inbox.has_message(next) {
                next = self.complete_arrivals(node, inbox, next, completions);
            }
            self.completed.store(next, Release);
            record.placement.completed.store(next, Release);
        }
        if flush && let Queue::Own(own) = &self.queue {
            self.flush(node, own, completions);
        }
        flush == failed
    }

    /// Completes the messages from `ordinal` on, and returns the first that has not come.
    #[inline(never)]
    fn complete_arrivals(
        &self,
        node: &Node,
        inbox: &Inbox,
        mut ordinal: u32,
        completions: &mut Completions,
    ) -> u32 {
        let record = self.record(node);
        let end = match &self.queue {
            Queue::Own(own) => own.posted(),
            _ => ordinal.wrapping_add(inbox.shape().depth),
        };
        while ordinal != end
            && let Some(arrival) = inbox.arrival(ordinal)
        {
            let mut message = arrival.message;
            if record.placement.messages.load(Relaxed).wrapping_sub(ordinal).cast_signed() <= 0 {
                message = self.place(node, inbox, ordinal, &arrival);
            }
            let id = match &self.queue {
                Queue::Shared(_, pool) => pool.finish(message.receive),
                Queue::Own(own) => Some(own.id(ordinal).load(Relaxed)),
                _ => None,
            };
            match id {
                Some(id) => {
                    let wc =
                        message.completion(id, self.number, record.settings.peer.load(Relaxed));
                    record.placement.received.count(wc.status, wc.byte_len);
                    completions.push(node, wc, Origin::Receive, message.urgency());
                }
                // The shared state is corrupt.
                None => self.fail(node),
            }
            ordinal = ordinal.wrapping_add(1);
        }
        ordinal
    }

    /// The short way through [`complete_arrivals`](Self::complete_arrivals), for as long as the
    /// messages are in their own lines and fit their receives' first buffers. Returns where it stops.
    #[inline(always)]
    fn complete_small(
        &self,
        node: &Node,
        own: &OwnQueue,
        first: u32,
        completions: &mut Completions,
    ) -> u32 {
        let (record, keys, end) = (self.record(node), &node.segment.keys, own.posted());
        if record.placement.messages.load(Relaxed) != first {
            return first;
        }
        let (mut ordinal, mut bytes, peer) = (first, 0, record.settings.peer.load(Relaxed));
        let need = Need::local(self.pd, IBV_ACCESS_LOCAL_WRITE, Standing::Revoked);
        while ordinal != end
            && let Some((message, data)) = own.inbox.small_arrival(ordinal)
            && let Some(place) = own.inbox.receive(ordinal).first(message.length, keys, need)
        {
            // SAFETY: as in `place`.
            unsafe { os::scatter(data, &[place.span]) };
            let wc = message.completion(own.id(ordinal).load(Relaxed), self.number, peer);
            completions.push(node, wc, Origin::Receive, message.urgency());
            (ordinal, bytes) = (ordinal.wrapping_add(1), bytes + u64::from(message.length));
        }
        record.placement.messages.store(ordinal, Release);
        record.placement.received.add(ordinal.wrapping_sub(first).into(), bytes);
        ordinal
    }

    #[cold]
    fn flush(&self, node: &Node, own: &OwnQueue, completions: &mut Completions) {
        let (_posting, mut ordinal) = (own.posting.lock(), self.completed.load(Relaxed));
        while ordinal != own.posted() {
            self.complete_flushed(node, own.id(ordinal).load(Relaxed), completions);
            ordinal = ordinal.wrapping_add(1);
        }
        self.completed.store(ordinal, Release);
    }

    pub(super) fn complete_flushed(&self, node: &Node, wr_id: u64, completions: &mut Completions) {
        let (status, opcode, qp_num) = (IBV_WC_WR_FLUSH_ERR, IBV_WC_RECV, self.number);
        let wc = ibv_wc { wr_id, status, opcode, qp_num, ..Default::default() };
        completions.push(node, wc, Origin::Receive, Urgency::Solicited);
    }

    /// Copies a message to its receive's buffers, and returns it as it has turned out. The caller has
    /// the placement's claim.
    #[inline(always)]
    fn place(&self, node: &Node, inbox: &Inbox, ordinal: u32, arrival: &Arrival) -> Message {
        let mut message = arrival.message;
        if let Some(data) = arrival.data {
            let receive = match &self.queue {
                Queue::Shared(_, pooled) => pooled.pool.receive(message.receive),
                _ => inbox.receive(ordinal),
            };
            let need = Need::local(self.pd, IBV_ACCESS_LOCAL_WRITE, Standing::Revoked);
            // SAFETY: the data is in the inbox, and the receive's regions are not deregistered while
            // a message that was accepted for them is unplaced.
            if !unsafe { fill(receive, data, &node.segment.keys, need) } {
                // The sender made the same check, so the shared state is corrupt.
                message = message.failed(IBV_WC_LOC_PROT_ERR);
                inbox.spoil(ordinal, message);
                self.fail(node);
            }
        }
        arrival.mark_placed(ordinal, &self.record(node).placement);
        message
    }

    /// Places the messages that have come, and leaves them to be completed.
    pub(super) fn place_all(&self, node: &Node, inbox: &Inbox, waiter: &mut Waiter<'_>) {
        let placement = &self.record(node).placement;
        let _placing = placement.claim.wait_for(waiter);
        for _ in 0..inbox.shape().depth {
            let ordinal = placement.messages.load(Relaxed);
            let Some(arrival) = inbox.arrival(ordinal) else { break };
            self.place(node, inbox, ordinal, &arrival);
        }
    }
}

/// Copies `data` to the buffers of a receive, if they pass the checks.
///
/// # Safety
///
/// `data` is readable, and no key that passes is freed meanwhile.
#[inline(always)]
unsafe fn fill(receive: Receive<'_>, data: Span, keys: &Keys, need: Need) -> bool {
    // SAFETY: the caller's promise, and the place is as long as the data and writable.
    unsafe {
        match receive.first(data.length as u32, keys, need) {
            Some(place) => os::scatter(data.address as *const u8, &[place.span]),
            None => return fill_several(receive, data, keys, need),
        }
    }
    true
}

#[inline(never)]
unsafe fn fill_several(receive: Receive<'_>, data: Span, keys: &Keys, need: Need) -> bool {
    let mut places = Places::new();
    let fits = receive.destination(data.length as u32, keys, need, &mut places).is_ok()
        && !places.on_demand;
    if fits {
        // SAFETY: as in `fill`.
        unsafe { os::scatter(data.address as *const u8, &places.spans) };
    }
    fits
}

pub(super) fn has_unplaced(inbox: &Inbox, record: &QpRecord) -> bool {
    let next = record.placement.messages.load(Acquire);
    // If placing goes on meanwhile, the slot says nothing about the messages after it.
    inbox.has_message(next) || record.placement.messages.load(Acquire) != next
}
