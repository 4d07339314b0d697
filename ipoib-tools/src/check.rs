//! `check`: why a link does not work, and what to do about it.

use ibvrs_devices::is_omni_path;
use libibverbs_rs::PortState;
use serde::Serialize;

use crate::{
    Error, Result,
    configure::HEADER,
    groups::{Entry, groups},
    host::{Host, Interface, Port},
    link::{Address, Link, Mode},
    partition::Membership,
};

/// Something that is wrong.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// Its kind.
    pub kind: Kind,
    /// The interfaces that suffer from it.
    pub interfaces: Vec<String>,
    /// What is wrong.
    pub cause: String,
    /// What to do.
    pub fix: String,
}

/// The kinds of finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "docs/ipoib.md has the table")]
pub enum Kind {
    ModuleMissing,
    NoInterface,
    PortUnknown,
    PortDown,
    NoSubnetManager,
    PkeyMissing,
    LimitedMembership,
    GroupPkey,
    MtuTooLarge,
    DuplicateAddress,
    InterfaceDown,
    NoCarrier,
}

serde_plain::derive_display_from_serialize!(Kind);

/// What `check` reports.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The interfaces that were looked at.
    pub checked: Vec<String>,
    /// What is wrong. A cause that several interfaces share stands once.
    pub findings: Vec<Finding>,
}

/// Examines the interface that `name` names, or all.
pub fn check(host: &Host, name: Option<&str>) -> Result<Report> {
    let interfaces = host.select(name)?;
    let checked = interfaces.iter().map(|interface| interface.name.clone()).collect();
    let mut findings = Vec::from_iter(host.absence().map(absence));
    let groups = groups(host, name)?;
    for interface in interfaces {
        for found in examine(host, interface, &groups, name.is_some()) {
            let known = findings.iter().position(|known| known.cause == found.cause);
            let at = known.unwrap_or_else(|| {
                findings.push(found);
                findings.len() - 1
            });
            findings[at].interfaces.push(interface.name.clone());
        }
    }
    Ok(Report { checked, findings })
}

impl Kind {
    fn finding(self, cause: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { kind: self, interfaces: Vec::new(), cause: cause.into(), fix: fix.into() }
    }
}

fn absence(why: Error) -> Finding {
    match why {
        Error::ModuleMissing => Kind::ModuleMissing
            .finding("the kernel module ib_ipoib is not loaded", "run `modprobe ib_ipoib`"),
        why => {
            Kind::NoInterface.finding(why.to_string(), "`ibvrs doctor` examines the RDMA devices")
        }
    }
}

fn examine(host: &Host, interface: Interface<'_>, groups: &[Entry], named: bool) -> Vec<Finding> {
    let (name, port) = (&interface.name, host.port_of(interface));
    let mut findings = Vec::new();
    match port {
        None => findings.push(unknown_port(host, interface)),
        // Until a manager has filled the P_Key table, it says nothing.
        Some(port) => findings.extend(port_state(port).or_else(|| membership(port, interface))),
    }
    // What has been found so far, but for a limited membership, explains a missing carrier.
    let unexplained = findings.iter().all(|finding| finding.kind == Kind::LimitedMembership);
    if interface.up && !interface.carrier && unexplained {
        let group = interface.ipoib.broadcast.gid();
        findings.push(Kind::NoCarrier.finding(
            format!("{name} has not been let into its broadcast group {group}"),
            "see that the subnet manager runs, and has IPoIB on for this partition (OpenSM: the flag \
             `ipoib` in partitions.conf) at an MTU and a rate that this port has",
        ));
    }
    // An interface that nobody has configured is down for good reason.
    if !interface.up && (named || host.addresses_over(&interface).next().is_some()) {
        let fix = format!("run `ip link set {name} up`");
        findings.push(Kind::InterfaceDown.finding(format!("{name} is down"), fix));
    }
    findings.extend(foreign_groups(interface, groups));
    findings.extend(mtu(host, interface, port));
    let addresses = host.addresses_over(interface.link);
    findings.extend(addresses.filter_map(|address| duplicate(host, address)));
    findings
}

fn unknown_port(host: &Host, interface: Interface<'_>) -> Finding {
    let (name, gid) = (&interface.name, interface.ipoib.address.gid());
    match host.unusable().next() {
        Some(unusable) => Kind::PortUnknown.finding(
            format!("the port of {name} cannot be examined: {unusable}"),
            "`ibvrs doctor` says how to make the device usable",
        ),
        None => Kind::PortUnknown.finding(
            format!("no port has the GUID of {name}, whose GID is {gid}"),
            format!(
                "have the subnet manager assign it, or give {name} an address with a port's GID"
            ),
        ),
    }
}

