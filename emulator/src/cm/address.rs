//! Addresses, ports, routes and multicast groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_ah_attr},
    rdmacm::*,
    verbs::*,
};
use ibvrs_core::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::{Command, Group, Id, Manager, State, channel::Event};
use crate::{report::not_modelled, uverbs::Result};

const EPHEMERAL: std::ops::Range<u16> = 32768..61000;
const PKEY: u16 = 0xffff;

fn family(address: &Storage) -> i32 {
    (address[0] as u16).into()
}

fn parse(address: &Storage) -> Result<SocketAddr> {
    let bytes = address.as_bytes();
    let (port, ip) = (u16::from_be_bytes([bytes[2], bytes[3]]), bytes[8..].first_chunk());
    match (family(address), ip) {
        (libc::AF_INET, _) => Ok(([bytes[4], bytes[5], bytes[6], bytes[7]], port).into()),
        (libc::AF_INET6, Some(&ip)) => {
            Ok(SocketAddrV6::new(Ipv6Addr::from_octets(ip), port, 0, address[3] as u32).into())
        }
        (libc::AF_IB, _) => {
            not_modelled("connections by GID");
            Err(Errno::EAFNOSUPPORT)
        }
        _ => Err(Errno::EINVAL),
    }
}

/// With its size.
fn store(address: Option<SocketAddr>) -> (Storage, u16) {
    let (mut storage, port) =
        (Storage::new_zeroed(), address.map_or(0, |it| it.port()).to_be_bytes());
    let bytes = match address {
        None => Vec::new(),
        Some(SocketAddr::V4(it)) => {
            [(libc::AF_INET as u16).as_bytes(), &port, &it.ip().octets(), &[0; 8]].concat()
        }
        Some(SocketAddr::V6(it)) => [
            (libc::AF_INET6 as u16).as_bytes(),
            &port,
            &[0; 4],
            &it.ip().octets(),
            it.scope_id().as_bytes(),
        ]
        .concat(),
    };
    storage.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
    (storage, bytes.len() as u16)
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// A socket can be bound only to the machine's own addresses. Nothing is sent.
fn is_local(address: SocketAddr) -> bool {
    !address.ip().is_multicast() && UdpSocket::bind(with_port(address, 0)).is_ok()
}

/// The kernel counts the loopback as a wildcard, and a wildcard's conflicts have their own error.
fn conflict(address: SocketAddr) -> Errno {
    let is_any = address.ip().is_unspecified() || address.ip().is_loopback();
    if is_any { Errno::EADDRNOTAVAIL } else { Errno::EADDRINUSE }
}

impl Id {
    /// Whether what is sent to this address may be for it, whatever the port.
    pub(super) fn covers(&self, other: IpAddr) -> bool {
        self.source.map(|it| it.ip()).is_some_and(|own| {
            let is_alike = own.is_ipv4() == other.is_ipv4() || own.is_ipv6() && !self.is_v6_only;
            own == other || own.is_unspecified() && is_alike
        })
    }

    pub(super) fn port(&self) -> u16 {
        self.source.map_or(0, |it| it.port())
    }

    pub(super) fn has_device(&self) -> bool {
        self.destination.is_some() || self.source.is_some_and(|it| !it.ip().is_unspecified())
    }
}

impl Manager {
    /// Whether another id keeps this one from having its address.
    fn is_taken(&self, number: u32, id: &Id) -> bool {
        let meets = |a: &Id, b: &Id| b.source.is_some_and(|it| a.covers(it.ip()));
        self.ids.iter().filter(|it| *it.0 != number && it.1.owns_port).any(|(_, other)| {
            (other.space, other.port()) == (id.space, id.port())
                && !(id.reuses && other.reuses)
                && (meets(id, other) || meets(other, id))
        })
    }

    fn take_address(&mut self, number: u32, address: SocketAddr) -> Result<()> {
        if !is_local(address) {
            return Err(if address.is_ipv4() { Errno::EADDRNOTAVAIL } else { Errno::ENODEV });
        }
        let old = &self.ids[&number];
        let with =
            |port, reuses| Id { source: Some(with_port(address, port)), reuses, ..old.clone() };
        let port = match address.port() {
            0 => {
                let first = fastrand::usize(..EPHEMERAL.len());
                let mut ports = EPHEMERAL.cycle().skip(first).take(EPHEMERAL.len());
                ports
                    .find(|&port| !self.is_taken(number, &with(port, false)))
                    .ok_or(Errno::EADDRNOTAVAIL)?
            }
            port if self.is_taken(number, &with(port, old.reuses)) => {
                return Err(conflict(address));
            }
            port => port,
        };
        self.ids
            .insert(number, Id { state: State::Bound, owns_port: true, ..with(port, old.reuses) });
        Ok(())
    }

    pub(super) fn bind(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_bind { id: number, addr, .. } = command.read();
        let id = self.id_in(command, number, &[State::Idle])?;
        // By binding to any GID, rdma-core finds out that the kernel has this command.
        if family(&addr) == libc::AF_IB && addr[1..3] == [0, 0] {
            id.state = State::Bound;
            return Ok(());
        }
        self.take_address(number, parse(&addr)?)
    }

    pub(super) fn listen(&mut self, command: &Command<'_>) -> Result<()> {
        // A request beyond the backlog would only be sent again until there is room.
        let rdma_ucm_listen { id: number, .. } = command.read();
        if self.id_in(command, number, &[State::Idle, State::Bound])?.source.is_none() {
            self.take_address(number, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = Id { reuses: false, state: State::Listening, ..self.ids[&number].clone() };
        if self.is_taken(number, &id) {
            return Err(id.source.map_or(Errno::EINVAL, conflict));
        }
        self.ids.insert(number, id);
        Ok(())
    }

    pub(super) fn resolve_address(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_resolve_addr { id: number, src_size, src_addr, dst_addr, .. } = command.read();
        let mut to = parse(&dst_addr)?;
        let (any, loopback): (IpAddr, IpAddr) = match to {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        if self.id_in(command, number, &[State::Idle, State::Bound])?.source.is_none() {
            let has_source = src_size != 0 && family(&src_addr) != libc::AF_UNSPEC;
            self.take_address(
                number,
                if has_source { parse(&src_addr)? } else { (any, 0).into() },
            )?;
        }
        let id = self.id(command, number)?;
        let from = id.source.filter(|from| from.is_ipv4() == to.is_ipv4()).ok_or(Errno::EINVAL)?;
        if to.ip() == any {
            to.set_ip(loopback);
        }
        if !is_local(to) && !to.ip().is_multicast() {
            self.raise(number, RDMA_CM_EVENT_ADDR_ERROR, -libc::ETIMEDOUT, &[]);
            return Ok(());
        }
        if from.ip() == any && !to.ip().is_multicast() {
            id.source = Some(with_port(to, from.port()));
        }
        (id.destination, id.state) = (Some(to), State::AddressResolved);
        self.raise(number, RDMA_CM_EVENT_ADDR_RESOLVED, 0, &[]);
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, command: &Command<'_>, number: u32) -> Result<()> {
        self.id_in(command, number, &[State::AddressResolved])?.state = State::RouteResolved;
        self.raise(number, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, &[]);
        Ok(())
    }

    /// The way from the port to itself. RoCE has no LIDs, and its second GID is of version 2.
    pub(super) fn route(&self) -> ib_uverbs_ah_attr {
        let mut route = ib_uverbs_ah_attr { dlid: self.lid, port_num: 1, ..Default::default() };
        if self.lid == 0 {
            (route.is_global, route.grh.dgid) = (1, self.gid);
            (route.grh.sgid_index, route.grh.hop_limit) = (1, 64);
        }
        route
    }

    fn path(&self, id: &Id) -> ibv_path_data {
        const PRIMARY_BOTH_WAYS: u32 = 0b10_1011;
        const EXACTLY: u8 = 2 << 6;

        let (gid, lid) = (ibv_gid { raw: self.gid }, self.lid.to_be());
        let port = id.destination.map_or(0, |it| it.port());
        let path = ibv_path_record {
            service_id: (u64::from(id.space) << 16 | u64::from(port)).to_be(),
            dgid: gid,
            sgid: gid,
            dlid: lid,
            slid: lid,
            flowlabel_hoplimit: u32::from(self.route().grh.hop_limit).to_be(),
            reversible_numpath: 0x81,
            pkey: PKEY,
            mtu: EXACTLY | id.mtu.unwrap_or(IBV_MTU_4096.0 as u8),
            rate: EXACTLY | 16,
            packetlifetime: EXACTLY | 18,
            ..Default::default()
        };
        ibv_path_data { flags: PRIMARY_BOTH_WAYS, reserved: 0, path }
    }

    pub(super) fn query(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_query { response, id: number, option } = command.read();
        let id = self.id(command, number)?.clone();
        let as_gid = |is_known: bool| {
            let gid: [u64; 2] =
                zerocopy::transmute!(self.gid.map(|byte| byte * u8::from(is_known)));
            let mut storage = Storage::new_zeroed();
            storage[..3].copy_from_slice(&[
                libc::AF_IB as u64 | u64::from(PKEY) << 16,
                gid[0],
                gid[1],
            ]);
            (storage, size_of::<sockaddr_ib>() as u16)
        };
        let [(src_addr, src_size), (dst_addr, dst_size)] = match option {
            RDMA_USER_CM_QUERY_ADDR => [id.source, id.destination].map(store),
            RDMA_USER_CM_QUERY_GID => [id.has_device(), id.destination.is_some()].map(as_gid),
            RDMA_USER_CM_QUERY_PATH => {
                let count = u64::from(id.state >= State::RouteResolved);
                return command
                    .answer(response, &[count.as_bytes(), self.path(&id).as_bytes()].concat()[..]);
            }
            _ => return Err(Errno::ENOSYS),
        };
        let (node_guid, port_num, pkey) =
            if id.has_device() { (self.guid, 1, PKEY) } else { (0, 0, 0) };
        // Without netlink, libraries know a device only by its GUID.
        let ibdev_index = u32::MAX;
        let answer = rdma_ucm_query_addr_resp {
            node_guid,
            port_num,
            pkey,
            src_size,
            dst_size,
            src_addr,
            dst_addr,
            ibdev_index,
            ..Default::default()
        };
        command.answer(response, &answer)
    }

    pub(super) fn join(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_join_mcast { response, uid, id: number, addr, .. } = command.read();
        let id = self.id_in(command, number, &[State::Bound, State::AddressResolved])?;
        if id.kind != IBV_QPT_UD || id.source.is_none() {
            return Err(Errno::EINVAL);
        }
        let (prefix, bits) = match parse(&addr)?.ip() {
            IpAddr::V4(ip) => (0xff12_4001_ffff, u128::from(ip.to_bits() & 0xfff_ffff)),
            IpAddr::V6(ip) => (0xff12_6001_ffff, ip.to_bits() & ((1 << 80) - 1)),
        };
        let mut ah_attr = self.route();
        (ah_attr.is_global, ah_attr.grh.dgid) = (1, u128::to_be_bytes(prefix << 80 | bits));
        ah_attr.dlid = if self.lid == 0 { 0 } else { 0xc000 };
        let param = rdma_ucm_ud_param {
            qp_num: 0xff_ffff,
            qkey: RDMA_UDP_QKEY,
            ah_attr,
            ..Default::default()
        };
        let (group, mut event) = (
            self.next_number(),
            self.event(number, RDMA_CM_EVENT_MULTICAST_JOIN, 0, param.as_bytes()),
        );
        command.answer(response, &group)?;
        self.groups.insert(group, Group { id: number, reported: 0 });
        (event.body.uid, event.body.id) = (uid, group);
        self.post(Event { group: Some(group), ..event });
        Ok(())
    }

    pub(super) fn leave(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_destroy_id { response, id: number, .. } = command.read();
        let group = self.groups.remove(&number).ok_or(Errno::ENOENT)?;
        self.channels
            .get_mut(&command.channel)
            .map(|it| it.withdraw(|it| it.group == Some(number)));
        command.answer(response, &group.reported)
    }
}
