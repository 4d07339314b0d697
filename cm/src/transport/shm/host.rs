//! The process's host, and which of the fabric's ports an address leads to.
//!
//! Several ports may have one address: the adapters of a host that has fewer interfaces, the named hosts of
//! one namespace, and a container that has ended with the one that has its address now. A request goes to
//! the one where somebody listens.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};
use ibvrs_shm::{Fabric, InterfaceAddress, Interfaces, Port, Subnet};

use super::path::Path;
use crate::Address;

/// The loopback's addresses from this one on may be those of named hosts.
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 0);

pub struct Host {
    pub subnet: Subnet,
    /// What its ports have in common.
    pub id: u64,
    pub namespace: u64,
    is_ethernet: bool,
}

fn has(port: &Port, address: &Address) -> bool {
    match address {
        Address::Ip(ip) => port.has_address(ip.ip().to_canonical()),
        Address::Ib(ib) => {
            let kinds = [IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V2];
            kinds.into_iter().any(|kind| port.find_gid(ib.sib_addr.into(), kind).is_some())
        }
    }
}

/// The first of those that are liked best.
fn best<'a, K: Ord>(
    ports: impl Iterator<Item = &'a Port>,
    liking: impl Fn(&Port) -> K,
) -> Option<&'a Port> {
    ports.min_by_key(|port| std::cmp::Reverse(liking(port)))
}

impl Host {
    /// That of the open device with this GUID.
    pub fn of(fabric: &Fabric, guid: u64) -> Result<Self> {
        let subnet = Subnet::attach(fabric)?;
        let port =
            subnet.find(guid).ok_or(Error::new(Errno::ENODEV, "the device has left its fabric"))?;
        let (id, namespace, is_ethernet) = (port.host(), port.namespace(), port.is_ethernet());
        Ok(Self { subnet, id, namespace, is_ethernet })
    }

    pub fn port(&self, number: u16) -> Result<&Port> {
        self.subnet
            .port(number)
            .ok_or_else(|| Error::invalid(format!("the fabric has no port {number}")))
    }

    /// Whether it is an address that every host has for itself.
    fn is_loopback(&self, address: &Address) -> bool {
        let is_of_a_name =
            |ip: Ipv4Addr| ip >= FIRST_NAMED && self.subnet.ports().any(Port::is_named);
        match address.host().to_canonical() {
            IpAddr::V4(ip) if is_of_a_name(ip) => false,
            ip => ip.is_unspecified() || ip.is_loopback(),
        }
    }

    /// Whether the address is this host's, as its interfaces are now.
    pub fn owns(&self, address: &Address) -> Result<bool> {
        let ip = address.host().to_canonical();
        let scope = match address {
            _ if self.is_loopback(address) => return Ok(true),
            Address::Ip(SocketAddr::V6(ip)) if ip.ip().is_unicast_link_local() => {
                match ip.scope_id() {
                    0 => {
                        return Err(Error::invalid(format!(
                            "the link-local {address} has no scope id"
                        )));
                    }
                    scope => Some(scope),
                }
            }
            Address::Ip(_) if !ip.is_loopback() => None,
            _ => return Ok(self.subnet.ports_of(self.id).any(|port| has(port, address))),
        };
        let interfaces = Interfaces::list()?;
        self.subnet.publish(self.id, &interfaces);
        let is_it =
            |own: &InterfaceAddress| own.ip == ip && scope.is_none_or(|it| it == own.interface);
        Ok(interfaces.addresses().iter().any(is_it))
    }

    /// The port of `host` that takes an address of that host's. `wish` decides among those that could.
    pub fn port_for(
        &self,
        host: u64,
        address: &Address,
        wish: impl Fn(&Port) -> bool,
    ) -> Result<&Port> {
        let is_shared = self.is_loopback(address);
        let liking =
            |port: &Port| (is_shared || has(port, address), !port.is_removed(), wish(port));
        best(self.subnet.ports_of(host), liking)
            .ok_or(Error::invalid("the fabric has no such host"))
    }

    /// A port of each other host that has the address, from the latest to have joined.
    pub fn other_owners(&self, address: &Address) -> Vec<&Port> {
        if self.is_loopback(address) {
            return Vec::new();
        }
        let is_other =
            |port: &&Port| port.host() != self.id && port.is_ethernet() == self.is_ethernet;
        let mut owners =
            Vec::from_iter(self.subnet.ports().filter(is_other).filter(|it| has(it, address)));
        owners.dedup_by_key(|port| port.host());
        owners.reverse();
        owners
    }

    /// The port and the address that an id without either sends from to another host: one in the
    /// destination's network if there is one, and otherwise one on the same rail.
    pub fn source_for(
        &self,
        (far, to): (&Port, &Address),
        pinned: Option<u16>,
    ) -> Result<(&Port, Address)> {
        let ip = to.host().to_canonical();
        let is_beside = |port: &Port| port.addresses().any(|own| own.is_beside(ip));
        let liking = |port: &Port| {
            (
                Some(port.number()) == pinned,
                !port.is_removed(),
                is_beside(port),
                port.device() == far.device(),
            )
        };
        let port = best(self.subnet.ports_of(self.id), liking)
            .ok_or(Error::invalid("the host has no port"))?;
        let source = match *to {
            Address::Ib(ib) => {
                let sib_addr = Path::between([(port, to), (far, to)]).gids[0].raw;
                Address::Ib(ibvrs_abi::rdmacm::sockaddr_ib { sib_addr, ..ib })
            }
            Address::Ip(mut source) => {
                let family = port.addresses().filter(|own| own.ip.is_ipv4() == ip.is_ipv4());
                match (family.min_by_key(|own| (!own.is_beside(ip), !own.is_global())), source) {
                    (None, _) => source = SocketAddr::new(loopback_like(source.ip()), 0),
                    (Some(InterfaceAddress { ip: IpAddr::V4(own), .. }), SocketAddr::V6(_)) => {
                        source.set_ip(own.to_ipv6_mapped().into());
                    }
                    (Some(own), _) => source.set_ip(own.ip),
                }
                Address::Ip(source)
            }
        };
        Ok((port, source))
    }

    /// How long a message takes from one port to another, or `None` while none gets there.
    ///
    /// The manager has no event for a removal, so the ids of a removed device still hear their peers end.
    pub fn delay(&self, [from, to]: [u16; 2]) -> Option<Duration> {
        match self.subnet.port(from).zip(self.subnet.port(to)) {
            Some((from, to)) if !from.is_removed() && !to.is_removed() => {
                from.is_connected_to(to).ok().map(|()| from.link_to(to).delay())
            }
            _ => Some(Duration::ZERO),
        }
    }

    /// Whether a message and its answer get through.
    pub fn is_open(&self, &Path { ports: [ours, theirs], .. }: &Path) -> bool {
        self.delay([ours, theirs]).and(self.delay([theirs, ours])).is_some()
    }
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { std::net::Ipv6Addr::LOCALHOST.into() }
}
