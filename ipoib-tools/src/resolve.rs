//! `resolve`: which interface the kernel gives a connection request to.
//!
//! The rule is that of the driver's `get_net_dev_by_params`, which `rdma_cm` calls.

use std::net::{IpAddr, Ipv6Addr};

use serde::Serialize;

use crate::{
    Error, Result,
    host::{Host, Interface, Port},
    link::Link,
    partition::Partition,
};

/// What a connection request says of its destination.
#[derive(Clone, Debug)]
pub struct Request {
    /// The device that it arrives on.
    pub device: String,
    /// The number of the port.
    pub port: u8,
    /// The partition of its P_Key.
    pub partition: Partition,
    /// The GID that it is sent to. Without one, every GID matches.
    pub gid: Option<Ipv6Addr>,
    /// The IP address that it is for.
    pub ip: Option<IpAddr>,
}

/// The answer.
#[derive(Debug, Default, Serialize)]
pub struct Resolution {
    /// The interface that gets the request, if one does.
    pub interface: Option<String>,
    /// The IPoIB interface that it comes through. That is another one under a bond.
    pub through: Option<String>,
    /// The index that the port's table has for the partition.
    pub pkey_index: Option<u16>,
    /// The interfaces that match the port, that index and the GID.
    pub candidates: Vec<String>,
    /// Why it is this one, or none.
    pub reason: String,
    /// What may keep a connection from working all the same.
    pub warnings: Vec<String>,
}

/// Finds the interface that would receive `request`.
pub fn resolve(host: &Host, request: &Request) -> Result<Resolution> {
    let port = host.port(&request.device, request.port)?;
    if let Some(absence @ Error::ModuleMissing) = host.absence() {
        return Err(absence);
    }
    let Some((index, _)) = request.partition.on(&port.view) else {
        let reason = format!("the P_Key table of {port} lacks partition {}", request.partition);
        return Ok(Resolution { reason, ..Default::default() });
    };
    let (candidates, others): (Vec<_>, Vec<_>) = (host.interfaces())
        .filter(|&interface| host.port_of(interface).is_some_and(|its| std::ptr::eq(its, port)))
        .filter(|interface| request.gid.is_none_or(|gid| gid == interface.ipoib.address.gid()))
        .partition(|interface| interface.ipoib.partition() == request.partition);

    let (found, reason) = choose(host, request, &candidates);
    let mut warnings = Vec::new();
    if let Some(ip) = request.ip {
        warnings.extend(address_warning(host, ip, found.map(|(_, receiver)| receiver)));
    }
    for down in candidates.iter().filter(|candidate| !candidate.up) {
        let name = &down.name;
        warnings.push(format!("{name} is down; the kernel matches it only if it has ever been up"));
    }
    if index == 0 {
        warnings.extend(others.iter().filter_map(|&other| index_warning(port, other)));
    }
    Ok(Resolution {
        interface: found.map(|(_, receiver)| receiver.name.clone()),
        through: found.map(|(through, _)| through.name.clone()),
        pkey_index: Some(index),
        candidates: candidates.iter().map(|candidate| candidate.name.clone()).collect(),
        reason,
        warnings,
    })
}

/// The candidate that wins and the interface that receives for it, and why.
fn choose<'a>(
    host: &'a Host,
    request: &Request,
    candidates: &[Interface<'a>],
) -> (Option<(&'a Link, &'a Link)>, String) {
    let keys = if request.gid.is_some() { "port, P_Key and GID" } else { "port and P_Key" };
    match (candidates, request.ip) {
        ([], _) => (None, format!("no interface matches the {keys}")),
        ([only], _) => {
            let master = host.stack(only.link).nth(1).filter(|master| !master.is_vrf());
            let reason = format!("only {} matches the {keys}", only.name);
            (Some((only.link, master.unwrap_or(only.link))), reason)
        }
        (_, None) => (None, format!("several interfaces match the {keys}; give --ip to choose")),
        (_, Some(ip)) => {
            let has_ip = |link: &&Link| host.holders(ip).any(|holder| holder.index == link.index);
            let found = (candidates.iter()).find_map(|candidate| {
                Some((candidate.link, host.stack(candidate.link).find(has_ip)?))
            });
            let holder = found.map_or("none", |(_, holder)| &holder.name);
            (found, format!("several interfaces match the {keys}, and {holder} has {ip}"))
        }
    }
}

fn address_warning(host: &Host, ip: IpAddr, receiver: Option<&Link>) -> Option<String> {
    let holders: Vec<&str> = host.holders(ip).map(|holder| &*holder.name).collect();
    match receiver {
        _ if holders.len() > 1 => {
            Some(format!("duplicate address: {ip} is on {}", holders.join(", ")))
        }
        Some(receiver) if !host.addresses_over(receiver).any(|address| address.ip == ip) => Some(
            format!("{} does not have {ip}, so a listener may refuse the request", receiver.name),
        ),
        _ => None,
    }
}

/// An interface learns its P_Key's index as it comes up, and has index 0 until then.
fn index_warning(port: &Port, other: Interface<'_>) -> Option<String> {
    let knows_index = other.up && other.ipoib.partition().on(&port.view).is_some();
    (!knows_index).then(|| {
        let name = &other.name;
        format!(
            "{name} matches too if it has never been up with its P_Key; the IP address then decides"
        )
    })
}
