//! The rules about the two ends of a connection, and finding the other end on this machine.

use std::{fmt, net::Ipv6Addr, sync::Arc};

use ibvrs_abi::verbs::*;

use super::{Moment, Target, Verdict, Work, found, memory::GRH};
use crate::{
    Queue,
    board::{AhRecord, Board, Held, QueueRecord, Record},
    finding::keeping_errno,
};

/// PSNs and QP numbers have 24 bits.
pub const PSN_MASK: u32 = 0xff_ffff;
/// The `rnr_retry` that never gives up.
pub const FOR_EVER: u32 = 7;

/// The way to another QP's record.
#[derive(Clone)]
pub struct Link {
    held: Held,
    ready_at: u64,
}

/// The QP at the other end.
pub struct Peer<'a> {
    pub board: &'a Board,
    pub qp: &'a QueueRecord,
    pub held: &'a Held,
}

impl Link {
    fn to(board: &Arc<Board>, (index, qp): (u32, &QueueRecord)) -> Option<Self> {
        Some(Self { held: Held::new(board, index)?, ready_at: qp.ready_at.get() })
    }

    /// The QP, unless it has been reset since. It may have failed, or been destroyed.
    #[inline(always)]
    pub fn peer(&self) -> Option<Peer<'_>> {
        let (held, qp) = (&self.held, self.held.qp());
        (qp.ready_at.get() == self.ready_at).then(|| Peer { board: held.board(), qp, held })
    }
}

impl Peer<'_> {
    pub fn is_in_this_process(&self) -> bool {
        self.board.header().pid.get() == std::process::id()
    }

    /// The queue that its receives come from.
    #[inline(always)]
    pub fn receiver(&self) -> &QueueRecord {
        self.qp.srq().and_then(|index| self.board.at(index)).unwrap_or(self.qp)
    }

    /// Whether the message with this place among ours finds no receive. With an SRQ that shows only
    /// once the peer has polled all that it has had.
    pub fn lacks_receive(&self, message: u64) -> bool {
        let receiver = self.receiver();
        match self.qp.kind() {
            IBV_QPT_XRC_RECV => false,
            _ if self.qp.srq().is_none() => message > receiver.receives.value.get(),
            _ => {
                message > self.qp.received.value.get()
                    && receiver.receives.value.get() == receiver.received.value.get()
            }
        }
    }
}

impl fmt::Display for Peer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the peer's QP {}", self.qp.number())?;
        if self.is_in_this_process() {
            Ok(())
        } else {
            write!(f, " (pid {})", self.board.header().pid.get())
        }
    }
}

/// The bytes of an `ibv_mtu`.
fn bytes_of(mtu: u32) -> u64 {
    128 << mtu.min(5)
}

/// Whether `one` is addressed to `other`'s number and port.
fn aims_at(one: &QueueRecord, other: &QueueRecord) -> bool {
    one.peer() == Some(other.number()) && other.has_address(one.path.destination.get())
}

