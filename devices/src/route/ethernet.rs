//! From a RoCE address to the MAC address and VLAN of the next hop, by the kernel's IP routing.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::ibv_ah_attr;
use ibvrs_core::{Doing, Errno, Error, Queries, Result};
use ibvrs_uverbs::netlink::{Attributes, Netlink};
use libc::{
    IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, RTM_GETLINK,
    RTM_GETNEIGH, RTM_GETROUTE,
};
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::{
    AddressFamily,
    link::LinkHeader,
    neighbour::{NeighbourAttribute, NeighbourMessage},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
};
use nix::sys::socket::{SockProtocol, setsockopt, sockopt};

/// How long a neighbour has to answer.
const TIMEOUT: Duration = Duration::from_secs(3);
const IFLA_VLAN_ID: u16 = 1;

type Mac = [u8; 6];

/// The MAC address that packets to `address` go to, and the VLAN that they leave on.
pub fn resolve_ethernet(device: &dyn Queries, address: &ibv_ah_attr) -> Result<(Mac, Option<u16>)> {
    let (port, index) = (address.port_num, address.grh.sgid_index);
    let entry = device.query_gid(port.into(), index.into())?.filter(|e| e.ndev_ifindex != 0);
    let entry = entry.ok_or_else(|| {
        Error::invalid(format!("GID index {index} of port {port} belongs to no network interface"))
    })?;
    let (from, to) = (ip(entry.gid.raw), ip(address.grh.dgid.raw));
    if from.is_ipv4() != to.is_ipv4() {
        return Err(Error::invalid(format!("{from} and {to} are of different IP versions")));
    }
    let netlink = Netlink::open(SockProtocol::NetlinkRoute).doing("open rtnetlink")?;
    Path { netlink, interface: entry.ndev_ifindex, from, to }.resolve().map_err(|errno| {
        let cause = format!("cannot reach {to} from {from}: {}", errno.desc());
        Error::new(Errno::EHOSTUNREACH, cause)
    })
}

fn ip(mut gid: [u8; 16]) -> IpAddr {
    // An IPv4 group is mapped like any IPv4 address, with a multicast prefix on top.
    if gid.starts_with(&[0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff]) {
        gid[..2].fill(0);
    }
    Ipv6Addr::from(gid).to_canonical()
}

/// RFC 1112 and RFC 2464.
fn group_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

struct Path {
    netlink: Netlink,
    interface: u32,
    from: IpAddr,
    to: IpAddr,
}

impl Path {
    fn resolve(mut self) -> Result<(Mac, Option<u16>), Errno> {
        // Parsing a whole `LinkMessage` would add the parsers of every kind of interface to the
        // library, which are 350 KB.
        let header = LinkHeader { index: self.interface, ..Default::default() };
        let link = self.netlink.ask(RTM_GETLINK, 0, &header)?.pop().unwrap_or_default();
        let link = Attributes(link.get(header.buffer_len()..).ok_or(Errno::EBADMSG)?);
        let info = Attributes(link.bytes(IFLA_LINKINFO).unwrap_or_default());
        let vlan = (info.text(IFLA_INFO_KIND).as_deref() == Some("vlan"))
            .then(|| Attributes(info.bytes(IFLA_INFO_DATA)?).get(IFLA_VLAN_ID))
            .flatten();
        if self.to.is_multicast() {
            return Ok((group_mac(self.to), vlan));
        }
        let mac = match self.next_hop()? {
            None => link.get(IFLA_ADDRESS).ok_or(Errno::ENXIO)?,
            Some(next_hop) => self.neighbour(next_hop, link.text(IFLA_IFNAME))?,
        };
        Ok((mac, vlan))
    }

