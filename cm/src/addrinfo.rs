//! From names to addresses: what `rdma_getaddrinfo` does.

use std::net::SocketAddr;

use dns_lookup::AddrInfoHints;
use ibvrs_abi::{rdmacm::*, verbs::*};
use libc::{AF_IB, IPPROTO_TCP, IPPROTO_UDP, SOCK_DGRAM, SOCK_STREAM, c_int};

use crate::Address;

/// The ends of a connection to be made. As hints, zero stands for "any".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddrInfo {
    /// Whether it is for listening, and how to look it up.
    pub flags: rdma_addrinfo_flags,
    /// The family of the addresses.
    pub family: c_int,
    /// The QP that suits it.
    pub qp_type: ibv_qp_type,
    /// Its port space.
    pub space: rdma_port_space,
    /// This end.
    pub source: Option<Address>,
    /// The other end.
    pub destination: Option<Address>,
}

/// Looks up a host and a service. The error is `getaddrinfo`'s.
pub fn lookup(
    node: Option<&str>,
    service: Option<&str>,
    hints: &AddrInfo,
) -> Result<AddrInfo, c_int> {
    if node.is_none() && service.is_none() {
        return Ok(hints.clone());
    }
    let socktype = match hints.qp_type {
        IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => SOCK_STREAM,
        IBV_QPT_UD => SOCK_DGRAM,
        _ => 0,
    };
    let protocol = match hints.space {
        RDMA_PS_TCP => IPPROTO_TCP,
        RDMA_PS_UDP | RDMA_PS_IPOIB => IPPROTO_UDP,
        _ => 0,
    };
    let flag = |ours, theirs| if hints.flags.contains(ours) { theirs } else { 0 };
    let flags = flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
    let address = if hints.family == AF_IB { 0 } else { hints.family };
    let asked = AddrInfoHints { flags, address, socktype, protocol };
    let mut found =
        dns_lookup::getaddrinfo(node, service, Some(asked)).map_err(|e| e.error_num())?;
    let first = found.find_map(Result::ok).ok_or(libc::EAI_NONAME)?;

    let (usual_type, usual_space) = match first.socktype {
        SOCK_DGRAM => (IBV_QPT_UD, RDMA_PS_UDP),
        _ => (IBV_QPT_RC, RDMA_PS_TCP),
    };
    let qp_type = if hints.qp_type.0 == 0 { usual_type } else { hints.qp_type };
    let space = if hints.space.0 == 0 { usual_space } else { hints.space };
    // A GID is written as an IPv6 address.
    let is_gid = hints.family == AF_IB && hints.flags.contains(RAI_FAMILY | RAI_NUMERICHOST);
    let address = match first.sockaddr {
        SocketAddr::V6(ip) if is_gid => Address::Ib(sockaddr_ib {
            sib_scope_id: ip.scope_id().into(),
            ..Address::service(ip.ip().octets(), space, ip.port())
        }),
        any if is_gid && any.ip().is_unspecified() => {
            Address::Ib(Address::service([0; 16], space, any.port()))
        }
        ip => Address::Ip(ip),
    };
    let flags = hints.flags & RAI_PASSIVE;
    let (source, destination) = match flags {
        RAI_PASSIVE => (Some(address), None),
        _ => (hints.source, Some(address)),
    };
    Ok(AddrInfo { flags, family: address.family(), qp_type, space, source, destination })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_space_and_the_qp_type_imply_each_other() {
        let hints = AddrInfo { space: RDMA_PS_UDP, flags: RAI_NUMERICHOST, ..Default::default() };
        let found = lookup(Some("192.0.2.1"), Some("7"), &hints).unwrap();
        assert_eq!((found.qp_type, found.source), (IBV_QPT_UD, None));
        assert_eq!(found.destination.unwrap().to_string(), "192.0.2.1:7");
        assert_eq!(lookup(Some("no number"), None, &hints), Err(libc::EAI_NONAME));
    }

    #[test]
    fn a_gid_and_a_port_make_a_service() {
        let flags = RAI_FAMILY | RAI_NUMERICHOST | RAI_PASSIVE;
        let hints = AddrInfo { family: AF_IB, flags, ..Default::default() };
        let found = lookup(Some("fe80::5"), Some("7"), &hints).unwrap();
        assert_eq!(found.source.unwrap().to_string(), "service 0x1060007 at fe80::5");
    }
}
