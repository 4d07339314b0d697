//! `mcast`: the groups that interfaces are in.
//!
//! `/proc/net/dev_mcast` has the groups that IP wants. Only the driver's file in debugfs says which
//! of them are joined, and shows those that it has joined to send.

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, Ipv6Addr},
};

use serde::Serialize;

use crate::{
    Error, Result,
    hardware::HardwareAddress,
    host::{Host, Interface},
    mgid::Group,
    partition::Partition,
};

const DEBUGFS: &str = "/sys/kernel/debug/ipoib";

/// A group of an interface.
#[derive(Debug, Serialize)]
pub struct Entry {
    /// The interface.
    pub interface: String,
    /// The group's GID.
    pub mgid: Ipv6Addr,
    /// The same as `ip maddr` shows it.
    pub hardware_address: HardwareAddress,
    /// The partition that the MGID names, if it stands for an IP address.
    pub partition: Option<Partition>,
    /// The IP addresses that it stands for. Several of IPv6 may share one MGID.
    pub addresses: Vec<IpAddr>,
    /// Whether those are certain, as [`Group::exact`] explains.
    pub exact: bool,
    /// Whether the driver ignores it, since its P_Key or scope is not the broadcast group's.
    pub ignored: bool,
    /// Whether the subnet's manager has granted it. `None` without debugfs.
    pub joined: Option<bool>,
    /// Whether it is joined only to send. `None` without debugfs.
    pub send_only: Option<bool>,
}

/// A group in the driver's own list.
#[derive(Debug, PartialEq, Eq)]
struct Record {
    mgid: Ipv6Addr,
    complete: bool,
    send_only: bool,
}

/// The groups of the interface that `name` names, or of all.
pub fn groups(host: &Host, name: Option<&str>) -> Result<Vec<Entry>> {
    let interfaces = host.select(name)?;
    let (wanted, ipv6) = (read("/proc/net/dev_mcast")?, read("/proc/net/igmp6")?);
    let mut entries = Vec::new();
    for interface in interfaces {
        // It needs root, a mounted debugfs and CONFIG_INFINIBAND_IPOIB_DEBUG.
        let file = fs::read_to_string(format!("{DEBUGFS}/{}_mcg", interface.name));
        let records = file.ok().map(|text| parse_records(&text));

        let mut addresses = Vec::from_iter(interface.up.then_some(interface.ipoib.broadcast));
        addresses
            .extend(column(&wanted, interface.index, 4).flat_map(str::parse::<HardwareAddress>));
        addresses
            .extend(records.iter().flatten().map(|record| HardwareAddress::of_group(record.mgid)));
        let ipv6: Vec<IpAddr> = (host.stack(&interface))
            .flat_map(|link| column(&ipv6, link.index, 2))
            .filter_map(|digits| {
                Some(Ipv6Addr::from_bits(u128::from_str_radix(digits, 16).ok()?).into())
            })
            .collect();
        for (at, &address) in addresses.iter().enumerate() {
            if !addresses[..at].contains(&address) {
                entries.push(Entry::new(interface, address, &ipv6, records.as_deref()));
            }
        }
    }
    Ok(entries)
}

impl Entry {
    fn new(
        interface: Interface<'_>,
        address: HardwareAddress,
        ipv6: &[IpAddr],
        records: Option<&[Record]>,
    ) -> Self {
        let (mgid, group) = (address.gid(), Group::of_mgid(address.gid()));
        // The way back is certain for an IPv6 group that the interface is known to be in.
        let carried = |ip: &&IpAddr| group.is_some_and(|group| group.carries(**ip));
        let mut addresses: Vec<IpAddr> = ipv6.iter().filter(carried).copied().collect();
        addresses.sort_unstable();
        addresses.dedup();
        let exact = !addresses.is_empty() || group.is_some_and(|group| group.exact);
        if addresses.is_empty() {
            addresses.extend(group.map(|group| group.address));
        }
        // The driver compares all before the group but the byte that tells IPv4 from IPv6.
        let differs = |at: usize| address.0[at] != interface.ipoib.broadcast.0[at];
        let record = records.map(|records| records.iter().find(|record| record.mgid == mgid));
        Self {
            interface: interface.name.clone(),
            mgid,
            hardware_address: address,
            partition: group.map(|group| group.partition),
            addresses,
            exact,
            ignored: (0..6).chain(7..10).any(differs),
            joined: record.map(|record| record.is_some_and(|record| record.complete)),
            send_only: record.map(|record| record.is_some_and(|record| record.send_only)),
        }
    }
}

/// A file of `/proc`. That of IPv6 is missing where IPv6 is off.
fn read(path: &str) -> Result<String> {
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(cause) if cause.kind() == ErrorKind::NotFound && path.ends_with('6') => {
            Ok(String::new())
        }
        Err(cause) => Err(Error::File { path: path.to_owned(), cause }),
    }
}

/// One word of each line that starts with an interface's index.
fn column(table: &str, index: u32, at: usize) -> impl Iterator<Item = &str> {
    table.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        (words.next()?.parse() == Ok(index)).then(|| words.nth(at - 1))?
    })
}

fn parse_records(text: &str) -> Vec<Record> {
    let record = |block: &str| {
        let value =
            |key| block.lines().find_map(|line| Some(line.trim().strip_prefix(key)?.trim()));
        Some(Record {
            mgid: value("GID:")?.parse().ok()?,
            complete: value("complete:")? == "yes",
            send_only: value("send_only:")? == "yes",
        })
    };
    text.split("\n\n").filter_map(record).collect()
}
