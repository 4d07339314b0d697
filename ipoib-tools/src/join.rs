//! `join`: a place in one of IPoIB's groups, through the connection manager.

use std::{
    net::{IpAddr, Ipv6Addr},
    os::fd::AsFd,
    time::Duration,
};

use cm_client::Membership;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use crate::{
    Error, Result,
    configure::HEADER,
    host::{Host, Interface},
    link::{Address, Mode},
    mgid::Group,
};

/// How long the subnet's manager may take to answer.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A membership, which ends with this value or with the process.
#[derive(Debug)]
pub struct Joined {
    membership: Membership,
    /// What the subnet's manager has given it.
    pub grant: Grant,
}

/// The parameters of a group.
#[derive(Debug, Serialize)]
pub struct Grant {
    /// Its IP address.
    pub address: IpAddr,
    /// The interface whose port and partition it is on.
    pub interface: String,
    /// The device of that port.
    pub device: String,
    /// The number of that port.
    pub port: u8,
    /// Whether the membership is only to send.
    pub send_only: bool,
    /// Its GID.
    pub mgid: Ipv6Addr,
    /// Its LID.
    pub mlid: u16,
    /// Its Q_Key.
    pub qkey: u32,
    /// Its service level.
    pub sl: u8,
    /// Its MTU. The kernel does not pass on the manager's answer, so this is inferred.
    pub mtu: u32,
    /// From what: `interface` gives the least that it can be, and `port` the most.
    pub mtu_from: &'static str,
}

/// Joins on the interface that `name` names. Without one it takes the only interface that can
/// join, and among several the routing table chooses.
pub fn join(host: &Host, address: IpAddr, name: Option<&str>, send_only: bool) -> Result<Joined> {
    if !address.is_multicast() {
        return Err(Error::NotMulticast(address));
    }
    let interfaces = host.select(name)?;
    if let Some(absence) = host.absence() {
        return Err(absence);
    }
    let (mut sources, mut obstacles) = (Vec::new(), Vec::new());
    for &interface in &interfaces {
        match source(host, interface, address) {
            Ok(source) => sources.push(source),
            Err(obstacle) => obstacles.push((!interface.carrier, obstacle)),
        }
    }
    // The members of a bond have the same one.
    sources.dedup();
    if sources.is_empty()
        && let Some((_, nearest)) = obstacles.into_iter().min_by_key(|&(is_down, _)| is_down)
    {
        return Err(nearest);
    }
    let group = cm_client::Group::new(address).ipoib(true).send_only(send_only).timeout(TIMEOUT);
    let membership = match sources[..] {
        [source] => group.source(source).join_without_qp(None)?,
        _ => group.join_without_qp(None).map_err(|error| Error::NoRoute(error.to_string()))?,
    };

    let (device, mgid) = (membership.context().device().name(), <[u8; 16]>::from(membership.gid()));
    let port = host.port(device, membership.port());
    let port = port.map_err(|error| Error::NoRoute(error.to_string()))?;
    let partition = Group::of_mgid(mgid.into()).map(|group| group.partition);
    let is_used = |interface: &Interface<'_>| {
        interface.carrier
            && port.has_guid_of(*interface)
            && Some(interface.ipoib.partition()) == partition
    };
    let Some(interface) = interfaces.into_iter().find(is_used) else {
        // As for the standby member of a bond.
        return Err(Error::OtherInterface(port.to_string()));
    };
    // A group gets the MTU of the broadcast group, which limits that of datagram mode.
    let (mtu, mtu_from) = match interface.ipoib.mode {
        Mode::Datagram => {
            // Each MTU is a power of two, but for Omni-Path's largest.
            ((interface.mtu + HEADER).next_power_of_two().clamp(256, 10240), "interface")
        }
        Mode::Connected => (membership.mtu(), "port"),
    };
    let grant = Grant {
        address,
        interface: interface.name.clone(),
        device: device.to_owned(),
        port: membership.port(),
        send_only,
        mgid: mgid.into(),
        mlid: membership.lid(),
        qkey: membership.qkey(),
        sl: membership.service_level(),
        mtu,
        mtu_from,
    };
    Ok(Joined { membership, grant })
}

/// The address by which the connection manager finds `interface`, in the family of `group` if
/// there is one.
fn source(host: &Host, interface: Interface<'_>, group: IpAddr) -> Result<IpAddr> {
    if !interface.carrier {
        return Err(Error::NotRunning(interface.name.clone()));
    }
    let is_usable = |address: &&Address| !address.is_link_local() && !address.tentative;
    let addresses = host.addresses_over(interface.link).filter(is_usable).map(|address| address.ip);
    let best = addresses.min_by_key(|ip| ip.is_ipv4() != group.is_ipv4());
    best.ok_or_else(|| Error::NoAddress(interface.name.clone()))
}

impl Joined {
    /// Waits until the membership is lost, and says why it was.
    pub fn hold(self) -> Error {
        loop {
            let mut news = [PollFd::new(self.membership.as_fd(), PollFlags::POLLIN)];
            if let Err(errno) = poll(&mut news, PollTimeout::NONE) {
                return Error::of("wait for news of the group")(errno);
            }
            if let Err(lost) = self.membership.check() {
                return lost.into();
            }
        }
    }
}
