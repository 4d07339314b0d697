//! One reading of this machine's interfaces and RDMA ports, and how they belong together.

use std::{fmt, iter, net::IpAddr, ops::Deref, path::Path};

use libibverbs_rs::{self as verbs, Context, Discovery, LinkLayer, Transport};

use crate::{
    Error, Result,
    link::{Address, Ipoib, Link, Parent, Rtnetlink},
    partition::other_spelling,
};

/// The interfaces of this network namespace, and the RDMA ports.
#[derive(Debug)]
pub struct Host {
    pub(crate) links: Vec<Link>,
    pub(crate) addresses: Vec<Address>,
    pub(crate) ports: Vec<Port>,
    /// The names of the devices that could not be asked, and why.
    unusable: Vec<(String, String)>,
}

/// A port of an RDMA device, of any link layer.
#[derive(Debug)]
pub(crate) struct Port {
    pub context: Context,
    pub view: verbs::Port,
}

/// An IPoIB interface.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interface<'a> {
    pub link: &'a Link,
    pub ipoib: &'a Ipoib,
}

impl Host {
    /// Reads everything. A device that cannot be opened hides no other, and no interface.
    pub fn read() -> Result<Self> {
        let mut netlink = Rtnetlink::open()?;
        let (links, addresses) = (netlink.links()?, netlink.addresses()?);
        let mut host = Self { links, addresses, ports: Vec::new(), unusable: Vec::new() };
        let scan = Discovery::new().shm(false).scan()?;
        for device in scan.unusable() {
            host.unusable.push((device.name().to_owned(), device.reason().to_string()));
        }
        for device in scan.devices() {
            match device.open().and_then(|context| Port::all_of(&context)) {
                Ok(ports) => host.ports.extend(ports),
                Err(error) => host.unusable.push((device.name().to_owned(), error.to_string())),
            }
        }
        Ok(host)
    }

    /// Why each device that is left out could not be asked.
    pub fn unusable(&self) -> impl Iterator<Item = Error> {
        self.unusable.iter().cloned().map(|(device, reason)| Error::Unusable { device, reason })
    }

    /// Why there is no IPoIB interface, if there is none.
    pub fn absence(&self) -> Option<Error> {
        if self.interfaces().next().is_some() {
            return None;
        }
        let may_have_infiniband =
            !self.unusable.is_empty() || self.ports.iter().any(Port::is_infiniband);
        Some(match self.ports.first() {
            _ if may_have_infiniband && is_module_loaded() => Error::NoInterfaces,
            _ if may_have_infiniband => Error::ModuleMissing,
            Some(port) => port.refuse(format!("this machine has no InfiniBand port: {port} is")),
            None => Error::NoInfiniBand,
        })
    }

