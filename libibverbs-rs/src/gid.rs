//! GIDs, and the entries of a port's GID table.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use ibvrs_abi::verbs::*;

/// A global identifier of a port. On RoCE it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(Ipv6Addr);

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

impl From<Gid> for [u8; 16] {
    fn from(gid: Gid) -> Self {
        gid.0.octets()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.to_ipv6_mapped()),
            IpAddr::V6(address) => Self(address),
        }
    }
}

impl From<Gid> for IpAddr {
    fn from(gid: Gid) -> Self {
        gid.0.to_canonical()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The protocol that a GID is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_gid_type")]
pub enum GidKind {
    /// InfiniBand. The kernel gives iWARP's GIDs this kind too.
    InfiniBand,
    /// InfiniBand's transports directly over Ethernet.
    RoceV1,
    /// InfiniBand's transports over UDP.
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "IB",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_gid_entry")]
pub struct GidEntry {
    index: u32,
    gid: Gid,
    kind: GidKind,
    netdev_index: Option<u32>,
    netdev: Option<String>,
}

impl GidEntry {
    /// `None` for a kind that this version does not know, which nothing could use.
    pub(crate) fn from_raw(entry: &ibv_gid_entry) -> Option<Self> {
        let kind = match entry.gid_type {
            IBV_GID_TYPE_IB => GidKind::InfiniBand,
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => return None,
        };
        let netdev_index = Some(entry.ndev_ifindex).filter(|&index| index != 0);
        let netdev = netdev_index.and_then(ibvrs_devices::interface_name);
        Some(Self { index: entry.gid_index, gid: entry.gid.raw.into(), kind, netdev_index, netdev })
    }

    /// What speaks against it as a default; the least is the best.
    pub(crate) fn remoteness(&self) -> impl Ord + use<> {
        let (is_local, is_ipv6) = match IpAddr::from(self.gid) {
            _ if self.kind == GidKind::InfiniBand => (false, false),
            IpAddr::V4(address) => (address.is_link_local() || address.is_loopback(), false),
            IpAddr::V6(address) => (address.is_unicast_link_local() || address.is_loopback(), true),
        };
        // The kernel would route its packets in the namespace of its interface.
        let is_foreign = self.netdev.is_none();
        (is_foreign, self.kind == GidKind::RoceV1, is_local, is_ipv6)
    }

    /// Its place in the table.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The protocol that it is used with.
    pub fn kind(&self) -> GidKind {
        self.kind
    }

    /// The name of the network interface that it belongs to, if that is in this network namespace.
    pub fn netdev(&self) -> Option<&str> {
        self.netdev.as_deref()
    }

    /// The index of that interface.
    #[doc(alias = "ndev_ifindex")]
    pub fn netdev_index(&self) -> Option<u32> {
        self.netdev_index
    }
}

/// What [`Port::find_gid`](crate::Port::find_gid) looks for: an entry with all that is set here.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GidFilter {
    gid: Option<Gid>,
    kind: Option<GidKind>,
    netdev: Option<String>,
}

impl GidFilter {
    /// Matches any entry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this GID, or this IP address.
    pub fn gid(self, gid: impl Into<Gid>) -> Self {
        Self { gid: Some(gid.into()), ..self }
    }

    /// Only this kind.
    pub fn kind(self, kind: GidKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Only the network interface of this name.
    pub fn netdev(self, name: impl Into<String>) -> Self {
        Self { netdev: Some(name.into()), ..self }
    }

    /// Whether `entry` is one that is looked for.
    pub fn matches(&self, entry: &GidEntry) -> bool {
        self.gid.is_none_or(|gid| gid == entry.gid)
            && self.kind.is_none_or(|kind| kind == entry.kind)
            && (self.netdev.is_none() || self.netdev == entry.netdev)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_routable_ipv4_address_of_roce_v2_is_the_best() {
        let entry = |(kind, address): (_, &str)| {
            let gid = address.parse::<IpAddr>().unwrap().into();
            GidEntry { index: 0, gid, kind, netdev_index: None, netdev: None }
        };
        let (v1, v2) = (GidKind::RoceV1, GidKind::RoceV2);
        let best_first = [
            (v2, "192.0.2.1"),
            (v2, "2001:db8::1"),
            (v2, "169.254.0.1"),
            (v2, "fe80::1"),
            (v1, "192.0.2.1"),
        ];
        let foreign = best_first.map(entry);
        let own = foreign.clone().map(|entry| GidEntry { netdev: Some("eth0".into()), ..entry });
        assert!([own, foreign].concat().is_sorted_by(|a, b| a.remoteness() < b.remoteness()));
    }

    #[test]
    fn a_filter_needs_all_that_it_names() {
        let address: IpAddr = "192.0.2.1".parse().unwrap();
        let entry = GidEntry::from_raw(&ibv_gid_entry {
            gid: ibv_gid { raw: Gid::from(address).into() },
            gid_type: IBV_GID_TYPE_ROCE_V2,
            ndev_ifindex: nix::net::if_::if_nametoindex("lo").unwrap(),
            ..Default::default()
        });
        let entry = entry.unwrap();
        assert_eq!(entry.gid().to_string(), "::ffff:192.0.2.1");
        let exact = GidFilter::new().gid(address).kind(GidKind::RoceV2).netdev("lo");
        assert!(GidFilter::new().matches(&entry) && exact.matches(&entry));
        assert!(!exact.clone().gid([1; 16]).matches(&entry));
        assert!(!exact.clone().kind(GidKind::RoceV1).matches(&entry));
        assert!(!exact.netdev("eth9").matches(&entry));
    }
}
