//! Where a QP is, and how its packets travel.

use std::time::Duration;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, rules::at_most};

use super::Endpoint;
use crate::{Context, Error, Gid, GidFilter, LinkLayer, PKey, Result, Transport};

/// The Q_Key that the connection manager gives UD QPs, which makes its groups reachable by default.
const MANAGER_QKEY: u32 = 0x0123_4567;
/// The code for 0.64 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// Where a QP is, and how its packets travel. The defaults suit most networks.
///
/// A QP that `cm-client` connects gets all this from the connection manager instead.
#[derive(Clone, Debug)]
#[must_use]
pub struct PathOptions {
    port: Option<u8>,
    gid: GidFilter,
    partition: Option<PKey>,
    qkey: u32,
    service_level: u8,
    traffic_class: u8,
    timeout: Duration,
    retries: u8,
    rnr_retries: Option<u8>,
}

impl Default for PathOptions {
    fn default() -> Self {
        Self {
            port: None,
            gid: GidFilter::new(),
            partition: None,
            qkey: MANAGER_QKEY,
            service_level: 0,
            traffic_class: 0,
            timeout: Duration::from_millis(500),
            retries: 7,
            rnr_retries: None,
        }
    }
}

impl PathOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The port. The default is the first that is active, or else the first.
    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// Limits the GIDs of which the [most routable](crate::Port::routable_gid) is used.
    pub fn gid(self, filter: GidFilter) -> Self {
        Self { gid: filter, ..self }
    }

    /// The partition. The default is the first of the port's table.
    pub fn partition(self, key: impl Into<PKey>) -> Self {
        Self { partition: Some(key.into()), ..self }
    }

    /// The Q_Key that a UD QP accepts. The default is the connection manager's, 0x01234567.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// The service level, up to 15. The default is 0.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// The traffic class, which on RoCE v2 is IP's type of service. The default is 0.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// How long a packet waits for its acknowledgement, rounded up to 4.096 µs times a power of two.
    /// The default is half a second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How often a packet is repeated after that, up to the default of 7.
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// How often a send that finds no receive is repeated, up to 6. By default it is for ever.
    pub fn rnr_retries(self, retries: u8) -> Self {
        Self { rnr_retries: Some(retries), ..self }
    }

    pub(super) fn resolve(&self, call: &'static str, context: &Context) -> Result<Path> {
        let within = at_most("the service level", self.service_level, 15)
            .and(at_most("retries", self.retries, 7))
            .and(at_most("rnr_retries", self.rnr_retries.unwrap_or(0), 6));
        within.map_err(Error::of(call))?;
        let port = match self.port {
            Some(number) => context.port(number)?,
            None => context.active_port()?.map_or_else(|| context.port(1), Ok)?,
        };
        let lacks = |what: String| {
            let cause =
                format!("port {} of {} has no {what}", port.number(), context.device().name());
            Error::new(call, ibvrs_core::Error::new(Errno::EADDRNOTAVAIL, cause))
        };
        // The route to a GID has a byte for its index.
        let gid = port.routable_gid(&self.gid).filter(|entry| entry.index() <= u8::MAX.into());
        let gid = gid.ok_or_else(|| lacks(format!("GID that matches {:?}", self.gid)))?;
        let pkey_index = match self.partition {
            Some(key) => {
                let found = port.pkey_table().find(key).map_err(Error::of(call))?;
                found.ok_or_else(|| lacks(format!("P_Key {key}")))?.0
            }
            None => 0,
        };
        let (limits, depth) = (context.attr(), |limit: i32| limit.clamp(0, u8::MAX.into()) as u8);
        let ticks = self.timeout.as_nanos().div_ceil(4096).clamp(2, 1 << 31);
        let (sgid_index, traffic_class) = (gid.index() as u8, self.traffic_class);
        let grh = ibv_global_route {
            sgid_index,
            traffic_class,
            hop_limit: HOP_LIMIT,
            ..Default::default()
        };
        let is_ethernet = port.link_layer() == LinkLayer::Ethernet
            || context.device().transport() != Transport::InfiniBand;
        let attr = ibv_qp_attr {
            port_num: port.number(),
            pkey_index,
            qkey: self.qkey,
            sq_psn: fastrand::u32(..1 << 24),
            path_mtu: port.attr().active_mtu,
            max_dest_rd_atomic: depth(limits.max_qp_rd_atom),
            max_rd_atomic: depth(limits.max_qp_init_rd_atom),
            min_rnr_timer: RNR_TIMER,
            timeout: ticks.next_power_of_two().ilog2() as u8,
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries.unwrap_or(7),
            ah_attr: ibv_ah_attr {
                grh,
                is_global: (is_ethernet || port.attr().flags & IBV_QPF_GRH_REQUIRED != 0).into(),
                sl: self.service_level,
                port_num: port.number(),
                ..Default::default()
            },
            ..Default::default()
        };
        Ok(Path { attr, lid: port.lid(), gid: gid.gid(), is_ethernet })
    }
}

/// This end of a path.
pub struct Path {
    /// All the attributes that do not depend on the peer.
    pub attr: ibv_qp_attr,
    lid: u16,
    gid: Gid,
    is_ethernet: bool,
}

impl Path {
    pub fn endpoint(&self, kind: ibv_qp_type, number: u32) -> Endpoint {
        let ibv_qp_attr { path_mtu: mtu, max_dest_rd_atomic: reads, qkey, sq_psn, .. } = self.attr;
        let psn_or_qkey = if kind == IBV_QPT_UD { qkey } else { sq_psn };
        Endpoint { kind, mtu, reads, number, psn_or_qkey, lid: self.lid, gid: self.gid }
    }

    /// The address of a port or a group. Within an InfiniBand subnet, a port needs no GRH.
    pub fn address(&self, gid: Gid, lid: u16) -> ibv_ah_attr {
        let (ours, theirs) = (<[u8; 16]>::from(self.gid), <[u8; 16]>::from(gid));
        let mut address = ibv_ah_attr { dlid: lid, ..self.attr.ah_attr };
        address.grh.dgid.raw = theirs;
        address.is_global |= u8::from(ours[..8] != theirs[..8]);
        address
    }

    /// The attributes for talking to `peer`, if a QP of this kind can.
    pub fn towards(&self, kind: ibv_qp_type, peer: &Endpoint) -> ibvrs_core::Result<ibv_qp_attr> {
        let wanted = match kind {
            IBV_QPT_XRC_SEND => IBV_QPT_XRC_RECV,
            IBV_QPT_XRC_RECV => IBV_QPT_XRC_SEND,
            same => same,
        };
        let is_ipv4 = |gid: Gid| std::net::IpAddr::from(gid).is_ipv4();
        let fault = if peer.kind != wanted {
            format!("the peer is an {:?}, and must be an {wanted:?}", peer.kind)
        } else if self.is_ethernet && is_ipv4(self.gid) != is_ipv4(peer.gid) {
            format!("the GIDs {} and {} are of two versions of IP", self.gid, peer.gid)
        } else if !self.is_ethernet && peer.lid == 0 {
            "the peer has no LID: it is on Ethernet, or no subnet manager has seen it".to_owned()
        } else {
            return Ok(ibv_qp_attr {
                ah_attr: self.address(peer.gid, peer.lid),
                path_mtu: ibv_mtu(self.attr.path_mtu.0.min(peer.mtu.0)),
                dest_qp_num: peer.number,
                rq_psn: peer.psn_or_qkey,
                max_rd_atomic: self.attr.max_rd_atomic.min(peer.reads),
                ..self.attr
            });
        };
        Err(ibvrs_core::Error::invalid(fault))
    }
}
