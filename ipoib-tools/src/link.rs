//! Network interfaces and their IP addresses, read and changed over rtnetlink.

use std::net::IpAddr;

use ibvrs_uverbs::netlink::{Attributes, Netlink};
use libc::*;
use nix::{errno::Errno, sys::socket::SockProtocol};
use serde::Serialize;

use crate::{Error, Result, hardware::HardwareAddress, partition::Partition};

// From <linux/if_link.h>. Each value is a `u16`.
const IFLA_IPOIB_PKEY: u16 = 1;
const IFLA_IPOIB_MODE: u16 = 2;
const IFLA_IPOIB_UMCAST: u16 = 3;

const KIND: &str = "ipoib";
/// The sizes of `struct ifinfomsg` and `struct ifaddrmsg`. Both have the index at byte 4.
const LINK_HEAD: usize = 16;
const ADDRESS_HEAD: usize = 8;

/// How an interface sends to a single peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Over one UD QP, with the fabric's MTU
    Datagram = 0,
    /// Over an RC QP for each peer, with an MTU of up to 65520
    Connected = 1,
}

serde_plain::derive_display_from_serialize!(Mode);

/// A network interface of any kind.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `ipoib`, `bond` or `vrf`.
    pub kind: Option<String>,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// The index of the bond, team or VRF that it is in.
    pub master: Option<u32>,
    pub ipoib: Option<Ipoib>,
}

/// What only an IPoIB interface has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ipoib {
    pub parent: Parent,
    /// With the full member's bit, which the driver always sets.
    pub pkey: u16,
    pub mode: Mode,
    pub umcast: bool,
    pub address: HardwareAddress,
    pub broadcast: HardwareAddress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parent {
    /// It is the interface of a port.
    None,
    Index(u32),
    InAnotherNamespace,
}

/// An IP address of the interface with the index `link`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub link: u32,
    pub ip: IpAddr,
    /// It is not in use, since IPv6 has not found it unique yet.
    pub tentative: bool,
    /// IPv6 has found it on another host.
    pub contested: bool,
}

impl Ipoib {
    pub fn partition(&self) -> Partition {
        Partition::of(self.pkey)
    }
}

impl Link {
    /// Reads the body of an `RTM_NEWLINK` or `RTM_DELLINK`.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let attributes = Attributes(body.get(LINK_HEAD..)?);
        let info = Attributes(attributes.bytes(IFLA_LINKINFO).unwrap_or_default());
        let (index, flags, kind) = (word(body, 4), word(body, 8), info.text(IFLA_INFO_KIND));
        let ipoib = || {
            let data = Attributes(info.bytes(IFLA_INFO_DATA)?);
            let is_set = |kind| data.get::<u16>(kind).map(|value| value != 0);
            Some(Ipoib {
                parent: match attributes.get(IFLA_LINK) {
                    _ if attributes.bytes(IFLA_LINK_NETNSID).is_some() => {
                        Parent::InAnotherNamespace
                    }
                    Some(parent) if parent != index => Parent::Index(parent),
                    _ => Parent::None,
                },
                pkey: data.get(IFLA_IPOIB_PKEY)?,
                mode: if is_set(IFLA_IPOIB_MODE)? { Mode::Connected } else { Mode::Datagram },
                umcast: is_set(IFLA_IPOIB_UMCAST)?,
                address: HardwareAddress(attributes.get(IFLA_ADDRESS)?),
                broadcast: HardwareAddress(attributes.get(IFLA_BROADCAST)?),
            })
        };
        Some(Self {
            index,
            name: attributes.text(IFLA_IFNAME)?,
            up: flags & IFF_UP as u32 != 0,
            carrier: flags & IFF_LOWER_UP as u32 != 0,
            mtu: attributes.get(IFLA_MTU)?,
            master: attributes.get(IFLA_MASTER),
            ipoib: if kind.as_deref() == Some(KIND) { ipoib() } else { None },
            kind,
        })
    }

    pub fn is_vrf(&self) -> bool {
        self.kind.as_deref() == Some("vrf")
    }
}

impl Address {
    fn parse(body: &[u8]) -> Option<Self> {
        let attributes = Attributes(body.get(ADDRESS_HEAD..)?);
        // Where both are there, IFA_ADDRESS may be the other end's.
        let ip = [IFA_LOCAL, IFA_ADDRESS].into_iter().find_map(|kind| match body[0].into() {
            AF_INET => attributes.get::<[u8; 4]>(kind).map(IpAddr::from),
            AF_INET6 => attributes.get::<[u8; 16]>(kind).map(IpAddr::from),
            _ => None,
        })?;
        let has = |flag: u32| u32::from(body[2]) & flag != 0;
        let (tentative, contested) = (has(IFA_F_TENTATIVE), has(IFA_F_DADFAILED));
        Some(Self { link: word(body, 4), ip, tentative, contested })
    }