    /// Every IPoIB interface, with children after their parent.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = Interface<'_>> {
        let mut all: Vec<_> = self.links.iter().filter_map(Interface::of).collect();
        all.sort_by_key(|interface| match interface.ipoib.parent {
            Parent::Index(parent) => (parent, true),
            _ => (interface.index, false),
        });
        all.into_iter()
    }

    /// The IPoIB interface with this name, or with the other spelling of the P_Key in it.
    pub(crate) fn interface(&self, name: &str) -> Result<Interface<'_>> {
        if let Some(link) = self.named(name) {
            return Interface::of(link).ok_or_else(|| self.explain_other(link));
        }
        let respelt = other_spelling(name).and_then(|(partition, name)| {
            Interface::of(self.named(&name)?).filter(|found| found.ipoib.partition() == partition)
        });
        respelt.ok_or_else(|| self.explain_missing(name))
    }

    /// The one interface that `name` names, or all.
    pub(crate) fn select(&self, name: Option<&str>) -> Result<Vec<Interface<'_>>> {
        match name {
            Some(name) => Ok(vec![self.interface(name)?]),
            None => Ok(self.interfaces().collect()),
        }
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub(crate) fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub(crate) fn parent(&self, child: Interface<'_>) -> Option<Interface<'_>> {
        let Parent::Index(parent) = child.ipoib.parent else { return None };
        Interface::of(self.link(parent)?)
    }

    /// `link`, its master, that one's master, and so on.
    pub(crate) fn stack<'a>(&'a self, link: &'a Link) -> impl Iterator<Item = &'a Link> {
        iter::successors(Some(link), |link| self.link(link.master?))
    }

    /// The IP addresses of `link` and of what is above it.
    pub(crate) fn addresses_over<'a>(
        &'a self,
        link: &'a Link,
    ) -> impl Iterator<Item = &'a Address> {
        let own =
            |link: &'a Link| self.addresses.iter().filter(|address| address.link == link.index);
        self.stack(link).flat_map(own)
    }

    /// The interfaces that have `ip` in use.
    pub(crate) fn holders(&self, ip: IpAddr) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(move |link| {
            let mut addresses = self.addresses.iter();
            addresses.any(|held| held.link == link.index && held.ip == ip && !held.tentative)
        })
    }

    /// The port that has an interface's GUID. A child is on its parent's, whatever its own GUID.
    pub(crate) fn port_of(&self, interface: Interface<'_>) -> Option<&Port> {
        let interface = self.parent(interface).unwrap_or(interface);
        self.ports.iter().find(|port| port.has_guid_of(interface))
    }

    /// An InfiniBand port, by the name of its device and its number.
    pub(crate) fn port(&self, device: &str, number: u8) -> Result<&Port> {
        let mut ports = self.ports.iter().filter(|port| port.device() == device).peekable();
        let Some(count) = ports.peek().map(|port| port.context.port_count()) else {
            return Err(match self.unusable.iter().find(|(name, _)| name == device).cloned() {
                Some((device, reason)) => Error::Unusable { device, reason },
                None => Error::NoSuchDevice(device.to_owned()),
            });
        };
        match ports.find(|port| port.view.number() == number) {
            Some(port) if port.is_infiniband() => Ok(port),
            Some(port) => Err(port.refuse(format!("{port} is"))),
            None => Err(Error::NoSuchPort { device: device.to_owned(), port: number, count }),
        }
    }

    /// What an interface is, that is not IPoIB's.
    fn explain_other(&self, link: &Link) -> Error {
        let name = link.name.clone();
        let members = names(self.interfaces().filter(|member| member.master == Some(link.index)));
        let carries = |port: &&Port| {
            port.view.gids().iter().any(|entry| entry.netdev_index() == Some(link.index))
        };
        match (self.ports.iter().find(carries), link.kind.clone()) {
            (_, Some(kind)) if !members.is_empty() => Error::Upper { name, kind, members },
            (Some(port), _) => port.refuse(format!("{name} belongs to {port}, and that is")),
            _ => Error::NotIpoib(name),
        }
    }

    /// What a name may mean, that no interface has.
    fn explain_missing(&self, name: &str) -> Error {
        let ports: Vec<_> = self.ports.iter().filter(|port| port.device() == name).collect();
        let on_device = |interface: &Interface<'_>| {
            self.port_of(*interface).is_some_and(|port| port.device() == name)
        };
        let interfaces = names(self.interfaces().filter(on_device));
        match ports.first() {
            Some(port) if !ports.iter().any(|port| port.is_infiniband()) => {
                port.refuse(format!("{name} is"))
            }
            _ if !interfaces.is_empty() => {
                Error::DeviceForInterface { name: name.to_owned(), interfaces }
            }
            _ if self.absence().is_some() && !is_module_loaded() => Error::ModuleMissing,
            _ => Error::NoSuchInterface(name.to_owned()),
        }
    }
}

fn is_module_loaded() -> bool {
    // A driver that is built in has this folder too, since it has parameters.
    Path::new("/sys/module/ib_ipoib").exists()
}

fn names<'a>(interfaces: impl Iterator<Item = Interface<'a>>) -> String {
    interfaces.map(|interface| &*interface.link.name).collect::<Vec<_>>().join(", ")
}

impl Port {
    pub fn all_of(context: &Context) -> verbs::Result<Vec<Self>> {
        let port = |number| Ok(Self { context: context.clone(), view: context.port(number)? });
        (1..=context.port_count()).map(port).collect()
    }

    pub fn device(&self) -> &str {
        self.context.device().name()
    }

    pub fn is_infiniband(&self) -> bool {
        self.view.link_layer() == LinkLayer::InfiniBand
    }

    /// Only the GUID counts, since a subnet's manager may change the prefix under an interface.
    pub fn has_guid_of(&self, interface: Interface<'_>) -> bool {
        let guid = |gid: [u8; 16]| u128::from_be_bytes(gid) as u64;
        let wanted = guid(interface.ipoib.address.gid().octets());
        self.is_infiniband()
            && self.view.gids().iter().any(|entry| guid(entry.gid().into()) == wanted)
    }

    /// Why this port, which is not InfiniBand, has no IPoIB. `subject` ends before its protocol.
    pub fn refuse(&self, subject: String) -> Error {
        if self.view.link_layer() != LinkLayer::Ethernet {
            return Error::VendorLink { subject };
        }
        let is_iwarp = self.context.device().transport() == Transport::Iwarp;
        Error::Ethernet { subject, protocol: if is_iwarp { "iWARP" } else { "RoCE" } }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device(), self.view.number())
    }
}

impl<'a> Interface<'a> {
    pub fn of(link: &'a Link) -> Option<Self> {
        Some(Self { link, ipoib: link.ipoib.as_ref()? })
    }
}

impl Deref for Interface<'_> {
    type Target = Link;

    fn deref(&self) -> &Link {
        self.link
    }
}
