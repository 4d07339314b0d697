//! A port's state, and whether its tables have entries that a QP can use.

use std::net::IpAddr;

use libibverbs_rs::{Device, GidEntry, GidFilter, GidKind, LinkLayer, Port, PortState, Transport};

use super::report::{Check, Finding, Report};

/// Returns whether a program can use the port.
pub fn examine(device: &Device, port: &Port, report: &mut Report) -> bool {
    let check = |name| Check::new(name).device(device.name()).port(port.number());
    let link = match port.link_layer() {
        _ if device.fabric_path().is_some() => Link::Shm,
        LinkLayer::Ethernet => {
            Link::Ethernet(port.gids().iter().find_map(GidEntry::netdev).unwrap_or("INTERFACE"))
        }
        LinkLayer::InfiniBand => Link::InfiniBand,
        _ => Link::Vendor,
    };
    if !report.passes(state(check("port"), port, link)) {
        return false;
    }
    // iWARP connects by IP address, and uses neither table.
    if device.transport() == Transport::Iwarp {
        return true;
    }
    let has_gid = report.passes(gid(check("gid"), port, link));
    let has_pkey = matches!(link, Link::Ethernet(_) | Link::Vendor)
        || report.passes(pkey(check("pkey"), port, link));
    has_gid && has_pkey
}

/// What configures a port, and so where its faults are mended.
#[derive(Clone, Copy)]
enum Link<'a> {
    InfiniBand,
    /// With the name of its network interface.
    Ethernet(&'a str),
    /// A vendor's own, such as EFA's, which has no cable to check and no subnet manager.
    Vendor,
    Shm,
}

const ASK_THE_DRIVER: &str = "read `dmesg` for what its driver says";

fn state(check: Check, port: &Port, link: Link) -> Finding {
    let fix = match (port.state(), link) {
        (PortState::Active, _) => return check.ok(format!("active, with MTU {}", port.mtu())),
        (_, Link::Shm) => "`ibvrs fault port-up`".to_owned(),
        (_, Link::Ethernet(name)) => format!("`ip link set {name} up`, and check the cable"),
        (_, Link::Vendor) => ASK_THE_DRIVER.to_owned(),
        (PortState::Down, _) => "check the cable, and that the switch's port is enabled".to_owned(),
        _ => "start a subnet manager, such as opensm, on one host or switch".to_owned(),
    };
    check.error(format!("its state is {}, not active", port.state()), fix)
}

fn gid(check: Check, port: &Port, link: Link) -> Finding {
    let fix = match link {
        Link::Shm => "`ibvrs fault gid 0 fe80::1`".to_owned(),
        Link::Ethernet(name) => format!("`ip address add ADDRESS/PREFIX dev {name}`"),
        Link::Vendor => ASK_THE_DRIVER.to_owned(),
        Link::InfiniBand => "have the subnet manager, or the hypervisor, give it a GUID".to_owned(),
    };
    let Some(entry) = port.routable_gid(&GidFilter::new()) else {
        return check.error("its GID table is empty", fix);
    };
    let (index, gid, kind) = (entry.index(), entry.gid(), entry.kind());
    let is_link_local = match IpAddr::from(gid) {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let choice = format!("use index {index}: {gid} ({kind})");
    if is_link_local && kind != GidKind::InfiniBand {
        return check.warning(format!("{choice}, which is link-local and passes no router"), fix);
    }
    check.ok(choice)
}

fn pkey(check: Check, port: &Port, link: Link) -> Finding {
    let fix = match link {
        Link::Shm => "`ibvrs fault pkey 0 0xffff`",
        _ => "add the port to a partition, as in opensm's partitions.conf",
    };
    match port.pkeys().iter().enumerate().find(|(_, key)| key.partition() != 0) {
        Some((index, key)) => check.ok(format!("index {index} is {key}")),
        None => check.error("it is in no partition", fix),
    }
}
