//! Where a QP is, and how its packets travel.

use std::time::Duration;

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Errno,
    rules::{at_most, rnr_wait},
};

use super::Endpoint;
use crate::{
    Context, Error, Gid, GidEntry, GidFilter, LinkLayer, PKey, Result, Transport,
    service::is_datagram,
};

/// The Q_Key that the connection manager gives UD QPs, which makes its groups reachable by default.
const MANAGER_QKEY: u32 = 0x0123_4567;
/// The code for 0.64 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;
const TIMEOUT: Duration = Duration::from_millis(500);

/// Where a QP is, and how its packets travel. The defaults suit most networks.
///
/// A QP that `cm-client` connects has what is set here, and the connection manager's choice of the
/// rest. There the address decides the port, the GID and the partition, so one that is set to another
/// is an error. iWARP has no service level, timeout or retries.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias("ibv_qp_attr", "ibv_ah_attr"))]
pub struct PathOptions {
    port: Option<u8>,
    gid: Option<GidFilter>,
    partition: Option<PKey>,
    qkey: Option<u32>,
    service_level: Option<u8>,
    traffic_class: Option<u8>,
    timeout: Option<Duration>,
    retries: Option<u8>,
    rnr_retries: Option<u8>,
    rnr_timer: Option<Duration>,
    mtu: Option<u32>,
    read_depth: Option<u8>,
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
    #[doc(alias = "sgid_index")]
    pub fn gid(self, filter: GidFilter) -> Self {
        Self { gid: Some(filter), ..self }
    }

    /// The partition. The default is the first of the port's table.
    #[doc(alias = "pkey_index")]
    pub fn partition(self, key: impl Into<PKey>) -> Self {
        Self { partition: Some(key.into()), ..self }
    }

