//! From a QP to its peer: finding it, and what stands in a request's way.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, uncancellable};

use super::visit::Visit;
use crate::{
    fabric::{Dial, Peer},
    limits::{LID, QP_INDEX_BITS},
    node::Node,
    shared::{Inbox, Shape},
};

/// No request gives up on a silent peer sooner, since a running process can be kept from the
/// processor for far longer than an adapter takes to answer. Adapters have such a floor too.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

/// Why the first request has not been carried out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// An adapter would get no answer.
    Silence(&'static str),
    /// The peer has no receive posted, and asks for waits of this `min_rnr_timer`.
    NoReceive(u32),
    /// It cannot succeed.
    Failure(ibv_wc_status, &'static str),
}

pub const PEER_GONE: Obstacle =
    Obstacle::Failure(IBV_WC_RETRY_EXC_ERR, "the peer has closed the device or died");

impl Obstacle {
    /// How the request ends if this lasts, and why.
    pub fn verdict(self) -> (ibv_wc_status, &'static str) {
        match self {
            Self::Silence(why) => (IBV_WC_RETRY_EXC_ERR, why),
            Self::NoReceive(_) => (IBV_WC_RNR_RETRY_EXC_ERR, "the peer has no receive posted"),
            Self::Failure(status, why) => (status, why),
        }
    }
}

/// What a QP's attributes say about sending.
#[derive(Clone, Copy, Default)]
pub struct Route {
    from: u32,
    to: u32,
    lid: u16,
    /// The path MTU is 2 to this power.
    pub mtu_bits: u32,
    first_psn: u32,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
}

impl Route {
    pub fn new(from: u32, attr: &ibv_qp_attr) -> Self {
        ibvrs_core::convert!(attr => Route {
            timeout, retry_cnt, rnr_retry;
            from: from,
            to: attr.dest_qp_num & 0xff_ffff,
            lid: attr.ah_attr.dlid,
            mtu_bits: attr.path_mtu.0 + 7,
            first_psn: attr.sq_psn & 0xff_ffff,
        })
    }
}

/// A QP's side of its connection.
#[derive(Default)]
pub struct Link {
    route: Route,
    /// The packet sequence number of the next request.
    psn: u32,
    dial: Dial,
    peer: Option<Arc<Peer>>,
    target: Option<Target>,
}

/// The peer's QP, once it has been seen ready.
pub struct Target {
    pub inbox: Inbox,
    generation: u32,
    /// Whether messages may be in the inbox that are not in place.
    pub unplaced: bool,
    /// How much of the inbox's buffer was last seen freed.
    pub freed: u32,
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
        if self.peer.is_none() {
            let _ = self.connect(node, Duration::ZERO);
        }
        let Some(peer) = &self.peer else {
            return Err(Obstacle::Silence("no process answers for the destination LID and QP"));
        };
        if !peer.segment.pulse.beats() {
            return Err(PEER_GONE);
        }
        let record = peer.segment.qp(self.route.to);
        let settings = &record.settings;
        let answers = || match settings.is_ready() {
            false => {
                Err(Obstacle::Silence("the peer's QP is not in RTR or RTS, or does not exist"))
            }
            true if settings.peer.load(Relaxed) == self.route.from => Ok(()),
            true => Err(Obstacle::Silence("the peer's QP is connected to another QP")),
        };
        // Only the second look counts. The first keeps a stranger from holding another pair's claim.
        answers()?;
        let held = record.arrivals.visit.take_soon(&node.member);
        let held = held.ok_or(Obstacle::Silence("a stopped process is using the peer's QP"))?;
        answers()?;
        if record.arrivals.psn.load(Relaxed) != self.psn {
            return Err(Obstacle::Silence("the peer's rq_psn differs from this QP's sq_psn"));
        }
        let generation = settings.generation.load(Relaxed);
        self.target.take_if(|target| target.generation != generation);
        let target = match &mut self.target {
            Some(target) => target,
            none => none.insert(Target::map(peer, self.route.to, generation)?),
        };
        Ok(Visit::new(
            node,
            pd,
            peer,
            target,
            (self.route.to, held),
            (&mut self.psn, self.route.mtu_bits),
        ))
    }

    /// How long a request waits for an obstacle to go, by the QP's timers and retry counts.
    pub fn patience(&self, obstacle: Obstacle) -> Duration {
        let Route { timeout, retry_cnt, rnr_retry, .. } = self.route;
        match obstacle {
            Obstacle::Failure(..) => Duration::ZERO,
            Obstacle::NoReceive(_) if rnr_retry == 7 => Duration::MAX,
            Obstacle::NoReceive(code) => rnr_wait(code) * rnr_retry.into(),
            Obstacle::Silence(_) if timeout == 0 => Duration::MAX,
            Obstacle::Silence(_) => LEAST_PATIENCE
                .max(Duration::from_nanos(4096 << timeout) * (u32::from(retry_cnt) + 1)),
        }
    }
}

impl Target {
    #[cold]
    fn map(peer: &Peer, qp: u32, generation: u32) -> Result<Self, Obstacle> {
        let record = peer.segment.qp(qp);
        let (depth, max_sge) =
            (record.settings.depth.load(Relaxed), record.settings.max_sge.load(Relaxed));
        let inbox = peer.segment.inbox(qp, Shape { depth, max_sge });
        let inbox = inbox.map_err(|_| Obstacle::Silence("the peer's QP cannot be mapped"))?;
        Ok(Self {
            inbox,
            generation,
            unplaced: true,
            freed: record.placement.buffered.load(Relaxed),
        })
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
