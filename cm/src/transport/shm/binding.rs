//! What an id is bound to, and when two bindings conflict. Nothing here does I/O.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use super::folder::ProcessId;
use crate::{Address, transport::Handle};

/// The addresses that a binding covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    One(IpAddr),
    AnyIpv4,
    AnyIpv6,
    AnyIp,
    Gid(Ipv6Addr),
    AnyGid,
}

const NAMED: [(Scope, &str); 4] = [
    (Scope::AnyIpv4, "any4"),
    (Scope::AnyIpv6, "any6"),
    (Scope::AnyIp, "any"),
    (Scope::AnyGid, "anygid"),
];

impl Scope {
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
            Address::Ib(ib) => Self::Gid(ib.sib_addr.into()),
            Address::Ip(ip) => Self::One(ip.ip().to_canonical()),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        use Scope::*;
        self == other
            || matches!(
                (self, other),
                (AnyIp, One(_) | AnyIpv4 | AnyIpv6)
                    | (AnyIpv4, One(IpAddr::V4(_)))
                    | (AnyIpv6, One(IpAddr::V6(_)))
                    | (AnyGid, Gid(_))
            )
    }

    pub fn is_wildcard(self) -> bool {
        !matches!(self, Self::One(_) | Self::Gid(_))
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
    /// The hosts of one namespace share a port's folder, so that their ephemeral ports differ.
    pub host: u64,
    /// The number of the one port that the id can use, or 0.
    pub pinned: u16,
    pub mode: Mode,
    pub scope: Scope,
}

impl Binding {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.process, self.id) != (other.process, other.id)
            && self.host == other.host
            && (self.mode, other.mode) != (Mode::Shared, Mode::Shared)
            && (self.scope.covers(other.scope) || other.scope.covers(self.scope))
    }

    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.splitn(6, '-');
        let (process, id) = (ProcessId::parse(fields.next()?)?, fields.next()?.parse().ok()?);
        let (host, pinned) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let (mode, scope) = (value(&MODES, fields.next()?)?, fields.next()?);
        let scope = match scope.strip_prefix("gid") {
            Some(gid) => Scope::Gid(gid.parse().ok()?),
            None => value(&NAMED, scope).or_else(|| scope.parse().ok().map(Scope::One))?,
        };
        Some(Self { process, id, host, pinned, mode, scope })
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { process, id, host, pinned, .. } = self;
        write!(out, "{process}-{id}-{host}-{pinned}-{}-", name(&MODES, self.mode))?;
        match self.scope {
            Scope::One(ip) => ip.fmt(out),
            Scope::Gid(gid) => write!(out, "gid{gid}"),
            scope => out.write_str(name(&NAMED, scope)),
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
        let single = ["192.0.2.1", "2001:db8::1"].map(|ip| Scope::One(ip.parse().unwrap()));
        for scope in NAMED
            .map(|(scope, _)| scope)
            .into_iter()
            .chain(single)
            .chain([Scope::Gid(Ipv6Addr::LOCALHOST)])
        {
            for (mode, _) in MODES {
                let binding =
                    Binding { process: ProcessId(0xf00d), id: 7, host: 5, pinned: 2, mode, scope };
                assert_eq!(Binding::parse(&binding.to_string()), Some(binding));
            }
        }
    }
}
