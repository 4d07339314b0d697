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
    IFLA_ADDRESS, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, NDA_DST, NDA_LLADDR, RTA_DST,
    RTA_GATEWAY, RTA_OIF, RTA_SRC, RTM_GETLINK, RTM_GETNEIGH, RTM_GETROUTE, RTN_LOCAL,
};
use nix::sys::socket::{SockProtocol, setsockopt, sockopt};

/// How long a neighbour has to answer.
const TIMEOUT: Duration = Duration::from_secs(3);
const IFLA_VLAN_ID: u16 = 1;
/// The sizes of `ifinfomsg`, and of `rtmsg` and `ndmsg`, which the attributes follow.
const LINK_HEAD: usize = 16;
const ROUTE_HEAD: usize = 12;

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

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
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
        let link = self.ask(RTM_GETLINK, &self.head::<LINK_HEAD>(), &[])?;
        let link = Attributes(&link[LINK_HEAD..]);
        let info = Attributes(link.bytes(IFLA_LINKINFO).unwrap_or_default());
        let vlan = (info.text(IFLA_INFO_KIND).as_deref() == Some("vlan"))
            .then(|| Attributes(info.bytes(IFLA_INFO_DATA)?).get(IFLA_VLAN_ID))
            .flatten();
        if self.to.is_multicast() {
            return Ok((group_mac(self.to), vlan));
        }

        let (from, to, interface) = (octets(self.from), octets(self.to), self.interface);
        let mut head = [0; ROUTE_HEAD];
        head[..3].copy_from_slice(&[self.family(), to.len() as u8 * 8, from.len() as u8 * 8]);
        let question = [(RTA_DST, &*to), (RTA_SRC, &*from), (RTA_OIF, &interface.to_ne_bytes())];
        let route = self.ask(RTM_GETROUTE, &head, &question)?;
        let rtm_type = route[7];
        if rtm_type == RTN_LOCAL {
            return Ok((link.get(IFLA_ADDRESS).ok_or(Errno::ENXIO)?, vlan));
        }
        let next_hop = Attributes(&route[ROUTE_HEAD..]).bytes(RTA_GATEWAY).unwrap_or(&to);
        Ok((self.neighbour(next_hop, link.text(libc::IFLA_IFNAME))?, vlan))
    }

    /// Looks `next_hop` up, and if it is unknown, makes the kernel ask for it.
    fn neighbour(&mut self, next_hop: &[u8], name: Option<String>) -> Result<Mac, Errno> {
        let (start, mut pause) = (Instant::now(), Duration::ZERO);
        while start.elapsed() < TIMEOUT {
            match self.ask(RTM_GETNEIGH, &self.head::<ROUTE_HEAD>(), &[(NDA_DST, next_hop)]) {
                // The kernel leaves the address out unless it is valid.
                Ok(entry) if let Some(mac) = Attributes(&entry[ROUTE_HEAD..]).get(NDA_LLADDR) => {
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

    fn family(&self) -> u8 {
        (if self.to.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
    }

    /// An `ifinfomsg` or an `ndmsg`: both hold the family, and the interface in their second word.
    fn head<const N: usize>(&self) -> [u8; N] {
        let mut head = [0; N];
        head[0] = self.family();
        head[4..8].copy_from_slice(&self.interface.to_ne_bytes());
        head
    }

    /// The one answer to a question, with a head as long as the question's.
    fn ask(&mut self, kind: u16, head: &[u8], of: &[(u16, &[u8])]) -> Result<Vec<u8>, Errno> {
        let answer = self.netlink.ask(kind, 0, head, of)?.pop();
        answer.filter(|answer| answer.len() >= head.len()).ok_or(Errno::EBADMSG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_map_to_their_ethernet_addresses() {
        let mac = |gid: &str| group_mac(ip(gid.parse::<Ipv6Addr>().unwrap().octets()));
        assert_eq!(mac("ff0e::ffff:239.129.2.3"), [0x01, 0x00, 0x5e, 1, 2, 3]);
        assert_eq!(mac("::ffff:224.0.0.1"), [0x01, 0x00, 0x5e, 0, 0, 1]);
        assert_eq!(mac("ff02::1:ff00:1234"), [0x33, 0x33, 0xff, 0, 0x12, 0x34]);
    }
}