fn port_state(port: &Port) -> Option<Finding> {
    match port.view.state() {
        PortState::Down => Some(Kind::PortDown.finding(
            format!("{port} is down"),
            "check the cable, and that the switch's port is enabled",
        )),
        PortState::Active if port.view.subnet_manager_lid() != 0 => None,
        state => Some(Kind::NoSubnetManager.finding(
            format!("{port} has a link, but no subnet manager has configured it (it is {state})"),
            "start a subnet manager, such as opensm, on one host or switch of the fabric",
        )),
    }
}

fn membership(port: &Port, interface: Interface<'_>) -> Option<Finding> {
    let partition = interface.ipoib.partition();
    match partition.on(&port.view) {
        Some((_, Membership::Full)) => None,
        Some(_) => Some(Kind::LimitedMembership.finding(
            format!("{port} is a limited member of partition {partition}, and reaches full members only"),
            "unless that is meant, have the subnet manager make it a full member (OpenSM: `=full` in \
             partitions.conf)",
        )),
        None => Some(Kind::PkeyMissing.finding(
            format!("the P_Key table of {port} lacks partition {partition}"),
            "have the subnet manager add the port to that partition (OpenSM: partitions.conf)",
        )),
    }
}

/// IP maps an address to an MGID once, so a change of the interface's P_Key leaves the old ones.
fn foreign_groups(interface: Interface<'_>, groups: &[Entry]) -> Option<Finding> {
    let (name, partition) = (&interface.name, interface.ipoib.partition());
    let own = || groups.iter().filter(|entry| entry.interface == *name);
    // A stale entry does no harm once the group has a good one as well.
    let is_replaced = |stale: &Entry| {
        own().any(|entry| {
            !entry.ignored
                && entry.mgid.octets()[6..] == stale.mgid.octets()[6..]
                && entry.mgid.octets()[2] == stale.mgid.octets()[2]
        })
    };
    let is_foreign = |entry: &&Entry| entry.partition.is_some_and(|its| its != partition);
    let foreign = own().filter(is_foreign).filter(|entry| !is_replaced(entry));
    let mgids: Vec<String> = foreign.map(|entry| entry.mgid.to_string()).collect();
    (!mgids.is_empty()).then(|| {
        Kind::GroupPkey.finding(
            format!(
                "the broadcast group of {name} is in partition {partition}, so the driver does not \
                 join these groups, which have another P_Key: {}",
                mgids.join(", ")
            ),
            format!(
                "run `ip link set {name} down` and then `up`, so that IP maps its groups again; remove \
                 any that was added by hand with `ip maddr del`"
            ),
        )
    })
}

fn mtu(host: &Host, interface: Interface<'_>, port: Option<&Port>) -> Option<Finding> {
    let (name, mode) = (&interface.name, interface.ipoib.mode);
    // Until it has a carrier, an interface has the adapter's largest MTU, and then lowers it.
    if let Some(port) = port.filter(|_| mode == Mode::Datagram && interface.carrier)
        && let most = port.view.mtu() - HEADER
        && interface.mtu > most
        // Omni-Path carries more than the 4096 bytes that verbs can report, and IPoIB uses that.
        && !is_omni_path(port.context.device().name())
    {
        let mtu = interface.mtu;
        return Some(Kind::MtuTooLarge.finding(
            format!("{name} has an MTU of {mtu}, but datagram mode on {port} carries {most}"),
            format!("run `ipoibctl set {name} --mtu {most}`, or raise the fabric's MTU"),
        ));
    }
    let is_larger = |upper: &&Link| upper.mtu > interface.mtu && !upper.is_vrf();
    let Link { name: upper, mtu, .. } = host.stack(interface.link).find(is_larger)?;
    let most = interface.mtu;
    Some(Kind::MtuTooLarge.finding(
        format!("{upper} has an MTU of {mtu}, but its member {name} carries {most} in {mode} mode"),
        format!("run `ip link set {upper} mtu {most}`, or give all members the same mode and MTU"),
    ))
}

fn duplicate(host: &Host, address: &Address) -> Option<Finding> {
    let (ip, link) = (address.ip, host.link(address.link)?);
    if address.contested {
        return Some(Kind::DuplicateAddress.finding(
            format!("{} cannot use {ip}, since another host has it", link.name),
            "give one of the two another address",
        ));
    }
    // Children that share a GUID share their link-local address, and each VRF has its own.
    let vrf = |link| host.stack(link).find(|upper| upper.is_vrf()).map(|vrf| vrf.index);
    let rivals = host.holders(ip).filter(|holder| vrf(holder) == vrf(link));
    let names: Vec<&str> = rivals.map(|holder| &*holder.name).collect();
    (names.len() > 1 && !address.is_link_local()).then(|| {
        Kind::DuplicateAddress.finding(
            format!(
                "{ip} is on {}, so connections to it may reach the wrong one",
                names.join(", ")
            ),
            "remove it from all but one with `ip address del`",
        )
    })
}
