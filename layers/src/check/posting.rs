//! Following work that is posted. It is recorded before the provider has it, since another thread may poll its
//! completion at once, and taken back if the provider refuses it.

use std::{ops::Range, sync::atomic::Ordering::*};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, SpinLock};

use super::{
    Moment, Target, Verdict, Work,
    connection::{self, Link},
    found, memory,
    work::{Inspection, Pending, Posted},
};
use crate::{
    Queue,
    board::{AhRecord, Record, SRQ},
    finding::{Finding, Site, keeping_errno},
    objects, trace,
};

/// The work of one call.
pub struct Posting {
    is_receive: bool,
    serials: Range<u64>,
}

impl Queue<'_> {
    #[inline(always)]
    pub(super) fn pending(self, is_receive: bool) -> &'static SpinLock<Pending> {
        let in_flight = self.context.process.in_flight(self.index);
        if is_receive { &in_flight.receives } else { &in_flight.sends }
    }

    /// The requests that `ibv_wr_*` has built so far.
    #[inline(always)]
    pub fn series(self) -> &'static SpinLock<Vec<Work>> {
        &self.context.process.in_flight(self.index).series
    }

    /// Whether the address handle of a datagram may be used. If not, that is reported.
    #[inline(always)]
    pub fn may_use_ah(self, call: &str, ah: u64) -> bool {
        let is_gone = self
            .context
            .board
            .find(ah, |_: &AhRecord| true)
            .is_some_and(|it| !it.1.entry().is_live());
        !is_gone || objects::is_usable(call, ah)
    }

    /// Records the work that `call` is about to post, and checks it. Each of the `list` fills in a blank.
    /// `query` asks the device for the QP's state.
    #[inline(always)]
    pub fn post(
        self,
        call: &'static str,
        is_receive: bool,
        list: impl Iterator<Item = impl FnOnce(&mut Work)>,
        query: impl FnOnce() -> Option<ibv_qp_state>,
    ) -> Posting {
        let first_state = if is_receive { IBV_QPS_INIT } else { IBV_QPS_RTS };
        // The kernel or a vendor's library may have moved it on.
        if self.record.state.get() < first_state.0 {
            keeping_errno(query).into_iter().for_each(|state| self.enter(state));
        }
        let (mut findings, mut signalled) = (Vec::new(), 0);
        let mut guard = self.pending(is_receive).lock();
        let (pending, checks) =
            (&mut *guard, self.context.mode.checks && self.record.state() != IBV_QPS_ERR);
        let first = pending.serial;
        for describe in list {
            let is_signalled = self.enter_work(pending, describe, is_receive);
            if checks && let Err(finding) = self.check(pending, first_state) {
                findings.push(self.flag(pending, finding, call));
            }
            signalled += u32::from(is_signalled);
            pending.unsignalled =
                if is_signalled { 0 } else { pending.unsignalled.saturating_add(1) };
        }
        let serials = first..pending.serial;
        let overrun = self.expect(pending, is_receive, signalled);
        drop(guard);
        if overrun.is_err() || !findings.is_empty() {
            self.report_all(call, findings, overrun);
        }
        Posting { is_receive, serials }
    }

    /// Makes a finding one about the newest work.
    #[cold]
    fn flag(self, pending: &mut Pending, finding: Box<Finding>, call: &str) -> Box<Finding> {
        let Some(posted) = pending.work.back_mut() else { return finding };
        posted.is_reported = finding.id().is_error();
        finding.of(format_args!("{call} on {self}, {}", posted.work))
    }

    #[cold]
    #[allow(clippy::vec_box, reason = "rules give them boxed")]
    fn report_all(self, call: &str, findings: Vec<Box<Finding>>, overrun: Verdict) {
        let overrun = overrun.err().map(|it| it.of(format_args!("{call} on {self}")));
        findings
            .into_iter()
            .chain(overrun)
            .for_each(|it| it.about(self.name(), self.record.address.get()).report());
    }

    /// Adds work to the list, and returns whether it is signalled. It is written in its place, since a copy of what
    /// has just been written field by field would stall the processor.
    #[inline(always)]
    fn enter_work(
        self,
        pending: &mut Pending,
        describe: impl FnOnce(&mut Work),
        is_receive: bool,
    ) -> bool {
        let (record, serial, tick) = (self.record, pending.serial, self.context.process.now());
        pending.serial += 1;
        // The peer may have come to RTR after this QP did.
        if serial < 256
            && !is_receive
            && pending.link.is_none()
            && self.context.mode.explains
            && (serial + 1).is_power_of_two()
        {
            pending.link = self.find_peer();
        }
        let depth = if is_receive { &record.max_recv_wr } else { &record.max_send_wr };
        match pending.work.len() {
            0 => pending.moved_at = tick,
            length if length > 2 * depth.get() as usize + 1024 => {
                self.forget_oldest(pending, is_receive)
            }
            _ => {}
        }
        let posted = pending.work.push_back_mut(Posted::BLANK);
        describe(&mut posted.work);
        let work = &posted.work;
        if is_receive {
            if work.length > record.longest_receive.get().into() {
                record.longest_receive.set(work.length.min(u32::MAX.into()) as u32);
            }
            record.receives.value.0.store(record.receives.value.get() + 1, Release);
        } else if work.takes_a_receive() {
            posted.message = record.messages.value.get() + 1;
            record.messages.value.set(posted.message);
        }
        if self.context.mode.traces {
            let qp = if record.kind() == SRQ { 0 } else { record.number() };
            posted.span = trace::request(&work.name(), qp, work.wr_id, work.length);
        }
        posted.is_signalled = is_receive || self.is_signalled(work.flags);
        (posted.serial, posted.tick, posted.losses) = (serial, tick, memory::LOSSES.load(Relaxed));
        posted.is_signalled
    }

    /// Keeps the list within bounds where completions pass us by, or a device frees places by itself.
    #[cold]
    fn forget_oldest(self, pending: &mut Pending, is_receive: bool) {
        let was_signalled = pending.work.pop_front().is_some_and(|it| it.is_signalled);
        self.unexpect(pending, is_receive, was_signalled.into());
    }

    /// Checks the newest work.
    #[inline(always)]
    fn check(self, pending: &mut Pending, first_state: ibv_qp_state) -> Verdict {
        if self.record.state.get() < first_state.0 {
            return Err(found!(
                WrongState,
                "the QP is in {:?}, and takes that only from {first_state:?} on",
                self.record.state()
            ));
        }
        let inspected = match pending.sampler.spend() {
            Some(_spending) => keeping_errno(|| self.inspect(pending)),
            None => Ok(()),
        };
        let Some(posted) = pending.work.back() else { return inspected };
        self.check_work(pending, posted, Moment::Posting)?;
        inspected
    }

    /// The costly checks.
    #[inline(never)]
    fn inspect(self, pending: &mut Pending) -> Verdict {
        let answers = self.answers(pending);
        let Some(posted) = pending.work.back_mut() else { return Ok(()) };
        let digest = memory::digest(self.context, &posted.work);
        posted.inspection = Some(Inspection { site: Site::here(), digest, answers }.into());
        let work = &pending.work[pending.work.len() - 1].work;
        match work.target {
            _ if work.opcode.is_none() => memory::overlap(self.context, work, pending),
            Target::Datagram { .. } => {
                self.find_addressee(work).as_ref().and_then(Link::peer).map_or(Ok(()), |peer| {
                    connection::takes_datagrams(&peer)?;
                    connection::same_qkey(self.record, work, &peer)?;
                    connection::fits_a_receive(work, 0, &peer, Moment::Posting)
                })
            }
            _ => Ok(()),
        }
    }

    /// A count that grows with anything that the peer sends or writes, as far as that can be seen.
    pub(super) fn answers(self, pending: &Pending) -> u64 {
        let theirs = pending
            .link
            .as_ref()
            .and_then(Link::peer)
            .filter(|it| !std::ptr::eq(it.qp, self.record));
        self.record
            .received
            .value
            .get()
            .wrapping_add(theirs.map_or(0, |it| it.qp.sending.requests.get()))
    }

    /// The rules that every request is held to. Errors come before warnings.
    #[inline(always)]
    pub(super) fn check_work(self, pending: &Pending, posted: &Posted, moment: Moment) -> Verdict {
        let (own, work) = (self.record, &posted.work);
        if work.opcode.is_none() {
            return memory::room_for_grh(self, work)
                .and_then(|()| memory::local(self, work, moment));
        }
        memory::local(self, work, moment)?;
        memory::alignment(work)?;
        connection::fits_the_port(own, work)?;
        if moment == Moment::Posting && pending.unsignalled >= own.max_send_wr.get().max(1) {
            return Err(never_signalled(pending, own.max_send_wr.get()));
        }
        let peer = pending
            .link
            .as_ref()
            .and_then(Link::peer)
            .filter(|it| moment != Moment::Posting || it.qp.is_ready());
        if let Some(peer) = &peer {
            connection::same_psn(own, peer)?;
            memory::remote(work, peer, moment)?;
            connection::fits_a_receive(work, posted.message, peer, moment)?;
            if moment != Moment::Posting && connection::needs_same_mtu(own, work, peer) {
                connection::same_mtu(own, peer)?;
            }
            if moment == Moment::Posting && posted.message != 0 {
                connection::short_backoff(own, posted.message, peer)?;
            }
        }
        if work.fetches() { connection::read_resources(own, peer.as_ref()) } else { Ok(()) }
    }

    /// Takes back the last `count` of a posting, which the provider has refused.
    #[cold]
    pub fn refused(self, call: &str, posting: Posting, count: usize, errno: Errno) {
        let Posting { is_receive, serials } = posting;
        let refused = serials.end.saturating_sub(count as u64).max(serials.start)..serials.end;
        let mut pending = self.pending(is_receive).lock();
        let mut first = None;
        while let Some(place) = pending
            .work
            .iter()
            .rposition(|it| it.serial < refused.end)
            .filter(|&at| pending.work[at].serial >= refused.start)
        {
            let Some(posted) = pending.work.remove(place) else { break };
            let count = if is_receive { &self.record.receives } else { &self.record.messages };
            count
                .value
                .set(count.value.get().saturating_sub((is_receive || posted.message != 0).into()));
            self.unexpect(&pending, is_receive, posted.is_signalled.into());
            posted.span.cancel();
            first = Some(posted);
        }
        pending.unsignalled =
            pending.work.iter().rev().take_while(|it| !it.is_signalled).count() as u32;
        let is_jammed = !is_receive && pending.unsignalled >= self.record.max_send_wr.get().max(1);
        let jammed = is_jammed.then(|| never_signalled(&pending, self.record.max_send_wr.get()));
        drop(pending);

        let Some(Posted { work, .. }) =
            first.filter(|it| !it.is_reported && self.context.mode.explains)
        else {
            return;
        };
        let finding = jammed.or_else(|| self.why_refused(&work, errno));
        if let Some(finding) = finding {
            finding
                .of(format_args!("{call} on {self}, {work}"))
                .about(self.name(), self.record.address.get())
                .explain();
        }
    }

    /// A full queue is no mistake, and a native provider gives its own reasons to `--explain`.
    fn why_refused(self, work: &Work, errno: Errno) -> Option<Box<Finding>> {
        let (own, is_receive) = (self.record, work.opcode.is_none());
        let (limit, most) = if is_receive {
            ("max_recv_sge", &own.max_recv_sge)
        } else {
            ("max_send_sge", &own.max_send_sge)
        };
        let cause = if work.num_sge.cast_unsigned() > most.get() {
            format!("its num_sge is {}, but {limit} is {}", work.num_sge, most.get())
        } else if work.flags.contains(IBV_SEND_INLINE)
            && work.length > own.max_inline_data.get().into()
        {
            format!("it is inline, but max_inline_data is {}", own.max_inline_data.get())
        } else if is_receive && own.srq().is_some() {
            "the QP takes its receives from an SRQ".to_owned()
        } else if errno == Errno::EINVAL && own.state() != IBV_QPS_ERR {
            format!("the device does not take it on an {:?} in {:?}", own.kind(), own.state())
        } else {
            return None;
        };
        Some(found!(CallRefused, "{cause} ({errno:?})"))
            .filter(|_| self.context.mode.checks || self.context.is_hosted())
    }

    /// Forgets all its work, which will never complete.
    pub(crate) fn abandon_work(self) {
        for is_receive in [false, true] {
            let pending = std::mem::take(&mut *self.pending(is_receive).lock());
            self.unexpect(
                &pending,
                is_receive,
                pending.work.iter().filter(|it| it.is_signalled).count() as u32,
            );
            pending.work.iter().for_each(|it| it.span.end(IBV_WC_WR_FLUSH_ERR.0));
        }
        let own = self.record;
        [&own.messages, &own.receives, &own.received]
            .iter()
            .for_each(|count| count.value.set(0_u64));
    }
}

#[cold]
fn never_signalled(pending: &Pending, max_send_wr: u32) -> Box<Finding> {
    let count = pending.unsignalled;
    found!(
        NeverSignalled,
        "the last {count} requests are not signalled and max_send_wr is {max_send_wr}, so on an adapter the send queue is full for ever"
    )
}