    /// The gateway, or the destination itself if there is none. `None` if that is this host.
    fn next_hop(&mut self) -> Result<Option<IpAddr>, Errno> {
        let (mut question, bits) =
            (RouteMessage::default(), if self.to.is_ipv4() { 32 } else { 128 });
        question.header.address_family = self.family();
        question.header.destination_prefix_length = bits;
        question.header.source_prefix_length = bits;
        question.attributes = vec![
            RouteAttribute::Destination(self.to.into()),
            RouteAttribute::Source(self.from.into()),
            RouteAttribute::Oif(self.interface),
        ];
        let route = self.ask(RTM_GETROUTE, &question)?;
        let gateway = route.attributes.iter().find_map(|attribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(gateway)) => Some(gateway.into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(gateway)) => Some(gateway.into()),
            _ => None,
        });
        Ok((route.header.kind != RouteType::Local).then(|| gateway.unwrap_or(self.to)))
    }

    /// Looks `next_hop` up, and if it is unknown, makes the kernel ask for it.
    fn neighbour(&mut self, next_hop: IpAddr, name: Option<String>) -> Result<Mac, Errno> {
        let mut question = NeighbourMessage::default();
        (question.header.family, question.header.ifindex) = (self.family(), self.interface);
        question.attributes = vec![NeighbourAttribute::Destination(next_hop.into())];
        let mac_in = |attribute: &_| match attribute {
            NeighbourAttribute::LinkLayerAddress(address) => Mac::try_from(&address[..]).ok(),
            _ => None,
        };
        let (start, mut pause) = (Instant::now(), Duration::ZERO);
        while start.elapsed() < TIMEOUT {
            match self.ask(RTM_GETNEIGH, &question) {
                // The kernel leaves the address out unless it is valid.
                Ok(entry) if let Some(mac) = entry.attributes.iter().find_map(mac_in) => {
                    return Ok(mac);
                }
                Ok(_) | Err(Errno::ENOENT) => {}
                Err(errno) => return Err(errno),
            }
            if pause.is_zero() {
                self.provoke(name.as_deref().unwrap_or_default())
                    .map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))?;
            }
            pause = (pause * 2).clamp(Duration::from_micros(100), Duration::from_millis(20));
            thread::sleep(pause);
        }
        Err(Errno::ETIMEDOUT)
    }

    /// Sends an empty datagram to the discard port, which needs no privilege.
    fn provoke(&self, interface: &str) -> std::io::Result<()> {
        let at = |address: IpAddr, port: u16| match address {
            IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, self.interface).into(),
            IpAddr::V4(_) => SocketAddr::new(address, port),
        };
        let socket = UdpSocket::bind(at(self.from, 0))?;
        // Before Linux 5.7 this takes a privilege. Without it the source address has to decide.
        let _ = setsockopt(&socket, sockopt::BindToDevice, &interface.into());
        socket.send_to(&[], at(self.to, 9)).map(drop)
    }

    fn family(&self) -> AddressFamily {
        if self.to.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
    }

    /// The one answer to a question.
    fn ask<M: Emitable + Parseable<[u8]>>(&mut self, kind: u16, question: &M) -> Result<M, Errno> {
        let answer = self.netlink.ask(kind, 0, question)?.pop();
        answer.and_then(|answer| M::parse(&answer).ok()).ok_or(Errno::EBADMSG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_of_this_host_has_its_own_interfaces_mac() {
        let netlink = Netlink::open(SockProtocol::NetlinkRoute).unwrap();
        let (interface, own) =
            (nix::net::if_::if_nametoindex("lo").unwrap(), [127, 0, 0, 1].into());
        assert_eq!(Path { netlink, interface, from: own, to: own }.resolve(), Ok(([0; 6], None)));
    }

    #[test]
    fn groups_map_to_their_ethernet_addresses() {
        let mac = |gid: &str| group_mac(ip(gid.parse::<Ipv6Addr>().unwrap().octets()));
        assert_eq!(mac("ff0e::ffff:239.129.2.3"), [0x01, 0x00, 0x5e, 1, 2, 3]);
        assert_eq!(mac("::ffff:224.0.0.1"), [0x01, 0x00, 0x5e, 0, 0, 1]);
        assert_eq!(mac("ff02::1:ff00:1234"), [0x33, 0x33, 0xff, 0, 0x12, 0x34]);
    }
}