    /// Such an address means something only together with its interface.
    pub fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

fn word(head: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]])
}

/// A socket for questions and changes.
pub(crate) struct Rtnetlink(Netlink);

impl Rtnetlink {
    pub fn open() -> Result<Self> {
        Netlink::open(SockProtocol::NetlinkRoute).map(Self).map_err(Error::of("open rtnetlink"))
    }

    /// Every interface, oldest first.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        let bodies =
            self.dump(RTM_GETLINK, &[0; LINK_HEAD]).map_err(Error::of("list interfaces"))?;
        let mut links: Vec<Link> = bodies.iter().filter_map(|body| Link::parse(body)).collect();
        links.sort_by_key(|link| link.index);
        Ok(links)
    }

    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        let bodies = self.dump(RTM_GETADDR, &[0; ADDRESS_HEAD]);
        let bodies = bodies.map_err(Error::of("list IP addresses"))?;
        Ok(bodies.iter().filter_map(|body| Address::parse(body)).collect())
    }

    /// The IPoIB interface with this name, as it is now.
    pub fn read(&mut self, name: &str) -> Result<(Link, Ipoib)> {
        let answers = self.0.ask(RTM_GETLINK, 0, &[0; LINK_HEAD], &[(IFLA_IFNAME, &text(name))]);
        let answers = answers.map_err(Error::of(format!("read {name}")))?;
        let link = answers.first().and_then(|body| Link::parse(body));
        let found = link.and_then(|link| link.ipoib.map(|ipoib| (link, ipoib)));
        found.ok_or_else(|| Error::NotIpoib(name.to_owned()))
    }

    pub fn create(&mut self, name: &str, parent: &Link, partition: Partition) -> Result<()> {
        let mut create = || {
            let info = link_info(IFLA_IPOIB_PKEY, partition.key())?;
            let (name, parent) = (text(name), parent.index.to_ne_bytes());
            let attributes = [(IFLA_IFNAME, &*name), (IFLA_LINK, &parent), (IFLA_LINKINFO, &info)];
            self.change(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, 0, &attributes)
        };
        create().map_err(Error::of(format!("create {name}")))
    }

    pub fn delete(&mut self, name: &str) -> Result<()> {
        let deleted = self.change(RTM_DELLINK, 0, 0, &[(IFLA_IFNAME, &text(name))]);
        deleted.map_err(Error::of(format!("delete {name}")))
    }

    pub fn set_mode(&mut self, link: &Link, mode: Mode) -> Result<()> {
        let set = self.set_ipoib(link, IFLA_IPOIB_MODE, mode as u16);
        set.map_err(Error::of(format!("set the mode of {}", link.name)))
    }

    pub fn set_umcast(&mut self, link: &Link, umcast: bool) -> Result<()> {
        let set = self.set_ipoib(link, IFLA_IPOIB_UMCAST, umcast.into());
        set.map_err(Error::of(format!("set umcast on {}", link.name)))
    }

    pub fn set_mtu(&mut self, link: &Link, mtu: u32) -> Result<()> {
        let set = self.change(RTM_NEWLINK, 0, link.index, &[(IFLA_MTU, &mtu.to_ne_bytes())]);
        set.map_err(Error::of(format!("set the MTU of {}", link.name)))
    }

    fn set_ipoib(&mut self, link: &Link, kind: u16, value: u16) -> Result<(), Errno> {
        self.change(RTM_NEWLINK, 0, link.index, &[(IFLA_LINKINFO, &link_info(kind, value)?)])
    }

    fn change(
        &mut self,
        kind: u16,
        flags: c_int,
        index: u32,
        attributes: &[(u16, &[u8])],
    ) -> Result<(), Errno> {
        let mut head = [0; LINK_HEAD];
        head[4..8].copy_from_slice(&index.to_ne_bytes());
        self.0.ask(kind, (flags | NLM_F_ACK) as u16, &head, attributes).map(drop)
    }

    fn dump(&mut self, kind: u16, head: &[u8]) -> Result<Vec<Vec<u8>>, Errno> {
        loop {
            match self.0.ask(kind, NLM_F_DUMP as u16, head, &[]) {
                Err(Errno::EINTR) => {}
                answers => return answers,
            }
        }
    }
}

fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

fn link_info(kind: u16, value: u16) -> Result<Vec<u8>, Errno> {
    let data = Attributes::encode(&[(kind, &value.to_ne_bytes())])?;
    Attributes::encode(&[(IFLA_INFO_KIND, &text(KIND)), (IFLA_INFO_DATA, &data)])
}
