//! Multicast groups. A subnet's manager would keep a table of them. Here a group's GID and LID
//! follow from its address, so every process finds the same without asking.

use std::net::{IpAddr, Ipv6Addr};

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_ah_attr},
    rdmacm::*,
};
use ibvrs_core::{Cookie, Errno};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    connection::new_event,
    path::{PKEY, Path},
};
use crate::{
    Address,
    transport::{Handle, event_param},
};

/// The QP number that stands for all of a group's members.
const EVERY_QP: u32 = 0xff_ffff;
const FIRST_LID: u16 = 0xc000;
const LIDS: u16 = 0xffff - FIRST_LID;
/// A GID starts with this if its group is transient and stays within the subnet.
const LOCAL_GROUP: u16 = 0xff12;
/// The second word of a GID says who chose the rest.
const FROM_IPV4: u16 = 0x401b;
const FROM_IPV6: u16 = 0x601b;
const FROM_MANAGER: u16 = 0xa01b;

/// An id's place in a group.
pub struct Membership {
    pub id: Handle,
    /// How many events it had on the id's earlier channels.
    pub reported: u32,
}

/// The event that answers a request to join the group at `address`.
pub fn answer(
    address: &Address,
    from: &Path,
    space: rdma_port_space,
    uid: Cookie,
) -> rdma_ucm_event_resp {
    // On RoCE v2 a group's GID is its IP address, and it has no LID.
    let (gid, is_ethernet) = match from.sgid_index {
        Some(_) => (address.gid().raw.into(), true),
        None => (gid_of(address, space), false),
    };
    if !(gid.is_multicast() || is_ethernet && gid.to_canonical().is_multicast()) {
        let refusal = new_event(RDMA_CM_EVENT_MULTICAST_ERROR, -(Errno::EINVAL as i32));
        return rdma_ucm_event_resp { uid, ..refusal };
    }
    let dlid = if is_ethernet { 0 } else { lid_of(gid) };
    let mut ah_attr = ib_uverbs_ah_attr { dlid, is_global: 1, ..from.address() };
    ah_attr.grh.dgid = gid.octets();
    let group = rdma_ucm_ud_param {
        qp_num: EVERY_QP,
        qkey: RDMA_UDP_QKEY,
        ah_attr,
        ..FromZeros::new_zeroed()
    };
    let param = event_param(group.as_bytes());
    rdma_ucm_event_resp { uid, param, ..new_event(RDMA_CM_EVENT_MULTICAST_JOIN, 0) }
}

/// Maps an IP address as RFC 4391 does. A wildcard asks for a new group.
fn gid_of(address: &Address, space: rdma_port_space) -> Ipv6Addr {
    let gid = |signature: u16, group: u128| {
        let prefix = Ipv6Addr::new(LOCAL_GROUP, signature, PKEY, 0, 0, 0, 0, 0);
        prefix | Ipv6Addr::from_bits(group & u128::MAX >> 48)
    };
    // As in the kernel, this keeps the UDP port space's groups apart from IPoIB's.
    let mark = |signature| if space == RDMA_PS_UDP { signature & 0xff00 | 1 } else { signature };
    match (address, address.host()) {
        (_, host) if host.is_unspecified() => {
            // A forked child's generator repeats its parent's.
            let process = u128::from(std::process::id() as u16) << 64;
            gid(FROM_MANAGER, process | u128::from(fastrand::u64(..)))
        }
        (Address::Ib(ib), _) => ib.sib_addr.into(),
        (_, IpAddr::V6(ip)) if ip.is_multicast() && ip.segments()[1] == FROM_MANAGER => ip,
        (_, IpAddr::V6(ip)) => gid(mark(FROM_IPV6), ip.to_bits()),
        (_, IpAddr::V4(ip)) => gid(mark(FROM_IPV4), (ip.to_bits() & 0x0fff_ffff).into()),
    }
}

/// Groups may share a LID, as a subnet's may. Their GIDs still tell them apart.
fn lid_of(gid: Ipv6Addr) -> u16 {
    FIRST_LID + (gid.to_bits() % u128::from(LIDS)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> Address {
        Address::Ip((text.parse::<IpAddr>().unwrap(), 0).into())
    }

    #[test]
    fn ip_groups_get_the_gids_that_they_have_on_infiniband() {
        for (address, space, gid) in [
            ("224.0.0.2", RDMA_PS_IPOIB, "ff12:401b:ffff::2"),
            ("239.1.2.3", RDMA_PS_UDP, "ff12:4001:ffff::f01:203"),
            ("ff02::2", RDMA_PS_IPOIB, "ff12:601b:ffff::2"),
            ("ff05:1:2:3:4:5:6:7", RDMA_PS_UDP, "ff12:6001:ffff:3:4:5:6:7"),
            ("ff12:a01b:fe80::9", RDMA_PS_UDP, "ff12:a01b:fe80::9"),
        ] {
            assert_eq!(gid_of(&ip(address), space).to_string(), gid);
        }
    }

    #[test]
    fn a_wildcard_makes_a_new_group_that_others_can_name() {
        let [first, second] = [(); 2].map(|()| gid_of(&ip("::"), RDMA_PS_UDP));
        assert_ne!(first, second);
        assert_eq!(gid_of(&ip(&first.to_string()), RDMA_PS_UDP), first);
    }

    #[test]
    fn a_gid_must_be_a_groups() {
        let join = |gid: &str| {
            let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
            answer(
                &Address::Ib(Address::service(gid, RDMA_PS_UDP, 0)),
                &Path::default(),
                RDMA_PS_UDP,
                1,
            )
            .event
        };
        assert_eq!(join("ff12::1"), RDMA_CM_EVENT_MULTICAST_JOIN.0);
        assert_eq!(join("fe80::1"), RDMA_CM_EVENT_MULTICAST_ERROR.0);
    }

    #[test]
    fn every_lid_is_a_multicast_one() {
        let lids = (0..0x8000).map(|group| lid_of(Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, group)));
        assert_eq!((lids.clone().min(), lids.max()), (Some(0xc000), Some(0xfffe)));
    }
}
