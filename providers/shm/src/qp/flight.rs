//! Requests on links that delay them, or that lose their acknowledgements.
//!
//! On a sound link a request is carried out and completed in one step. Here it has three: it travels,
//! it arrives, and its answer travels back. It stays in the send queue throughout, and those behind it
//! travel beside it, so a delay costs a stream its latency but not its bandwidth.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;

use super::{Qp, send::SendQueue};
use crate::{context::Context, responder::Reason, subnet::Link};

const NO_ANSWER: Reason = Reason::Timeout("the link from the peer is cut");
const TOO_LATE: Reason = Reason::Timeout("the link's delay is longer than the QP's retries last");

/// Both start with the first pending request.
#[derive(Default)]
pub struct Flight {
    posted: VecDeque<Instant>,
    /// For those that have arrived: when, and what came of it.
    arrived: VecDeque<(Instant, Result<(), Reason>)>,
}

impl Flight {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// Forgets the first request, and returns whether that had arrived.
    #[inline(always)]
    pub fn land(&mut self) -> bool {
        self.posted.pop_front().is_some() && self.arrived.pop_front().is_some()
    }
}

impl SendQueue {
    /// Carries out the requests that are due, and returns what has come of the first by now.
    #[cold]
    pub(super) fn fly(
        &mut self,
        context: &Context,
        qp: &Qp,
        patience: Duration,
    ) -> Result<(), Reason> {
        let now = Instant::now();
        self.flight.posted.resize(self.pending.requests.len(), now);
        let next = self.deliver(context, qp, patience, now);
        let [out, back] = self.links(context, 0);
        let reason = match self.flight.arrived.front() {
            None => next.expect("the first request has not arrived"),
            Some(&(_, outcome @ Err(Reason::Local(..)))) => return outcome,
            Some(_) if back.is_cut => NO_ANSWER,
            Some(&(at, outcome)) if at + back.delay() <= now => return outcome,
            Some(&(at, _)) => Reason::InFlight(match next {
                Some(Reason::InFlight(due)) => due.min(at + back.delay()),
                _ => at + back.delay(),
            }),
        };
        let route = &self.requester.route;
        let is_too_late =
            route.is_reliable() && out.delay() + back.delay() > route.patience(TOO_LATE);
        Err(if is_too_late && matches!(reason, Reason::InFlight(_)) { TOO_LATE } else { reason })
    }

    /// Carries out requests in order, and returns what holds up the next, if anything does.
    fn deliver(
        &mut self,
        context: &Context,
        qp: &Qp,
        patience: Duration,
        now: Instant,
    ) -> Option<Reason> {
        loop {
            let index = self.flight.arrived.len();
            let (request, posted) = (*self.pending.requests.get(index)?, self.flight.posted[index]);
            let follows_an_error = self.flight.arrived.back().is_some_and(|(_, it)| it.is_err());
            if index != 0 && (follows_an_error || qp.state() != IBV_QPS_RTS || self.is_stuck(index))
            {
                return None;
            }
            let [out, back] = self.links(context, index);
            if now < posted + out.delay() {
                return Some(Reason::InFlight(posted + out.delay()));
            } else if back.is_cut && request.opcode == IBV_WR_RDMA_READ {
                return Some(NO_ANSWER);
            }
            match self.execute(context, qp, index, patience) {
                Err(Reason::Rnr(_)) if back.is_cut => return Some(NO_ANSWER),
                Err(reason) if !reason.is_final() => return Some(reason),
                outcome => self.flight.arrived.push_back((now, outcome)),
            }
            self.requester.finish();
        }
    }

    /// The ways of a request and of its answer. Only a reliable QP waits for one.
    fn links(&mut self, context: &Context, index: usize) -> [Link; 2] {
        let (request, is_reliable) =
            (&self.pending.requests[index], self.requester.route.is_reliable());
        let Some(to) = self.requester.destination(context, request) else {
            return Default::default();
        };
        [
            context.port.link_to(to),
            if is_reliable { to.link_to(&context.port) } else { Link::default() },
        ]
    }
}
