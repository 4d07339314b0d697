//! What an id is bound to, and when two bindings conflict. Nothing here does I/O.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use super::folder::ProcessId;
use crate::{Address, transport::Handle};

/// The addresses that a binding covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hosts {
    One(IpAddr),
    AnyIpv4,
    AnyIpv6,
    AnyIp,
    /// The fabric has only one.
    Gid,
    AnyGid,
}

const NAMED: [(Hosts, &str); 5] = [
    (Hosts::AnyIpv4, "any4"),
    (Hosts::AnyIpv6, "any6"),
    (Hosts::AnyIp, "any"),
    (Hosts::Gid, "gid"),
    (Hosts::AnyGid, "anygid"),
];

impl Hosts {
    /// `family_only` keeps the IPv6 wildcard from covering IPv4.
    pub fn of(address: &Address, family_only: bool) -> Self {
        match (address, address.host()) {
            (_, host) if !host.is_unspecified() => Self::exactly(address),
            (Address::Ib(_), _) => Self::AnyGid,
            (_, IpAddr::V6(Ipv6Addr::UNSPECIFIED)) if family_only => Self::AnyIpv6,
            (_, IpAddr::V6(_)) => Self::AnyIp,
            (_, IpAddr::V4(_)) => Self::AnyIpv4,
        }
    }

    pub fn exactly(address: &Address) -> Self {
        match address {
            Address::Ib(_) => Self::Gid,
            Address::Ip(ip) => Self::One(ip.ip().to_canonical()),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        use Hosts::*;
        self == other
            || matches!(
                (self, other),
                (AnyIp, One(_) | AnyIpv4 | AnyIpv6)
                    | (AnyIpv4, One(IpAddr::V4(_)))
                    | (AnyIpv6, One(IpAddr::V6(_)))
                    | (AnyGid, Gid)
            )
    }

    pub fn is_wildcard(self) -> bool {
        !matches!(self, Self::One(_) | Self::Gid)
    }
}

/// How an id has its port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// With `RDMA_OPTION_ID_REUSEADDR`.
    Shared,
    Exclusive,
    Listening,
}

const MODES: [(Mode, &str); 3] =
    [(Mode::Shared, "shared"), (Mode::Exclusive, "exclusive"), (Mode::Listening, "listening")];

/// An id's hold on some addresses of a port. Its text is the name of its entry in the port's folder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Binding {
    pub process: ProcessId,
    pub id: Handle,
    pub mode: Mode,
    pub hosts: Hosts,
}

impl Binding {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.process, self.id) != (other.process, other.id)
            && (self.mode, other.mode) != (Mode::Shared, Mode::Shared)
            && (self.hosts.covers(other.hosts) || other.hosts.covers(self.hosts))
    }

    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.splitn(4, '-');
        let (process, id) = (ProcessId::parse(fields.next()?)?, fields.next()?.parse().ok()?);
        let (mode, hosts) = (value(&MODES, fields.next()?)?, fields.next()?);
        let hosts = value(&NAMED, hosts).or_else(|| hosts.parse().ok().map(Hosts::One))?;
        Some(Self { process, id, mode, hosts })
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}-{}-", self.process, self.id, name(&MODES, self.mode))?;
        match self.hosts {
            Hosts::One(ip) => ip.fmt(out),
            hosts => out.write_str(name(&NAMED, hosts)),
        }
    }
}

fn value<T: Copy>(table: &[(T, &str)], name: &str) -> Option<T> {
    table.iter().find(|(_, known)| *known == name).map(|(value, _)| *value)
}

fn name<T: PartialEq>(table: &[(T, &'static str)], value: T) -> &'static str {
    table.iter().find(|(known, _)| *known == value).map_or("", |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_is_read_back_from_its_name() {
        let single = ["192.0.2.1", "2001:db8::1"].map(|ip| Hosts::One(ip.parse().unwrap()));
        for hosts in NAMED.map(|(hosts, _)| hosts).into_iter().chain(single) {
            for (mode, _) in MODES {
                let binding = Binding { process: ProcessId(0xf00d), id: 7, mode, hosts };
                assert_eq!(Binding::parse(&binding.to_string()), Some(binding));
            }
        }
    }
}
