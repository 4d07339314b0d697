//! `list`: all that there is to say of an interface.

use std::net::{IpAddr, Ipv6Addr};

use libibverbs_rs::PKey;
use serde::Serialize;

use crate::{
    Result,
    hardware::HardwareAddress,
    host::{Host, Interface},
    link::Mode,
    partition::{Membership, Partition},
};

/// An IPoIB interface. What needs its port is `None` if no usable port has its GUID.
#[derive(Debug, Serialize)]
pub struct Description {
    /// Its name.
    pub name: String,
    /// Its RDMA device.
    pub device: Option<String>,
    /// The number of its port.
    pub port: Option<u8>,
    /// The interface that it is a child of, if that is in this network namespace.
    pub parent: Option<String>,
    /// The bond, team or VRF that it is in.
    pub master: Option<String>,
    /// Its P_Key as the driver has it, always with the full member's bit.
    pub pkey: String,
    /// That key's partition.
    pub partition: Partition,
    /// What the port's table says of that partition.
    pub membership: Option<Membership>,
    /// Where it says so.
    pub pkey_index: Option<u16>,
    /// Its mode.
    pub mode: Mode,
    /// Its MTU.
    pub mtu: u32,
    /// Whether it leaves alone the groups that user space has joined.
    pub umcast: bool,
    /// Whether it has been set up.
    pub up: bool,
    /// Whether it has joined its broadcast group.
    pub carrier: bool,
    /// Its hardware address.
    pub address: HardwareAddress,
    /// The QP number in that address.
    pub qpn: u32,
    /// The GID in that address.
    pub gid: Ipv6Addr,
    /// The hardware address of its broadcast group.
    pub broadcast: HardwareAddress,
    /// Its own IP addresses.
    pub ip_addresses: Vec<IpAddr>,
}

/// Describes the interface that `name` names, or all.
pub fn list(host: &Host, name: Option<&str>) -> Result<Vec<Description>> {
    Ok(host.select(name)?.into_iter().map(|interface| describe(host, interface)).collect())
}

pub(crate) fn describe(host: &Host, interface: Interface<'_>) -> Description {
    let Interface { link, ipoib } = interface;
    let port = host.port_of(interface);
    let entry = port.map(|port| ipoib.partition().on(&port.view));
    let addresses = host.addresses.iter().filter(|address| address.link == link.index);
    Description {
        name: link.name.clone(),
        device: port.map(|port| port.device().to_owned()),
        port: port.map(|port| port.view.number()),
        parent: host.parent(interface).map(|parent| parent.name.clone()),
        master: host.stack(link).nth(1).map(|master| master.name.clone()),
        pkey: PKey::from(ipoib.pkey).to_string(),
        partition: ipoib.partition(),
        membership: entry.map(|entry| entry.map_or(Membership::None, |(_, membership)| membership)),
        pkey_index: entry.flatten().map(|(index, _)| index),
        mode: ipoib.mode,
        mtu: link.mtu,
        umcast: ipoib.umcast,
        up: link.up,
        carrier: link.carrier,
        address: ipoib.address,
        qpn: ipoib.address.qpn(),
        gid: ipoib.address.gid(),
        broadcast: ipoib.broadcast,
        ip_addresses: addresses.map(|address| address.ip).collect(),
    }
}