    /// The Q_Key that a UD QP accepts. The default is the connection manager's, 0x01234567.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey: Some(qkey), ..self }
    }

    /// The service level, up to 15. The default is 0.
    #[doc(alias = "sl")]
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level: Some(service_level), ..self }
    }

    /// The traffic class, which on RoCE v2 is IP's type of service. The default is 0.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class: Some(traffic_class), ..self }
    }

    /// How long a packet waits for its acknowledgement, rounded up to 4.096 µs times a power of two.
    /// The default is half a second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How often a packet is repeated after that, up to the default of 7.
    #[doc(alias = "retry_cnt")]
    pub fn retries(self, retries: u8) -> Self {
        Self { retries: Some(retries), ..self }
    }

    /// How often a send that finds no receive is repeated, up to 6. By default it is for ever.
    #[doc(alias = "rnr_retry")]
    pub fn rnr_retries(self, retries: u8) -> Self {
        Self { rnr_retries: Some(retries), ..self }
    }

    /// How long a peer whose send finds no receive here is to wait before it tries again, rounded up to one of
    /// InfiniBand's 32 steps from 10 µs to 655 ms. The default is 0.64 ms.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_timer(self, time: Duration) -> Self {
        Self { rnr_timer: Some(time), ..self }
    }

    /// The most bytes in a packet: 256, 512, 1024, 2048 or 4096. A connection has the least of its two ends' and
    /// their ports'. With `cm-client` the end that connects decides it, by `Options::path`, and a QP that has a
    /// smaller one is refused.
    #[doc(alias = "path_mtu")]
    pub fn mtu(self, bytes: u32) -> Self {
        Self { mtu: Some(bytes), ..self }
    }

    /// The most reads and atomics that this end has in flight, from 1. More wait in its queue. The default is as many
    /// as its device and the peer allow.
    #[doc(alias("max_rd_atomic", "initiator_depth"))]
    pub fn read_depth(self, requests: u8) -> Self {
        Self { read_depth: Some(requests), ..self }
    }

    /// The [traffic class](Self::traffic_class), if one has been set.
    pub fn get_traffic_class(&self) -> Option<u8> {
        self.traffic_class
    }

    /// The [MTU](Self::mtu), if one has been set.
    pub fn get_mtu(&self) -> Option<u32> {
        self.mtu
    }

    /// `attr`, with the timers, the classes and the depth that have been set.
    pub(crate) fn over(&self, mut attr: ibv_qp_attr) -> ibv_qp_attr {
        let (sl, traffic_class) = (&mut attr.ah_attr.sl, &mut attr.ah_attr.grh.traffic_class);
        *sl = self.service_level.unwrap_or(*sl);
        *traffic_class = self.traffic_class.unwrap_or(*traffic_class);
        attr.timeout = self.timeout.map_or(attr.timeout, timeout_code);
        attr.retry_cnt = self.retries.unwrap_or(attr.retry_cnt);
        attr.rnr_retry = self.rnr_retries.unwrap_or(attr.rnr_retry);
        attr.min_rnr_timer = self.rnr_timer.map_or(attr.min_rnr_timer, rnr_code);
        attr.max_rd_atomic = attr.max_rd_atomic.min(self.read_depth.unwrap_or(u8::MAX));
        attr
    }

    /// Checks that the port, the MTU, the partition and the GID that the connection manager has put in `attr`
    /// are those that have been set.
    pub(crate) fn admit(
        &self,
        context: &Context,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> ibvrs_core::Result<()> {
        let conflict = |set: String, found: String| {
            let cause = format!("the QP's path options ask for {set}, but the address has {found}");
            Err(ibvrs_core::Error::invalid(cause))
        };
        if let Some(port) =
            self.port.filter(|&it| mask.contains(IBV_QP_PORT) && it != attr.port_num)
        {
            return conflict(format!("port {port}"), format!("port {}", attr.port_num));
        }
        let chosen = 128 << attr.path_mtu.0.min(IBV_MTU_4096.0);
        if let Some(mtu) = self.mtu.filter(|&it| mask.contains(IBV_QP_PATH_MTU) && it < chosen) {
            return conflict(format!("an MTU of {mtu}"), format!("one of {chosen}"));
        }
        if let Some(key) = self.partition.filter(|_| mask.contains(IBV_QP_PORT | IBV_QP_PKEY_INDEX))
        {
            let found =
                PKey::from(context.provider().query_pkey(attr.port_num, attr.pkey_index.into())?);
            if found.partition() != key.partition() {
                return conflict(format!("P_Key {key}"), format!("P_Key {found}"));
            }
        }
        if let Some(filter) = self.gid.as_ref().filter(|_| mask.contains(IBV_QP_AV)) {
            // Without a GRH the index is 0, as is that of the port's own GID.
            let (port, index) = (attr.ah_attr.port_num, attr.ah_attr.grh.sgid_index);
            let entry = context.provider().query_gid(port.into(), index.into())?;
            let entry = entry.and_then(|raw| GidEntry::from_raw(&raw));
            if let Some(entry) = entry.filter(|entry| !filter.matches(entry)) {
                let found = format!("the {:?} GID {}", entry.kind(), entry.gid());
                return conflict(format!("{filter:?}"), found);
            }
        }
        Ok(())
    }

    pub(super) fn resolve(&self, call: &'static str, context: &Context) -> Result<Path> {
        let within = at_most("the service level", self.service_level.unwrap_or(0), 15)
            .and(at_most("retries", self.retries.unwrap_or(0), 7))
            .and(at_most("rnr_retries", self.rnr_retries.unwrap_or(0), 6));
        within.map_err(Error::of(call))?;
        let mtu = self.mtu.unwrap_or(4096);
        if !mtu.is_power_of_two() || !(256..=4096).contains(&mtu) {
            return Err(Error::invalid(
                call,
                format!("the MTU is {mtu}, not 256, 512, 1024, 2048 or 4096"),
            ));
        } else if self.read_depth == Some(0) {
            return Err(Error::invalid(
                call,
                "a read depth of 0 would hold up the first read for ever",
            ));
        }
        let port = match self.port {
            Some(number) => context.port(number)?,
            None => context.active_port()?.map_or_else(|| context.port(1), Ok)?,
        };
        let lacks = |what: String| {
            let cause =
                format!("port {} of {} has no {what}", port.number(), context.device().name());
            Error::new(call, ibvrs_core::Error::new(Errno::EADDRNOTAVAIL, cause))
        };
        let filter = self.gid.clone().unwrap_or_default();
        // The route to a GID has a byte for its index.
        let gid = port.routable_gid(&filter).filter(|entry| entry.index() <= u8::MAX.into());
        let gid = gid.ok_or_else(|| lacks(format!("GID that matches {filter:?}")))?;
        let pkey_index = match self.partition {
            Some(key) => {
                let found = port.pkey_table().find(key).map_err(Error::of(call))?;
                found.ok_or_else(|| lacks(format!("P_Key {key}")))?.0
            }
            None => 0,
        };
        let (limits, depth) = (context.attr(), |limit: i32| limit.clamp(0, u8::MAX.into()) as u8);
        let sgid_index = gid.index() as u8;
        let grh = ibv_global_route { sgid_index, hop_limit: HOP_LIMIT, ..Default::default() };
        let is_ethernet = port.link_layer() == LinkLayer::Ethernet
            || context.device().transport() != Transport::InfiniBand;
        let attr = ibv_qp_attr {
            port_num: port.number(),
            pkey_index,
            qkey: self.qkey.unwrap_or(MANAGER_QKEY),
            sq_psn: fastrand::u32(..1 << 24),
            path_mtu: ibv_mtu(port.attr().active_mtu.0.min((mtu / 128).ilog2())),
            max_dest_rd_atomic: depth(limits.max_qp_rd_atom),
            max_rd_atomic: depth(limits.max_qp_init_rd_atom),
            min_rnr_timer: RNR_TIMER,
            timeout: timeout_code(TIMEOUT),
            retry_cnt: 7,
            rnr_retry: 7,
            ah_attr: ibv_ah_attr {
                grh,
                is_global: (is_ethernet || port.attr().flags & IBV_QPF_GRH_REQUIRED != 0).into(),
                port_num: port.number(),
                ..Default::default()
            },
            ..Default::default()
        };
        let (attr, options) = (self.over(attr), self.clone());
        Ok(Path { attr, options, lid: port.lid(), gid: gid.gid(), is_ethernet })
    }
}

