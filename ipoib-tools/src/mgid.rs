//! The multicast GIDs of IP's groups (RFC 4391, section 4).
//!
//! | bits | 8 | 4 | 4 | 16 | 16 | 80 |
//! |---|---|---|---|---|---|---|
//! | | `ff` | 1 | scope | signature | P_Key | group |
//!
//! The group is the low 28 bits of an IPv4 address, the low 80 of an IPv6 one, or 32 ones for
//! broadcast.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;

use crate::{Error, Result, hardware::HardwareAddress, partition::Partition};

/// The scope of one subnet, which is the only one that Linux uses unless told otherwise.
pub const LINK_LOCAL: u8 = 2;

const IPV4: u8 = 0x40;
const IPV6: u8 = 0x60;
/// The low byte of the signature.
const IPOIB: u8 = 0x1b;
/// What the kernel's connection manager puts there instead, for groups that are not IPoIB's.
const RDMA_CM: u8 = 0x01;

const IPV4_BITS: u128 = (1 << 28) - 1;
const IPV6_BITS: u128 = (1 << 80) - 1;
const BROADCAST: u128 = u32::MAX as u128;

/// An IP group, and its MGID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Group {
    /// The IP address, which is 255.255.255.255 for broadcast.
    pub address: IpAddr,
    /// Whether that is certain. An MGID keeps only the low 80 bits of an IPv6 address, and the way
    /// back puts `ff02::` above them.
    pub exact: bool,
    /// The MGID.
    pub mgid: Ipv6Addr,
    /// The same as `ip maddr` shows it.
    pub hardware_address: HardwareAddress,
    /// The partition.
    pub partition: Partition,
    /// The MGID's scope.
    pub scope: u8,
    /// Whether it has the connection manager's signature, and not IPoIB's.
    pub rdma_cm: bool,
}

impl Group {
    /// IPoIB's group for a multicast or the broadcast address. Only the low 4 bits of `scope` count.
    pub fn new(address: IpAddr, partition: Partition, scope: u8) -> Result<Self> {
        let (family, group) = match address {
            IpAddr::V4(Ipv4Addr::BROADCAST) => (IPV4, BROADCAST),
            _ if !address.is_multicast() => return Err(Error::NotMulticast(address)),
            IpAddr::V4(address) => (IPV4, u128::from(address.to_bits()) & IPV4_BITS),
            IpAddr::V6(address) => (IPV6, address.to_bits() & IPV6_BITS),
        };
        let (scope, [high, low]) = (scope & 0xf, partition.key().to_be_bytes());
        let mut bytes = group.to_be_bytes();
        bytes[..6].copy_from_slice(&[0xff, 0x10 | scope, family, IPOIB, high, low]);
        let mgid = bytes.into();
        let hardware_address = HardwareAddress::of_group(mgid);
        Ok(Self { address, exact: true, mgid, hardware_address, partition, scope, rdma_cm: false })
    }

    /// The way back, or `None` if no IP address has this MGID.
    pub fn of_mgid(mgid: Ipv6Addr) -> Option<Self> {
        let [0xff, scope @ 0x10..0x20, family, signature @ (IPOIB | RDMA_CM), high, low, ..] =
            mgid.octets()
        else {
            return None;
        };
        let address: IpAddr = match (family, mgid.to_bits() & IPV6_BITS) {
            (IPV4, BROADCAST) => Ipv4Addr::BROADCAST.into(),
            (IPV4, group @ ..=IPV4_BITS) => Ipv4Addr::from_bits(0xe << 28 | group as u32).into(),
            (IPV6, group) => Ipv6Addr::from_bits(0xff02 << 112 | group).into(),
            _ => return None,
        };
        Some(Self {
            address,
            exact: address.is_ipv4(),
            mgid,
            hardware_address: HardwareAddress::of_group(mgid),
            partition: Partition::of(u16::from_be_bytes([high, low])),
            scope: scope & 0xf,
            rdma_cm: signature == RDMA_CM,
        })
    }

    /// Whether `address` maps to this group, in the group's partition.
    pub(crate) fn carries(&self, address: IpAddr) -> bool {
        let mapped = Self::new(address, self.partition, self.scope);
        mapped.is_ok_and(|mapped| mapped.mgid == self.mgid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mgid(address: &str, key: u16) -> String {
        let group = Group::new(address.parse().unwrap(), Partition::of(key), LINK_LOCAL);
        group.unwrap().mgid.to_string()
    }

    #[test]
    fn the_layout_is_the_rfcs() {
        assert_eq!(mgid("224.0.0.2", 0x8006), "ff12:401b:8006::2");
        assert_eq!(mgid("ff02::2", 0x0006), "ff12:601b:8006::2");
        assert_eq!(mgid("239.255.2.3", 0xffff), "ff12:401b:ffff::fff:203");
        assert_eq!(mgid("255.255.255.255", 0xffff), "ff12:401b:ffff::ffff:ffff");
        assert_eq!(mgid("ff3e:1:2:3:4:5:6:7", 0xffff), "ff12:601b:ffff:3:4:5:6:7");
    }

    #[test]
    fn the_way_back_keeps_all_that_an_mgid_holds() {
        let mut random = fastrand::Rng::with_seed(4391);
        for _ in 0..2000 {
            let (partition, scope) = (Partition::of(random.u16(1..0x8000)), random.u8(..16));
            let four = Ipv4Addr::from_bits(random.u32(0xe000_0000..0xf000_0000));
            let group = Group::new(four.into(), partition, scope).unwrap();
            assert_eq!(Group::of_mgid(group.mgid), Some(group));

            let six = Ipv6Addr::from_bits(random.u128(0xff << 120..));
            let group = Group::new(six.into(), partition, scope).unwrap();
            let back = Group::of_mgid(group.mgid).unwrap();
            assert_eq!(back, Group { address: back.address, exact: false, ..group });
            assert!(back.carries(six.into()) && back.carries(back.address));
        }
    }

    #[test]
    fn other_gids_have_no_way_back() {
        for gid in ["fe80::1", "ff02::1", "ff12:a01b:ffff::1", "ff12:401b:ffff::1000:0"] {
            assert_eq!(Group::of_mgid(gid.parse().unwrap()), None, "{gid}");
        }
        assert!(Group::of_mgid("ff12:4001:ffff::1".parse().unwrap()).unwrap().rdma_cm);
    }
}
