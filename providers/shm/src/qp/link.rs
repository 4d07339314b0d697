//! From a connected QP to its peer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, uncancellable};

use super::{
    mailboxes::Mailboxes,
    obstacle::{Obstacle, check_port},
    target::Target,
    visit::Visit,
};
use crate::{
    fabric::{Dial, Peer},
    limits::{LID, QP_INDEX_BITS},
    node::Node,
};

/// No request gives up on a silent peer sooner, since a running process can be kept from the
/// processor for far longer than an adapter takes to answer. Adapters have such a floor too.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

/// What a QP's attributes say about sending.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub from: u32,
    pub to: u32,
    /// The type that the peer's QP must have.
    pub peer_kind: ibv_qp_type,
    pub sl: u8,
    lid: u16,
    gid: Option<ibv_gid>,
    pub pkey_index: u32,
    /// Whether the port could refuse its packets even in its first state.
    unusual: bool,
    /// Whether it is neither that nor for XRC.
    pub is_plain: bool,
    /// The path MTU is 2 to this power.
    mtu_bits: u32,
    first_psn: u32,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
}

impl Route {
    pub fn new(node: &Node, from: u32, kind: ibv_qp_type, attr: &ibv_qp_attr) -> Self {
        let gid = (attr.ah_attr.is_global != 0).then_some(attr.ah_attr.grh.dgid);
        let unusual = attr.pkey_index != 0
            || gid.is_some_and(|gid| gid.raw != node.member.fabric().gid().raw);
        ibvrs_core::convert!(attr => Route {
            timeout, retry_cnt, rnr_retry;
            from: from,
            to: attr.dest_qp_num & 0xff_ffff,
            peer_kind: if kind == IBV_QPT_XRC_SEND { IBV_QPT_XRC_RECV } else { kind },
            sl: attr.ah_attr.sl,
            lid: attr.ah_attr.dlid,
            gid: gid,
            pkey_index: attr.pkey_index.into(),
            unusual: unusual,
            is_plain: !unusual && kind != IBV_QPT_XRC_SEND,
            mtu_bits: attr.path_mtu.0 + 7,
            first_psn: attr.sq_psn & 0xff_ffff,
        })
    }

    /// The packet sequence number after a request of `length` bytes.
    #[inline(always)]
    pub fn psn_after(&self, psn: u32, length: u32) -> u32 {
        (psn + (length.saturating_sub(1) >> self.mtu_bits) + 1) & 0xff_ffff
    }

    pub fn is_reliable(&self) -> bool {
        self.peer_kind != IBV_QPT_UC && self.peer_kind != IBV_QPT_UD
    }
}

/// A QP's side of its connection.
#[derive(Default)]
pub struct Link {
    pub route: Route,
    /// The packet sequence number of the next request.
    pub(super) psn: u32,
    dial: Dial,
    pub(super) peer: Option<Arc<Peer>>,
    pub(super) target: Option<Target>,
    /// The UD QPs or XRC SRQs that it has sent to.
    pub mailboxes: Mailboxes,
}

impl Link {
    pub fn set_route(&mut self, route: Route, changed: ibv_qp_attr_mask) {
        self.route = route;
        if changed.contains(IBV_QP_SQ_PSN) {
            self.psn = route.first_psn;
        }
        if changed.contains(IBV_QP_AV) {
            (self.peer, self.target) = (None, None);
        }
    }

    /// Meets the member that the peer's QP is in.
    #[cold]
    pub fn connect(&mut self, node: &Node, wait: Duration) -> Result<()> {
        let (lid, slot) = (self.route.lid, self.route.to >> QP_INDEX_BITS);
        if lid != LID {
            return Err(Error::new(
                Errno::EHOSTUNREACH,
                format!("dlid is {lid}, and shm0's is {LID}"),
            ));
        }
        let reach = || node.peers.reach(&node.member, slot, &mut self.dial, wait);
        self.peer = Some(uncancellable(reach)?);
        Ok(())
    }