/// The power of two by which 4.096 µs is at least `timeout`. It is never 0, which stands for none.
fn timeout_code(timeout: Duration) -> u8 {
    timeout.as_nanos().div_ceil(4096).clamp(2, 1 << 31).next_power_of_two().ilog2() as u8
}

/// The code of the shortest wait that is at least `time`. The longest has the code 0.
fn rnr_code(time: Duration) -> u8 {
    (1..32).find(|&code| rnr_wait(code.into()) >= time).unwrap_or(0)
}

/// This end of a path.
pub struct Path {
    /// All the attributes that do not depend on the peer.
    pub attr: ibv_qp_attr,
    pub options: PathOptions,
    lid: u16,
    gid: Gid,
    is_ethernet: bool,
}

impl Path {
    pub fn endpoint(&self, kind: ibv_qp_type, number: u32) -> Endpoint {
        let ibv_qp_attr { path_mtu: mtu, max_dest_rd_atomic: reads, qkey, sq_psn, .. } = self.attr;
        let psn_or_qkey = if is_datagram(kind) { qkey } else { sq_psn };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_rnr_timer_is_rounded_up() {
        let codes = [0, 10, 11, 640, 641, 491_520, 491_521, 9_000_000]
            .map(|it| rnr_code(Duration::from_micros(it)));
        assert_eq!(codes, [1, 1, 2, 12, 13, 31, 0, 0]);
    }

    #[test]
    fn a_read_depth_never_exceeds_what_the_peer_allows() {
        let depth = |set, agreed| {
            PathOptions::new()
                .read_depth(set)
                .over(ibv_qp_attr { max_rd_atomic: agreed, ..Default::default() })
                .max_rd_atomic
        };
        assert_eq!([depth(2, 16), depth(64, 16)], [2, 16]);
    }

    #[test]
    fn only_what_is_set_replaces_the_managers_choice() {
        let mut chosen =
            ibv_qp_attr { timeout: 19, retry_cnt: 6, rnr_retry: 7, ..Default::default() };
        (chosen.ah_attr.sl, chosen.ah_attr.grh.traffic_class) = (3, 106);
        let fields = |options: PathOptions| {
            let ibv_qp_attr { timeout, retry_cnt, rnr_retry, ah_attr, .. } = options.over(chosen);
            [timeout, retry_cnt, rnr_retry, ah_attr.sl, ah_attr.grh.traffic_class]
        };
        assert_eq!(fields(PathOptions::new()), [19, 6, 7, 3, 106]);
        let timers = PathOptions::new().timeout(Duration::from_millis(1)).retries(2).rnr_retries(1);
        assert_eq!(fields(timers), [8, 2, 1, 3, 106]);
        assert_eq!(fields(PathOptions::new().service_level(0).traffic_class(0)), [19, 6, 7, 0, 0]);
    }
}
