//! Socket addresses, InfiniBand's among them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
};

use ibvrs_abi::{rdmacm::*, verbs::ibv_gid};
use libc::{AF_IB, AF_INET, AF_INET6, c_int};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    network_endian::{U16, U32},
};

/// One end of a connection, or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// An IPv4 or IPv6 address and a port.
    Ip(SocketAddr),
    /// A GID and a service id.
    Ib(sockaddr_ib),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet {
    family: u16,
    port: U16,
    address: [u8; 4],
    zero: [u8; 8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet6 {
    family: u16,
    port: U16,
    flow: U32,
    address: [u8; 16],
    scope: u32,
}

impl Address {
    /// The size of this family's `sockaddr`, if the manager knows the family.
    pub fn size_of(family: c_int) -> Option<usize> {
        match family {
            AF_INET => Some(size_of::<Inet>()),
            AF_INET6 => Some(size_of::<Inet6>()),
            AF_IB => Some(size_of::<sockaddr_ib>()),
            _ => None,
        }
    }

    /// Reads the `sockaddr` at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(match u16::read_from_prefix(bytes).ok()?.0.into() {
            AF_INET => {
                let Inet { address, port, .. } = Inet::read_from_prefix(bytes).ok()?.0;
                Self::Ip((address, port.get()).into())
            }
            AF_INET6 => {
                let Inet6 { address, port, flow, scope, .. } =
                    Inet6::read_from_prefix(bytes).ok()?.0;
                Self::Ip(SocketAddrV6::new(address.into(), port.get(), flow.get(), scope).into())
            }
            AF_IB => Self::Ib(sockaddr_ib::read_from_prefix(bytes).ok()?.0),
            _ => return None,
        })
    }

    /// The wildcard address of a family, with port 0.
    pub fn any(family: c_int) -> Option<Self> {
        Self::parse(sockaddr_ib { sib_family: family as u16, ..Default::default() }.as_bytes())
    }

    /// The service at `port` of a port space, on the adapter port with this GID.
    pub fn service(gid: [u8; 16], space: rdma_port_space, port: u16) -> sockaddr_ib {
        let mask = |given: bool, mask: u64| if given { mask } else { 0 };
        sockaddr_ib {
            sib_family: AF_IB as u16,
            sib_pkey: 0xffff,
            sib_addr: gid,
            sib_sid: (u64::from(space.0) << 16 | u64::from(port)).to_be(),
            sib_sid_mask: (mask(space.0 != 0, RDMA_IB_IP_PS_MASK)
                | mask(port != 0, RDMA_IB_IP_PORT_MASK))
            .to_be(),
            ..Default::default()
        }
    }

    /// As a `sockaddr` of [`size`](Self::size) bytes, followed by zeros.
    pub fn storage(&self) -> Storage {
        let (mut storage, family, port) = ([0; 16], self.family() as u16, self.port().into());
        let mut put = |bytes: &[u8]| storage.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        match self {
            Self::Ip(SocketAddr::V4(ip)) => {
                put(Inet { family, port, address: ip.ip().octets(), zero: [0; 8] }.as_bytes());
            }
            Self::Ip(SocketAddr::V6(ip)) => {
                let (flow, address, scope) =
                    (ip.flowinfo().into(), ip.ip().octets(), ip.scope_id());
                put(Inet6 { family, port, flow, address, scope }.as_bytes());
            }
            Self::Ib(ib) => put(ib.as_bytes()),
        }
        storage
    }

    /// The size of its `sockaddr`.
    pub fn size(&self) -> usize {
        Self::size_of(self.family()).unwrap_or_default()
    }

    /// `AF_INET`, `AF_INET6` or `AF_IB`.
    pub fn family(&self) -> c_int {
        match self {
            Self::Ip(SocketAddr::V4(_)) => AF_INET,
            Self::Ip(SocketAddr::V6(_)) => AF_INET6,
            Self::Ib(_) => AF_IB,
        }
    }

    /// The port, which on InfiniBand is the end of the service id.
    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(ip) => ip.port(),
            Self::Ib(ib) => u64::from_be(ib.sib_sid) as u16,
        }
    }

    /// The same address with another port.
    pub fn with_port(mut self, port: u16) -> Self {
        match &mut self {
            Self::Ip(ip) => ip.set_port(port),
            Self::Ib(ib) => {
                ib.sib_sid = ib.sib_sid & RDMA_IB_IP_PS_MASK.to_be() | u64::from(port).to_be();
            }
        }
        self
    }

    /// The address without its port. A GID has the form of an IPv6 address.
    pub(crate) fn host(&self) -> IpAddr {
        match self {
            Self::Ip(ip) => ip.ip(),
            Self::Ib(ib) => ib.sib_addr.into(),
        }
    }

    /// The loopback address in place of the wildcard, which is what connecting to that means.
    pub(crate) fn or_loopback(mut self) -> Self {
        match &mut self {
            address if !address.host().is_unspecified() => {}
            Self::Ip(SocketAddr::V4(ip)) => ip.set_ip(Ipv4Addr::LOCALHOST),
            Self::Ip(SocketAddr::V6(ip)) => ip.set_ip(Ipv6Addr::LOCALHOST),
            Self::Ib(ib) => ib.sib_addr = Ipv6Addr::LOCALHOST.octets(),
        }
        self
    }

    /// The GID that stands for this address on RoCE.
    pub(crate) fn gid(&self) -> ibv_gid {
        let ip = match self.host() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        ibv_gid { raw: ip.octets() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Ib(ib) => write!(f, "service {:#x} at {}", u64::from_be(ib.sib_sid), self.host()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_the_c_librarys() {
        let sizes = [AF_INET, AF_INET6].map(|family| Address::size_of(family).unwrap());
        assert_eq!(sizes, [size_of::<libc::sockaddr_in>(), size_of::<libc::sockaddr_in6>()]);
        let address = Address::Ip("192.0.2.1:258".parse().unwrap());
        assert_eq!(address.storage().as_bytes()[2..8], [1, 2, 192, 0, 2, 1]);
        let scoped = Address::Ip("[fe80::1%7]:1".parse().unwrap());
        assert_eq!(scoped.storage().as_bytes()[24..28], 7u32.to_ne_bytes());
    }

    #[test]
    fn any_address_survives_its_sockaddr_and_a_short_one_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for family in [AF_INET, AF_INET6, AF_IB].repeat(300) {
            let mut bytes = [0; 48];
            random.fill(&mut bytes);
            bytes[..2].copy_from_slice((family as u16).as_bytes());
            let (address, port) = (Address::parse(&bytes).unwrap(), random.u16(..));
            assert_eq!(Address::parse(address.storage().as_bytes()), Some(address));
            assert_eq!(Address::parse(&bytes[..address.size() - 1]), None);
            let moved = address.with_port(port);
            assert_eq!((moved.port(), moved.host()), (port, address.host()));
        }
    }
}
