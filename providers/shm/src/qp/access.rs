//! Touching a peer's memory, alone, as its adapter would.
//!
//! Every check comes before the first byte is written. The caller has a claim that whoever takes a
//! right away, at either end, waits for; that is what makes the copies here sound.

#![allow(unsafe_code)]

use ibvrs_abi::verbs::*;
use ibvrs_core::Errno;

use super::{
    Obstacle,
    pending::{Aim, Pending, Request},
};
use crate::{
    fabric::Peer,
    limits::{MAX_MESSAGE, MAX_SGE},
    node::Node,
    os::{self, Direction, Span},
    shared::{Need, Places, Receive, Standing},
};

/// The rights that a request has in a peer.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub node: &'a Node,
    /// The PD of our own QP.
    pub own_pd: u32,
    pub peer: &'a Peer,
    /// The PD that remote keys must be of, and the one for those of a receive.
    pub pd: u32,
    pub receive_pd: u32,
    /// The peer's QP, and its `qp_access_flags`.
    pub qp: u32,
    pub allowed: ibv_access_flags,
}

impl Access<'_> {
    /// Carries out the first request, which consumes no receive, and perhaps some more, up to `most`
    /// in all. Returns how many.
    #[inline(always)]
    pub fn one_sided(
        &self,
        pending: &Pending,
        ours: &mut Places,
        most: usize,
    ) -> Result<usize, Obstacle> {
        match pending.requests[0].opcode {
            IBV_WR_RDMA_WRITE => self.transfer(pending, ours, most, Direction::ToPeer),
            IBV_WR_RDMA_READ => self.transfer(pending, ours, most, Direction::FromPeer),
            _ => self.atomic(&pending.requests[0], ours).map(|()| 1),
        }
    }

    /// Puts in place the data of a request that consumes `receive`.
    #[inline(never)]
    pub fn land(
        &self,
        request: &Request,
        ours: &Places,
        receive: Receive<'_>,
    ) -> Result<(), Obstacle> {
        let (keys, mut theirs) = (&self.peer.segment.keys, Places::new());
        if request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM {
            self.remote(request, IBV_ACCESS_REMOTE_WRITE, &mut theirs)?;
        } else {
            self.destination(receive, request.length, Standing::Valid, &mut theirs)?;
        }
        let invalidates = request.opcode == IBV_WR_SEND_WITH_INV;
        // Such a window is for this QP alone, so nobody else can be using it.
        if invalidates
            && keys.grant(request.word, Standing::Valid).is_none_or(|it| it.qp != self.qp)
        {
            let why = "the key to invalidate is not that of a window bound to the peer's QP";
            return Err(Obstacle::Refusal(IBV_WC_REM_INV_REQ_ERR, why));
        }
        self.copy_all(Direction::ToPeer, &ours.spans, &theirs, request.length)?;
        if invalidates {
            keys.set_standing(request.word >> 8, Standing::Gone);
        }
        Ok(())
    }

    /// Finds where a receive puts a message.
    #[inline(always)]
    pub fn destination(
        &self,
        receive: Receive<'_>,
        length: u32,
        standing: Standing,
        theirs: &mut Places,
    ) -> Result<(), Obstacle> {
        let need = Need::local(self.receive_pd, IBV_ACCESS_LOCAL_WRITE, standing);
        receive.destination(length, &self.peer.segment.keys, need, theirs).map_err(Obstacle::Unfit)
    }

    /// Checks a request's access to the peer's memory, and appends where that is to `theirs`.
    #[inline(always)]
    fn remote(
        &self,
        request: &Request,
        access: ibv_access_flags,
        theirs: &mut Places,
    ) -> Result<(), Obstacle> {
        let (Aim::Memory { address, rkey, .. }, true) =
            (request.aim, self.allowed.contains(access))
        else {
            let why = "the qp_access_flags of the peer's QP do not allow it";
            return Err(Obstacle::Refusal(IBV_WC_REM_INV_REQ_ERR, why));
        };
        // The key of no bytes is not looked at.
        if request.length == 0 {
            theirs.spans.push(Span { address: 0, length: 0 });
            return Ok(());
        }
        let need = Need { pd: self.pd, qp: self.qp, access, standing: Standing::Valid };
        let place = self.peer.segment.keys.translate(rkey, address, request.length.into(), need);
        place
            .map(|place| theirs.push(place))
            .map_err(|why| Obstacle::Refusal(IBV_WC_REM_ACCESS_ERR, why))
    }

    /// Does the first request, a write or a read, in one system call with those like it that follow.
    #[inline(always)]
    fn transfer(
        &self,
        pending: &Pending,
        ours: &mut Places,
        most: usize,
        way: Direction,
    ) -> Result<usize, Obstacle> {
        let access =
            if way == Direction::ToPeer { IBV_ACCESS_REMOTE_WRITE } else { IBV_ACCESS_REMOTE_READ };
        let (first, mut theirs) = (&pending.requests[0], Places::new());
        self.remote(first, access, &mut theirs)?;
        let mut total = first.length;
        // One that would fail ends the run, and fails when it is the first.
        let alike = |next: &&Request| (next.opcode, next.srq) == (first.opcode, first.srq);
        for next in pending.requests.iter().take(most).skip(1).take_while(alike) {
            let before = ours.spans.len();
            if theirs.shared
                || ours.spans.remaining_capacity() < MAX_SGE as usize
                || theirs.spans.is_full()
                || next.length > MAX_MESSAGE - total
            {
                break;
            }
            let found = pending.local(self.node, self.own_pd, next, ours);
            if found.and_then(|()| self.remote(next, access, &mut theirs)).is_err() {
                ours.spans.truncate(before);
                break;
            }
            total += next.length;
        }

        let mut left = self.copy(way, &ours.spans, &theirs, total)?;
        let whole = (theirs.spans.iter()).take_while(|span| {
            left.checked_sub(span.length).inspect(|rest| left = *rest).is_some()
        });
        match whole.count() {
            0 => Err(self.copy_failed(Errno::EFAULT, &theirs)),
            count => Ok(count),
        }
    }

    #[inline(never)]
    fn atomic(&self, request: &Request, ours: &Places) -> Result<(), Obstacle> {
        let (only_writes, mut theirs) = (request.opcode == IBV_WR_ATOMIC_WRITE, Places::new());
        let Aim::Memory { address, operands: [first, second], .. } = request.aim else {
            return Err(Obstacle::Local(IBV_WC_LOC_QP_OP_ERR, "an atomic has no address"));
        };
        if !address.is_multiple_of(8) {
            return Err(Obstacle::Refusal(
                IBV_WC_REM_INV_REQ_ERR,
                "an atomic's address is not aligned",
            ));
        }
        self.remote(
            request,
            if only_writes { IBV_ACCESS_REMOTE_WRITE } else { IBV_ACCESS_REMOTE_ATOMIC },
            &mut theirs,
        )?;
        let member = &self.node.member;
        let _exclusive = (member.atomic_lock(theirs.spans[0].address).take_soon(member))
            .ok_or(Obstacle::Busy("a stopped process is in the middle of an atomic"))?;
        let mut old = 0u64;
        if !only_writes {
            self.copy_all(Direction::FromPeer, &[Span::of(&raw mut old, 8)], &theirs, 8)?;
        }
        let mut new = match request.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(first),
            _ if only_writes || old == first => second,
            _ => old,
        };
        if only_writes || new != old {
            self.copy_all(Direction::ToPeer, &[Span::of(&raw mut new, 8)], &theirs, 8)?;
        }
        if !only_writes {
            // SAFETY: our buffers are registered as writable, and are 8 bytes long in all.
            unsafe { os::scatter((&raw const old).cast(), &ours.spans) };
        }
        Ok(())
    }

    /// Copies between spans that were checked and are `length` bytes long. Returns how far it got.
    #[inline(always)]
    fn copy(
        &self,
        way: Direction,
        ours: &[Span],
        theirs: &Places,
        length: u32,
    ) -> Result<usize, Obstacle> {
        if length == 0 {
            return Ok(0);
        }
        // SAFETY: the callers pass what is registered for this access, or a variable of their own.
        unsafe { self.peer.copy(way, ours, &theirs.spans, theirs.shared) }
            .map_err(|errno| self.copy_failed(errno, theirs))
    }

    pub fn copy_all(
        &self,
        way: Direction,
        ours: &[Span],
        theirs: &Places,
        length: u32,
    ) -> Result<(), Obstacle> {
        match self.copy(way, ours, theirs, length)? {
            done if done == length as usize => Ok(()),
            _ => Err(self.copy_failed(Errno::EFAULT, theirs)),
        }
    }

    #[cold]
    fn copy_failed(&self, errno: Errno, theirs: &Places) -> Obstacle {
        let (status, why) = match errno {
            _ if errno == Errno::ESRCH || !self.peer.segment.pulse.beats() => {
                return Obstacle::PeerGone;
            }
            Errno::EPERM | Errno::ENOSYS => {
                (IBV_WC_REM_OP_ERR, "the peer's memory is closed to this process")
            }
            _ if theirs.on_demand => {
                (IBV_WC_REM_ACCESS_ERR, "the range of an on-demand region is not mapped")
            }
            _ => (IBV_WC_REM_OP_ERR, "registered memory, here or at the peer, is no longer mapped"),
        };
        Obstacle::Refusal(status, why)
    }
}
