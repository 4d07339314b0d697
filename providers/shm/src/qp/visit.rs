//! Carrying out requests on the peer's QP, alone, as its adapter would.
//!
//! Every check comes before the first byte is written. Whoever takes a right away, at either end,
//! waits for the visit to be over before the call returns; that is what makes the copies here sound.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use super::{
    link::{Obstacle, PEER_GONE, Target},
    pending::{Pending, Request},
};
use crate::{
    fabric::Peer,
    limits::{MAX_MESSAGE, MAX_SGE},
    node::Node,
    os::{self, Direction, Span},
    shared::{Held, Message, Need, QpRecord, Spans, Standing, Unfit, Urgency},
};

/// The claim on a peer's QP.
pub struct Visit<'a> {
    node: &'a Node,
    /// The PD of our own QP.
    pd: u32,
    peer: &'a Peer,
    target: &'a mut Target,
    number: u32,
    record: &'a QpRecord,
    held: Option<Held<'a>>,
    psn: &'a mut u32,
    mtu_bits: u32,
    news: Option<Urgency>,
}

/// Checks the local half of a request, and appends its buffers to `spans`.
#[inline(always)]
fn local(
    node: &Node,
    pd: u32,
    pending: &Pending,
    request: &Request,
    spans: &mut Spans,
) -> Result<(), Obstacle> {
    let atomic = matches!(request.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
    if request.length > MAX_MESSAGE {
        return Err(Obstacle::Failure(
            IBV_WC_LOC_LEN_ERR,
            "it is longer than the port's max_msg_sz",
        ));
    }
    if atomic && request.length != 8 {
        return Err(Obstacle::Failure(
            IBV_WC_LOC_LEN_ERR,
            "an atomic's buffer is not 8 bytes long",
        ));
    }
    let found = pending.buffers(request, &node.segment.keys, pd, spans);
    found.map_err(|why| Obstacle::Failure(IBV_WC_LOC_PROT_ERR, why))
}

/// What is wrong with the first request at our own end, which an adapter finds without the peer.
#[cold]
pub fn local_fault(node: &Node, pd: u32, pending: &Pending) -> Option<Obstacle> {
    local(node, pd, pending, pending.requests.front()?, &mut Spans::new()).err()
}

impl<'a> Visit<'a> {
    #[inline(always)]
    pub fn new(
        node: &'a Node,
        pd: u32,
        peer: &'a Peer,
        target: &'a mut Target,
        (number, held): (u32, Held<'a>),
        (psn, mtu_bits): (&'a mut u32, u32),
    ) -> Self {
        let (record, held) = (peer.segment.qp(number), Some(held));
        Self { node, pd, peer, target, number, record, held, psn, mtu_bits, news: None }
    }

    /// Carries out the first pending request and perhaps some more. Returns how many.
    #[inline(always)]
    pub fn carry_out(&mut self, pending: &Pending) -> Result<usize, Obstacle> {
        let (request, mut ours) = (&pending.requests[0], Spans::new());
        local(self.node, self.pd, pending, request, &mut ours)?;
        let count = match request.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => self.send(request, &ours).map(|()| 1),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ => self.transfer(pending, &mut ours),
            IBV_WR_RDMA_WRITE_WITH_IMM => self.write_with_immediate(request, &ours).map(|()| 1),
            _ => self.atomic(request, &ours).map(|()| 1),
        }?;
        for done in pending.requests.iter().take(count) {
            let packets = (done.length.saturating_sub(1) >> self.mtu_bits) + 1;
            *self.psn = (*self.psn + packets) & 0xff_ffff;
        }
        self.record.arrivals.psn.store(*self.psn, Relaxed);
        Ok(count)
    }

    /// Tells the peer of the messages that it has been sent, which the end of the visit does too.
    #[inline(always)]
    pub fn announce(&mut self) {
        if let Some(urgency) = self.news.take() {
            self.peer.segment.announce(self.number, urgency);
        }
    }

    /// The message for a request that consumes the peer's next receive, and that receive's ordinal.
    #[inline(always)]
    fn message(&self, request: &Request) -> Result<(Message, u32), Obstacle> {
        let ordinal = self.record.arrivals.messages.load(Relaxed);
        if !self.target.inbox.has_receive(ordinal) {
            return Err(Obstacle::NoReceive(self.record.settings.rnr_timer.load(Relaxed)));
        }
        let message = Message {
            status: IBV_WC_SUCCESS,
            length: request.length,
            immediate: (request.opcode != IBV_WR_SEND).then_some(request.immediate),
            is_write: request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM,
            solicited: request.flags.contains(IBV_SEND_SOLICITED),
        };
        Ok((message, ordinal))
    }

    /// Adds a message whose data, if it has any, is in place.
    fn deliver(&mut self, message: Message) {
        self.target.inbox.add(&self.record.arrivals, message);
        self.news = self.news.max(Some(message.urgency()));
    }

    #[inline(always)]
    fn need(&self, access: ibv_access_flags, standing: Standing) -> Need {
        Need { pd: self.record.settings.pd.load(Relaxed), access, standing }
    }

    #[inline(always)]
    fn destination(
        &self,
        ordinal: u32,
        length: u32,
        standing: Standing,
        spans: &mut Spans,
    ) -> Result<(), Unfit> {
        let need = self.need(IBV_ACCESS_LOCAL_WRITE, standing);
        self.target.inbox.destination(ordinal, length, &self.peer.segment.keys, need, spans)
    }

    #[inline(always)]
    fn send(&mut self, request: &Request, ours: &Spans) -> Result<(), Obstacle> {
        let ((message, ordinal), mut theirs) = (self.message(request)?, Spans::new());
        if let Err(unfit) = self.destination(ordinal, message.length, Standing::Valid, &mut theirs)
        {
            return Err(self.refuse_send(message, unfit));
        }
        let Target { inbox, freed, unplaced, .. } = &mut *self.target;
        let counts = (&self.record.arrivals, &self.record.placement);
        // SAFETY: our buffers are registered or inline, and add up to the request's length.
        if unsafe { inbox.try_carry(counts, freed, message, ours) } {
            *unplaced = true;
            self.news = self.news.max(Some(message.urgency()));
            return Ok(());
        }
        self.place_earlier()?;
        self.copy_all(Direction::ToPeer, ours, &theirs, message.length)?;
        self.deliver(message);
        Ok(())
    }

    /// Completes the peer's receive with an error, which is all that the peer is told.
    #[cold]
    fn refuse_send(&mut self, message: Message, unfit: Unfit) -> Obstacle {
        let (theirs, ours, why) = match unfit {
            Unfit::TooShort => {
                (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR, "the peer's receive is too short")
            }
            Unfit::Protection(why) => (IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, why),
        };
        self.deliver(Message { status: theirs, length: 0, immediate: None, ..message });
        self.record.settings.fail();
        Obstacle::Failure(ours, why)
    }

    /// Checks a request's access to the peer's memory, and returns where that is.
    #[inline(always)]
    fn remote(&self, request: &Request, access: ibv_access_flags) -> Result<Span, Obstacle> {
        if !ibv_access_flags(self.record.settings.access.load(SeqCst)).contains(access) {
            let why = "the qp_access_flags of the peer's QP do not allow it";
            return Err(Obstacle::Failure(IBV_WC_REM_INV_REQ_ERR, why));
        }
        if access == IBV_ACCESS_REMOTE_ATOMIC && !request.remote_address.is_multiple_of(8) {
            return Err(Obstacle::Failure(
                IBV_WC_REM_INV_REQ_ERR,
                "an atomic's address is not aligned",
            ));
        }
        // The key of no bytes is not looked at.
        if request.length == 0 {
            return Ok(Span { address: 0, length: 0 });
        }
        let range =
            ibv_sge { addr: request.remote_address, length: request.length, lkey: request.rkey };
        let span = self.peer.segment.keys.translate(&range, self.need(access, Standing::Valid));
        span.map_err(|why| Obstacle::Failure(IBV_WC_REM_ACCESS_ERR, why))
    }

    /// Fails the peer's QP too, with the event that goes with the failure of our request.
    #[cold]
    fn fault(&mut self, failure: Obstacle) -> Obstacle {
        let event = match failure.verdict().0 {
            IBV_WC_REM_ACCESS_ERR => IBV_EVENT_QP_ACCESS_ERR,
            IBV_WC_REM_INV_REQ_ERR => IBV_EVENT_QP_REQ_ERR,
            _ => IBV_EVENT_QP_FATAL,
        };
        self.record.settings.fail();
        self.record.settings.fault.store(event.0 + 1, SeqCst);
        self.peer.segment.call_attention(self.number);
        self.news = Some(Urgency::Solicited);
        failure
    }

    /// Does the first request, a write or a read, in one system call with those like it that follow.
    #[inline(never)]
    fn transfer(&mut self, pending: &Pending, ours: &mut Spans) -> Result<usize, Obstacle> {
        let first = &pending.requests[0];
        let (direction, access) = match first.opcode {
            IBV_WR_RDMA_WRITE => (Direction::ToPeer, IBV_ACCESS_REMOTE_WRITE),
            _ => (Direction::FromPeer, IBV_ACCESS_REMOTE_READ),
        };
        let (mut theirs, mut total) = (Spans::new(), first.length);
        theirs.push(self.remote(first, access).map_err(|failure| self.fault(failure))?);
        // One that would fail ends the run, and fails when it is the first.
        for next in pending.requests.iter().skip(1).take_while(|next| next.opcode == first.opcode) {
            let before = ours.len();
            if ours.remaining_capacity() < MAX_SGE as usize
                || theirs.is_full()
                || next.length > MAX_MESSAGE - total
            {
                break;
            }
            match local(self.node, self.pd, pending, next, ours)
                .and_then(|()| self.remote(next, access))
            {
                Ok(span) => theirs.push(span),
                Err(_) => {
                    ours.truncate(before);
                    break;
                }
            }
            total += next.length;
        }

        self.place_earlier()?;
        let mut left = self.copy(direction, ours, &theirs, total)?;
        let whole = theirs.iter().take_while(|span| {
            left.checked_sub(span.length).inspect(|rest| left = *rest).is_some()
        });
        match whole.count() {
            0 => Err(self.copy_failed(Errno::EFAULT)),
            count => Ok(count),
        }
    }

    #[inline(never)]
    fn write_with_immediate(&mut self, request: &Request, ours: &Spans) -> Result<(), Obstacle> {
        let theirs =
            self.remote(request, IBV_ACCESS_REMOTE_WRITE).map_err(|failure| self.fault(failure))?;
        let (message, _) = self.message(request)?;
        self.place_earlier()?;
        self.copy_all(Direction::ToPeer, ours, &[theirs], request.length)?;
        self.deliver(message);
        Ok(())
    }

    #[inline(never)]
    fn atomic(&mut self, request: &Request, ours: &Spans) -> Result<(), Obstacle> {
        let theirs = [self
            .remote(request, IBV_ACCESS_REMOTE_ATOMIC)
            .map_err(|failure| self.fault(failure))?];
        self.place_earlier()?;
        let member = &self.node.member;
        let _exclusive = (member.atomic_lock(theirs[0].address).take_soon(member))
            .ok_or(Obstacle::Silence("a stopped process is in the middle of an atomic"))?;
        let mut old = 0u64;
        self.copy_all(Direction::FromPeer, &[Span::of(&raw mut old, 8)], &theirs, 8)?;
        let mut new = match request.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(request.compare_add),
            _ if old == request.compare_add => request.swap,
            _ => old,
        };
        if new != old {
            self.copy_all(Direction::ToPeer, &[Span::of(&raw mut new, 8)], &theirs, 8)?;
        }
        // SAFETY: our buffers are registered as writable, and are 8 bytes long in all.
        unsafe { os::scatter((&raw const old).cast(), ours) };
        Ok(())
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
    fn place_inbox(&mut self) -> Result<(), Obstacle> {
        let (placement, sent) =
            (&self.record.placement, self.record.arrivals.messages.load(Relaxed));
        if placement.messages.load(Acquire) == sent {
            return Ok(());
        }
        let _placing = (placement.claim.take_soon(&self.node.member))
            .ok_or(Obstacle::Silence("the peer is stopped in the middle of a poll"))?;
        for _ in 0..self.target.inbox.shape().depth {
            let ordinal = placement.messages.load(Relaxed);
            let Some(arrival) = self.target.inbox.arrival(ordinal) else { break };
            if let Some(data) = arrival.data {
                let (length, mut theirs) = (data.length as u32, Spans::new());
                if self.destination(ordinal, length, Standing::Revoked, &mut theirs).is_err() {
                    let why = "the peer's shared state is corrupt";
                    return Err(self.fault(Obstacle::Failure(IBV_WC_REM_OP_ERR, why)));
                }
                self.copy_all(Direction::ToPeer, &[data], &theirs, length)?;
            }
            arrival.mark_placed(ordinal, placement);
        }
        Ok(())
    }

    /// Copies between spans that were checked and are `length` bytes long. Returns how far it got.
    #[inline(always)]
    fn copy(
        &mut self,
        way: Direction,
        ours: &[Span],
        theirs: &[Span],
        length: u32,
    ) -> Result<usize, Obstacle> {
        if length == 0 {
            return Ok(0);
        }
        // SAFETY: the callers pass what is registered for this access, or a variable of their own.
        unsafe { self.peer.copy(way, ours, theirs) }.map_err(|errno| self.copy_failed(errno))
    }

    fn copy_all(
        &mut self,
        way: Direction,
        ours: &[Span],
        theirs: &[Span],
        length: u32,
    ) -> Result<(), Obstacle> {
        match self.copy(way, ours, theirs, length)? {
            done if done == length as usize => Ok(()),
            _ => Err(self.copy_failed(Errno::EFAULT)),
        }
    }

    #[cold]
    fn copy_failed(&mut self, errno: Errno) -> Obstacle {
        let why = match errno {
            _ if errno == Errno::ESRCH || !self.peer.segment.pulse.beats() => return PEER_GONE,
            Errno::EPERM | Errno::ENOSYS => "the peer's memory is closed to this process",
            _ => "registered memory, here or at the peer, is no longer mapped",
        };
        self.fault(Obstacle::Failure(IBV_WC_REM_OP_ERR, why))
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