    /// Begins a visit to the peer's QP, if that would answer this one.
    #[inline(always)]
    pub fn visit<'a>(&'a mut self, node: &'a Node, pd: u32) -> Result<Visit<'a>, Obstacle> {
        if self.peer.is_none()
            && self.connect(node, Duration::ZERO).is_err_and(|it| it.errno() == Errno::EAGAIN)
        {
            return Err(Obstacle::Busy("the peer's process does not answer"));
        }
        let (Some(peer), route) = (&self.peer, &self.route) else {
            return Err(Obstacle::Silence("no process answers for the destination LID and QP"));
        };
        if !peer.segment.pulse.beats() {
            return Err(Obstacle::PeerGone);
        }
        let record = peer.segment.qp(route.to);
        let settings = &record.settings;
        let answers = || match settings.is_ready() && settings.kind() == route.peer_kind {
            false => Err(Obstacle::Silence(
                "the peer's QP is not in RTR or RTS, is of another type, or does not exist",
            )),
            true if settings.peer.load(Relaxed) == route.from => Ok(()),
            true => Err(Obstacle::Silence("the peer's QP is connected to another QP")),
        };
        // Only the second look counts. The first keeps a stranger from holding another pair's claim.
        answers()?;
        let pkey_index = settings.pkey_index.load(Relaxed);
        if route.unusual || pkey_index != 0 || node.member.port().is_disturbed() {
            check_port(node, route.gid, [route.pkey_index, pkey_index])?;
        }
        let held = record.arrivals.visit.take_soon(&node.member);
        let held = held.ok_or(Obstacle::Busy("a stopped process is using the peer's QP"))?;
        peer.segment.note_busy(route.to);
        answers()?;
        // An unreliable QP takes up whatever number a new message has.
        if record.arrivals.psn.load(Relaxed) != self.psn && route.is_reliable() {
            return Err(Obstacle::Silence("the peer's rq_psn differs from this QP's sq_psn"));
        }
        if settings.state() == IBV_QPS_RTR && record.arrivals.established.swap(1, Relaxed) == 0 {
            peer.segment.raise(route.to, IBV_EVENT_COMM_EST);
        }
        let generation = settings.generation.load(Relaxed);
        self.target.take_if(|target| target.generation != generation);
        let target = match &mut self.target {
            Some(target) => target,
            none => none.insert(Target::map(peer, route.to, generation)?),
        };
        let (psn, mailboxes) = (&mut self.psn, &mut self.mailboxes);
        Ok(Visit {
            node,
            pd,
            route,
            peer,
            record,
            target,
            mailboxes,
            psn,
            held: Some(held),
            news: None,
        })
    }

    /// How long polls leave a request alone, after it has `waited` so long for an obstacle to go.
    pub fn rest(&self, obstacle: Obstacle, waited: Duration) -> Duration {
        let depth = self.target.as_ref().map_or(0, |target| target.inbox.shape().depth);
        match obstacle {
            // Less than the peer needs to work off a full inbox. Looking sooner would take from it
            // the very lines that it is posting to.
            Obstacle::NoReceive(_) => Duration::from_nanos(20) * depth.min(512),
            // Each try may itself wait for a claim, which holds up the CQ's other QPs.
            Obstacle::Busy(_) => (waited / 2).min(Duration::from_millis(50)),
            _ => Duration::ZERO,
        }
    }

    /// How long a request waits for an obstacle to go, by the QP's timers and retry counts.
    pub fn patience(&self, obstacle: Obstacle) -> Duration {
        let Route { timeout, retry_cnt, rnr_retry, .. } = self.route;
        match obstacle {
            Obstacle::Busy(_) if !self.route.is_reliable() => LEAST_PATIENCE,
            _ if !self.route.is_reliable() => Duration::ZERO,
            Obstacle::NoReceive(_) if rnr_retry == 7 => Duration::MAX,
            Obstacle::NoReceive(code) => rnr_wait(code) * rnr_retry.into(),
            Obstacle::Busy(_) | Obstacle::Silence(_) if timeout == 0 => Duration::MAX,
            Obstacle::Busy(_) | Obstacle::Silence(_) => LEAST_PATIENCE
                .max(Duration::from_nanos(4096 << timeout) * (u32::from(retry_cnt) + 1)),
            _ => Duration::ZERO,
        }
    }
}

/// The wait that a `min_rnr_timer` stands for: 10 µs times 1, 2, 3, 4, 6, 8, 12 and so on, with
/// the code 0 for the longest.
fn rnr_wait(code: u32) -> Duration {
    let units = match code % 32 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + code % 2) << (code / 2 - 1),
    };
    Duration::from_micros(10) * units
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_waits_are_those_of_the_manual_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_wait(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
