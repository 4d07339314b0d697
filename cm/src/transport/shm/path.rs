//! Which addresses are shm0's, and the one path between them.

use std::net::{IpAddr, SocketAddr};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_core::{Doing, Errno, Error, Keeper, Result};
use ibvrs_shm::{Fabric, LID};
use nix::ifaddrs::getifaddrs;

use crate::Address;

pub const PORT: u8 = 1;
pub const PKEY: u16 = 0xffff;
/// The flags of a general, primary path that is good in both directions.
pub const PRIMARY: u32 = 0b10_1011;
/// A packet's lifetime, as 4.096 µs times this power of two.
const LIFETIME: u8 = 16;
/// A QP waits for a packet to go and another to come back.
pub const DEFAULT_TIMEOUT: u8 = LIFETIME + 1;

/// Whether the address is a wildcard, a loopback address, one of this host's, or the fabric's GID.
pub fn is_local(fabric: &Fabric, keeper: &Keeper, address: &Address) -> Result<bool> {
    let host = address.host().to_canonical();
    let scope = match address {
        _ if host.is_unspecified() || host.is_loopback() => return Ok(true),
        Address::Ib(ib) => return Ok(ib.sib_addr == fabric.gid().raw),
        Address::Ip(SocketAddr::V6(ip)) if ip.ip().is_unicast_link_local() => match ip.scope_id() {
            0 => return Err(Error::invalid(format!("the link-local {address} has no scope id"))),
            scope => scope,
        },
        Address::Ip(_) => 0,
    };
    let is_own = || {
        let mut own = getifaddrs()?.filter_map(|entry| entry.address);
        Ok(own.any(|own| match host {
            IpAddr::V4(ip) => own.as_sockaddr_in().is_some_and(|own| own.ip() == ip),
            IpAddr::V6(ip) => {
                own.as_sockaddr_in6().is_some_and(|own| (own.ip(), own.scope_id()) == (ip, scope))
            }
        }))
    };
    // The calling thread's network namespace is the one that counts, but asking takes a descriptor.
    let answer = match is_own() {
        Err(Errno::EMFILE) => keeper.run(is_own),
        answer => answer,
    };
    answer.doing("list the host's addresses")
}

pub fn path(fabric: &Fabric) -> ibv_path_data {
    const EXACTLY: u8 = 2 << 6;
    let path = ibv_path_record {
        dgid: fabric.gid(),
        sgid: fabric.gid(),
        dlid: LID.to_be(),
        slid: LID.to_be(),
        reversible_numpath: 0x81,
        pkey: PKEY,
        mtu: EXACTLY | IBV_MTU_4096.0 as u8,
        rate: EXACTLY | IBV_RATE_100_GBPS.0 as u8,
        packetlifetime: EXACTLY | LIFETIME,
        ..Default::default()
    };
    ibv_path_data { flags: PRIMARY, reserved: 0, path }
}