impl Queue<'_> {
    /// Looks for the other end. Each must be addressed to the other, since before neither was last reset.
    pub(super) fn find_peer(self) -> Option<Link> {
        let own = self.record;
        let is_it = |other: &QueueRecord| {
            aims_at(own, other)
                && aims_at(other, own)
                && other.ready_at.get() > own.reset_at.get()
                && own.ready_at.get() > other.reset_at.get()
        };
        let number = own.peer()?.into();
        keeping_errno(|| {
            self.context.process.search(|board| Link::to(board, board.find(number, is_it)?))
        })
    }

    /// Compares a QP that has just come to RTR with its peer, if that has too.
    pub(crate) fn connected(self) {
        let link = self.find_peer();
        let verdict =
            link.as_ref().and_then(Link::peer).map_or(Ok(()), |peer| same_mtu(self.record, &peer));
        self.context.process.in_flight(self.index).sends.lock().link = link;
        if let Err(finding) = verdict {
            finding
                .of(format_args!("ibv_modify_qp on {self}"))
                .about("the QP", self.record.address.get())
                .report();
        }
    }

    /// The UD QP that a datagram goes to.
    pub(super) fn find_addressee(self, work: &Work) -> Option<Link> {
        let Target::Datagram { ah, remote_qpn, .. } = work.target else { return None };
        let destination = self.context.board.find(ah, |_: &AhRecord| true)?.1.destination.get();
        let is_it =
            |it: &QueueRecord| it.kind() == self.record.kind() && it.has_address(destination);
        let look = |board: &Arc<Board>| {
            Link::to(board, board.find(remote_qpn.into(), is_it).filter(|_| board.is_alive())?)
        };
        // Another process may have the number of a destroyed QP by now.
        let search = |is_live| {
            self.context
                .process
                .search(|board| look(board).filter(|it| it.held.qp().entry().is_live() == is_live))
        };
        keeping_errno(|| search(true).or_else(|| search(false)))
    }

    /// For a QP that gets no answer: checks whether another QP than its destination is waiting for it.
    pub(super) fn aims_at_its_peer(self) -> Verdict {
        let (own, destination) = (self.record, self.record.path.destination.get());
        let is_waiting = |it: &(u32, &QueueRecord)| {
            aims_at(it.1, own)
                && it.1.has_address(destination)
                && it.1.ready_at.get() > own.reset_at.get()
                && !aims_at(own, it.1)
        };
        let look = |board: &Arc<Board>| {
            Link::to(board, board.live().find(is_waiting).filter(|_| board.is_alive())?)
        };
        let found = own.peer().and_then(|_| self.context.process.search(look));
        match found.as_ref().and_then(Link::peer) {
            Some(peer) => Err(found!(
                QpnMismatch,
                "its dest_qp_num is {}, but it is {peer} that is connected to this one",
                own.path.dest_qp_num.get()
            )),
            None => Ok(()),
        }
    }

    /// What the QP that this one is addressed to is like, if that is on this machine but not connected to it.
    pub(super) fn describe_destination(self) -> Option<String> {
        let own = self.record;
        let number = own.peer()?.into();
        let look = |board: &Arc<Board>| {
            Link::to(board, board.find(number, |it| aims_at(own, it)).filter(|_| board.is_alive())?)
        };
        let link = self.context.process.search(look)?;
        let peer = link.peer()?;
        Some(match peer.qp.peer() {
            _ if !peer.qp.entry().is_live() => {
                format!("{peer}, which dest_qp_num names, has been destroyed")
            }
            None => format!(
                "{peer} is in {:?}, and takes requests only from IBV_QPS_RTR on",
                peer.qp.state()
            ),
            Some(_) => {
                format!("{peer} is not connected to this one: it has {}", Attributes(peer.qp))
            }
        })
    }
}

/// A QP's attributes, in a form to compare with the peer's by eye.
pub struct Attributes<'a>(pub &'a QueueRecord);

impl fmt::Display for Attributes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.0.path;
        let dgid: [u8; 16] = zerocopy::transmute!(path.dgid.each_ref().map(|half| half.get()));
        write!(
            f,
            "qp_num={} dest_qp_num={} dlid={} ",
            self.0.number(),
            path.dest_qp_num.get(),
            path.dlid.get()
        )?;
        write!(f, "dgid={} path_mtu={}", Ipv6Addr::from(dgid), bytes_of(path.path_mtu.get()))?;
        macro_rules! show {
            ($($field:ident)*) => { $(write!(f, " {}={}", stringify!($field), path.$field.get())?;)* };
        }
        show!(sq_psn rq_psn max_rd_atomic max_dest_rd_atomic timeout retry_cnt rnr_retry min_rnr_timer);
        Ok(())
    }
}

pub(super) fn same_mtu(own: &QueueRecord, peer: &Peer<'_>) -> Verdict {
    match [own, peer.qp].map(|it| ibv_mtu(it.path.path_mtu.get())) {
        [ours, theirs] if ours == theirs => Ok(()),
        [ours, theirs] => Err(found!(
            MtuMismatch,
            "its path_mtu is {ours:?}, but that of {peer} is {theirs:?}, so a message of more than {} bytes fails",
            bytes_of(ours.0.min(theirs.0))
        )),
    }
}

/// Whether a message has packets that the smaller of two MTUs does not allow.
pub(super) fn needs_same_mtu(own: &QueueRecord, work: &Work, peer: &Peer<'_>) -> bool {
    work.length > bytes_of(own.path.path_mtu.get().min(peer.qp.path.path_mtu.get()))
}

/// For a QP that sends. An unreliable one takes up any PSN.
#[inline(always)]
pub(super) fn same_psn(own: &QueueRecord, peer: &Peer<'_>) -> Verdict {
    match (own.path.sq_psn.get(), peer.qp.path.rq_psn.get()) {
        (ours, theirs) if ours == theirs || own.kind() == IBV_QPT_UC => Ok(()),
        (ours, theirs) => Err(found!(
            PsnMismatch,
            "its QP's sq_psn is {ours}, but the rq_psn of {peer} is {theirs}"
        )),
    }
}

