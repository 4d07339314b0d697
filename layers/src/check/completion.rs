//! Matching completions with the work that they end.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::verbs::*;

use super::{
    budget, memory,
    work::{Pending, Posted},
};
use crate::{
    Queue,
    board::{CqRecord, Record},
    finding::{Finding, keeping_errno},
};

impl Queue<'_> {
    /// Whether a failed completion is that of a receive. Its opcode does not say.
    #[cold]
    pub(crate) fn failed_in_receive_queue(self, cq: u64, wc: &ibv_wc) -> bool {
        let is_its = |place: u32| {
            self.context
                .board
                .at::<CqRecord>(place.wrapping_sub(1))
                .is_some_and(|it| it.entry().key() == cq)
        };
        let (sends, receives) =
            (is_its(self.record.send_cq.get()), is_its(self.record.recv_cq.get()));
        if sends != receives {
            return receives;
        }
        let has_it = |queue: Self, is_receive| {
            queue.pending(is_receive).lock().work.iter().any(|it| it.work.wr_id == wc.wr_id)
        };
        let (sent, received) = match self.context.mode.tracks {
            true => (has_it(self, false), has_it(self.receiver(), true)),
            false => {
                (self.record.sending.depth() != 0, self.receiver().record.receiving.depth() != 0)
            }
        };
        received && (!sent || wc.status == IBV_WC_LOC_LEN_ERR)
    }

    /// Ends the work that a completion is for, and with a request the unsignalled ones before it.
    #[inline(never)]
    pub(crate) fn retire(self, wc: &ibv_wc, is_receive: bool) {
        let (was_failed, has_failed) =
            (self.record.state() == IBV_QPS_ERR, wc.status != IBV_WC_SUCCESS);
        // The other kinds may go on after a failure.
        if has_failed && (wc.status == IBV_WC_WR_FLUSH_ERR || self.record.kind() == IBV_QPT_RC) {
            self.enter(IBV_QPS_ERR);
        }
        if !self.context.mode.tracks {
            return;
        }
        let queue = if is_receive { self.receiver() } else { self };
        let (mut pending, mut findings) = (queue.pending(is_receive).lock(), Vec::new());
        if is_receive {
            queue.record.received.value.set(queue.record.received.value.get() + 1);
            if queue.index != self.index {
                self.record.received.value.add(1);
            }
        }
        (pending.moved_at, pending.is_stalled) = (self.context.process.now(), false);
        let is_it = |it: &Posted| it.work.wr_id == wc.wr_id && (it.is_signalled || has_failed);
        let Some(mut place) = pending.work.iter().position(is_it) else {
            // It was posted some other way, and has freed the places before it.
            pending.unsignalled = 0;
            return;
        };
        // An earlier one that is signalled is in another thread's hands, or the device completes out of order.
        while place != 0 && !pending.work[0].is_signalled {
            queue.succeeded(&pending, &pending.work[0], &mut findings);
            pending.work.pop_front();
            place -= 1;
        }
        let posted = &pending.work[place];
        queue.unexpect(&pending, is_receive, posted.is_signalled.into());
        if is_receive {
            posted.span.received(wc.qp_num, wc.byte_len);
        }
        if has_failed {
            let (posted, link) = (pending.work.remove(place), pending.link.clone());
            drop(pending);
            posted.inspect(|it| {
                keeping_errno(|| self.explain_failure(queue, link, it, wc, was_failed))
            });
        } else {
            queue.succeeded(&pending, posted, &mut findings);
            if place == 0 {
                _ = pending.work.pop_front()
            } else {
                _ = pending.work.remove(place)
            }
            drop(pending);
        }
        findings.into_iter().for_each(Finding::report);
    }

    #[inline(always)]
    #[allow(clippy::vec_box, reason = "rules give them boxed")]
    fn succeeded(self, pending: &Pending, posted: &Posted, findings: &mut Vec<Box<Finding>>) {
        posted.span.end(IBV_WC_SUCCESS.0);
        if posted.losses != memory::LOSSES.load(Relaxed) || posted.inspection.is_some() {
            findings.extend(self.review(pending, posted));
        }
    }

    /// Checks what became of its buffers while it was in flight.
    #[inline(never)]
    fn review(self, pending: &Pending, posted: &Posted) -> Option<Box<Finding>> {
        if posted.is_reported {
            return None;
        }
        let is_needed = posted.is_signalled && posted.losses != memory::LOSSES.load(Relaxed);
        let mapped = if is_needed { memory::still_mapped(self, &posted.work) } else { Ok(()) };
        let verdict = mapped.and_then(|()| {
            let _spending = budget::overspend();
            keeping_errno(|| memory::unchanged(self.context, posted, self.answers(pending)))
        });
        Some(self.blame(verdict.err()?, posted, ""))
    }

    /// Makes a finding one about work that was posted earlier, and of which `happened` is true.
    pub(super) fn blame(
        self,
        finding: Box<Finding>,
        posted: &Posted,
        happened: &str,
    ) -> Box<Finding> {
        let finding = finding.of(format_args!("on {self}, {}{happened}", posted.work));
        finding.with_site("posted at", posted.site()).about(self.name(), self.record.address.get())
    }
}