/// For a read or an atomic.
pub(super) fn read_resources(own: &QueueRecord, peer: Option<&Peer<'_>>) -> Verdict {
    let ours = own.path.max_rd_atomic.get();
    match peer.map(|peer| (peer, peer.qp.path.max_dest_rd_atomic.get())) {
        _ if own.peer().is_none() => Ok(()),
        _ if ours == 0 => Err(found!(
            NoReadResources,
            "its QP's max_rd_atomic is 0, which allows no read and no atomic"
        )),
        Some((peer, 0)) => Err(found!(
            NoReadResources,
            "the max_dest_rd_atomic of {peer} is 0, which allows no read and no atomic"
        )),
        Some((peer, theirs)) if theirs < ours => Err(found!(
            ReadDepthMismatch,
            "its QP's max_rd_atomic is {ours}, but the max_dest_rd_atomic of {peer} is {theirs}"
        )),
        _ => Ok(()),
    }
}

/// Checks a send against the peer's receives. `message` is its place among those that take one.
#[inline(always)]
pub(super) fn fits_a_receive(
    work: &Work,
    message: u64,
    peer: &Peer<'_>,
    moment: Moment,
) -> Verdict {
    let (receiver, is_datagram) = (peer.receiver(), !peer.qp.is_connected());
    let (longest, needed) = (
        || u64::from(receiver.longest_receive.get()),
        work.length + if is_datagram { GRH } else { 0 },
    );
    if !work.is_send() || needed <= longest() || peer.qp.kind() == IBV_QPT_XRC_RECV {
        return Ok(());
    }
    // A longer receive may be yet to come, unless one is waiting for this very message.
    let posted = receiver.receives.value.0.load(std::sync::atomic::Ordering::Acquire);
    let is_waiting = match is_datagram || peer.qp.srq().is_some() {
        true => posted > receiver.received.value.get(),
        false => message <= posted,
    };
    let (longest, length) = (longest(), work.length);
    if needed <= longest || !(is_waiting || moment != Moment::Posting && posted != 0) {
        Ok(())
    } else if length <= longest {
        Err(found!(
            NoRoomForGrh,
            "the receives of {peer} have at most {longest} bytes, but it needs {needed} with the {GRH} bytes of GRH in front"
        ))
    } else {
        Err(found!(
            ReceiveTooSmall,
            "it has {length} bytes, but the receives of {peer} have at most {longest}"
        ))
    }
}

/// Checks that a send which is early will not wait for long.
#[inline(always)]
pub(super) fn short_backoff(own: &QueueRecord, message: u64, peer: &Peer<'_>) -> Verdict {
    let waits = peer.qp.path.min_rnr_timer.get() == 0
        && own.kind() == IBV_QPT_RC
        && own.path.rnr_retry.get() != 0;
    match waits && peer.lacks_receive(message) {
        true => Err(found!(
            LongRnrTimer,
            "{peer} has no receive for it yet, and its min_rnr_timer of 0 means a wait of 655 ms"
        )),
        false => Ok(()),
    }
}

/// Checks a datagram against its own port.
#[inline(always)]
pub(super) fn fits_the_port(own: &QueueRecord, work: &Work) -> Verdict {
    let mtu = own.path.path_mtu.get();
    match own.kind() == IBV_QPT_UD && mtu != 0 && work.is_send() && work.length > bytes_of(mtu) {
        true => Err(found!(
            DatagramTooLong,
            "a datagram is one packet, and the port's active_mtu is {} bytes",
            bytes_of(mtu)
        )),
        false => Ok(()),
    }
}

/// Checks that the QP which a datagram goes to is there to take it.
pub(super) fn takes_datagrams(peer: &Peer<'_>) -> Verdict {
    match peer.qp.entry().is_live() {
        _ if peer.qp.is_ready() => Ok(()),
        true => Err(found!(
            DatagramDropped,
            "{peer}, which remote_qpn names, is in {:?}",
            peer.qp.state()
        )),
        false => Err(found!(DatagramDropped, "{peer}, which remote_qpn names, has been destroyed")),
    }
}

/// Checks a datagram against the QP that it goes to.
pub(super) fn same_qkey(own: &QueueRecord, work: &Work, peer: &Peer<'_>) -> Verdict {
    let Target::Datagram { remote_qkey, .. } = work.target else { return Ok(()) };
    // The top bit stands for the sender's own.
    let sent = if remote_qkey >> 31 == 0 { remote_qkey } else { own.path.qkey.get() };
    match peer.qp.path.qkey.get() {
        qkey if qkey == sent || qkey == remote_qkey => Ok(()),
        qkey => Err(found!(
            QkeyMismatch,
            "it carries the Q_Key {sent:#x}, but the qkey of {peer} is {qkey:#x}, so it is dropped"
        )),
    }
}
