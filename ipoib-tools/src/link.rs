//! Network interfaces and their IP addresses, read and changed over rtnetlink.

use std::net::IpAddr;

use ibvrs_uverbs::netlink::Netlink;
use libc::{RTM_DELLINK, RTM_GETADDR, RTM_GETLINK, RTM_NEWLINK};
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NlasIterator, Parseable,
    ParseableParametrized,
};
use netlink_packet_route::{
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::{
        InfoData, InfoIpoib, InfoKind, IpoibMode, LinkAttribute, LinkFlags, LinkHeader, LinkInfo,
        LinkMessage,
    },
};
use nix::{errno::Errno, sys::socket::SockProtocol};
use serde::Serialize;

use crate::{Error, Result, hardware::HardwareAddress, partition::Partition};

/// The value of the first of a list of attributes that is this variant.
macro_rules! find {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|it| if let $variant(value) = it { Some(value) } else { None })
    };
}

/// How an interface sends to a single peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Over one UD QP, with the fabric's MTU
    Datagram,
    /// Over an RC QP for each peer, with an MTU of up to 65520
    Connected,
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
        let header = LinkHeader::parse(body).ok()?;
        // One by one, so that an attribute that a later kernel has changed hides no interface.
        let parse = |nla| LinkAttribute::parse_with_param(&nla, header.interface_family).ok();
        let attributes = NlasIterator::new(&body[header.buffer_len()..]).map_while(Result::ok);
        let attributes = Vec::from_iter(attributes.filter_map(parse));
        let info = find!(attributes, LinkAttribute::LinkInfo).map_or(&[][..], Vec::as_slice);
        let ipoib = || {
            let InfoData::Ipoib(data) = find!(info, LinkInfo::Data)? else { return None };
            let hardware = |bytes: &Vec<u8>| bytes[..].try_into().ok().map(HardwareAddress);
            Some(Ipoib {
                parent: match find!(attributes, LinkAttribute::Link) {
                    _ if find!(attributes, LinkAttribute::LinkNetNsId).is_some() => {
                        Parent::InAnotherNamespace
                    }
                    Some(&parent) if parent != header.index => Parent::Index(parent),
                    _ => Parent::None,
                },
                pkey: *find!(data, InfoIpoib::Pkey)?,
                mode: match find!(data, InfoIpoib::Mode)? {
                    IpoibMode::Datagram => Mode::Datagram,
                    _ => Mode::Connected,
                },
                umcast: *find!(data, InfoIpoib::UmCast)? != 0,
                address: hardware(find!(attributes, LinkAttribute::Address)?)?,
                broadcast: hardware(find!(attributes, LinkAttribute::Broadcast)?)?,
            })
        };
        Some(Self {
            index: header.index,
            name: find!(attributes, LinkAttribute::IfName)?.clone(),
            kind: find!(info, LinkInfo::Kind).map(InfoKind::to_string),
            up: header.flags.contains(LinkFlags::Up),
            carrier: header.flags.contains(LinkFlags::LowerUp),
            mtu: *find!(attributes, LinkAttribute::Mtu)?,
            master: find!(attributes, LinkAttribute::Controller).copied(),
            ipoib: ipoib(),
        })
    }

    pub fn is_vrf(&self) -> bool {
        self.kind.as_deref() == Some("vrf")
    }
}

impl Address {
    fn parse(body: &[u8]) -> Option<Self> {
        let AddressMessage { header, attributes, .. } = AddressMessage::parse(body).ok()?;
        // Where both are there, IFA_ADDRESS may be the other end's.
        let local = find!(attributes, AddressAttribute::Local);
        Some(Self {
            link: header.index,
            ip: *local.or(find!(attributes, AddressAttribute::Address))?,
            tentative: header.flags.contains(AddressHeaderFlags::Tentative),
            contested: header.flags.contains(AddressHeaderFlags::Dadfailed),
        })
    }

    /// Such an address means something only together with its interface.
    pub fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

/// A socket for questions and changes.
pub(crate) struct Rtnetlink(Netlink);

impl Rtnetlink {
    pub fn open() -> Result<Self> {
        Netlink::open(SockProtocol::NetlinkRoute).map(Self).map_err(Error::of("open rtnetlink"))
    }

    /// Every interface, oldest first.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        let bodies = self
            .dump(RTM_GETLINK, &LinkMessage::default())
            .map_err(Error::of("list interfaces"))?;
        let mut links: Vec<Link> = bodies.iter().filter_map(|body| Link::parse(body)).collect();
        links.sort_by_key(|link| link.index);
        Ok(links)
    }

    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        let bodies = self.dump(RTM_GETADDR, &AddressMessage::default());
        let bodies = bodies.map_err(Error::of("list IP addresses"))?;
        Ok(bodies.iter().filter_map(|body| Address::parse(body)).collect())
    }

    /// The IPoIB interface with this name, as it is now.
    pub fn read(&mut self, name: &str) -> Result<(Link, Ipoib)> {
        let answers = self.0.ask(RTM_GETLINK, 0, &message(0, [LinkAttribute::IfName(name.into())]));
        let answers = answers.map_err(Error::of(format!("read {name}")))?;
        let link = answers.first().and_then(|body| Link::parse(body));
        let found = link.and_then(|link| link.ipoib.map(|ipoib| (link, ipoib)));
        found.ok_or_else(|| Error::NotIpoib(name.to_owned()))
    }

    pub fn create(&mut self, name: &str, parent: &Link, partition: Partition) -> Result<()> {
        let attributes = [
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Link(parent.index),
            ipoib_info(InfoIpoib::Pkey(partition.key())),
        ];
        let created = self.change(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, message(0, attributes));
        created.map_err(Error::of(format!("create {name}")))
    }

    pub fn delete(&mut self, name: &str) -> Result<()> {
        let deleted = self.change(RTM_DELLINK, 0, message(0, [LinkAttribute::IfName(name.into())]));
        deleted.map_err(Error::of(format!("delete {name}")))
    }

    pub fn set_mode(&mut self, link: &Link, mode: Mode) -> Result<()> {
        let mode = match mode {
            Mode::Datagram => IpoibMode::Datagram,
            Mode::Connected => IpoibMode::Connected,
        };
        let set = self.set(link, ipoib_info(InfoIpoib::Mode(mode)));
        set.map_err(Error::of(format!("set the mode of {}", link.name)))
    }

    pub fn set_umcast(&mut self, link: &Link, umcast: bool) -> Result<()> {
        let set = self.set(link, ipoib_info(InfoIpoib::UmCast(umcast.into())));
        set.map_err(Error::of(format!("set umcast on {}", link.name)))
    }

    pub fn set_mtu(&mut self, link: &Link, mtu: u32) -> Result<()> {
        let set = self.set(link, LinkAttribute::Mtu(mtu));
        set.map_err(Error::of(format!("set the MTU of {}", link.name)))
    }

    fn set(&mut self, link: &Link, attribute: LinkAttribute) -> Result<(), Errno> {
        self.change(RTM_NEWLINK, 0, message(link.index, [attribute]))
    }

    fn change(&mut self, kind: u16, flags: u16, message: LinkMessage) -> Result<(), Errno> {
        self.0.ask(kind, flags | NLM_F_ACK, &message).map(drop)
    }

    fn dump(&mut self, kind: u16, question: &dyn Emitable) -> Result<Vec<Vec<u8>>, Errno> {
        loop {
            match self.0.ask(kind, NLM_F_DUMP, question) {
                Err(Errno::EINTR) => {}
                answers => return answers,
            }
        }
    }
}

/// A message about the interface with this index, or with 0, about the one that it names.
fn message(index: u32, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes.into());
    message
}

fn ipoib_info(setting: InfoIpoib) -> LinkAttribute {
    let data = InfoData::Ipoib(vec![setting]);
    LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ipoib), LinkInfo::Data(data)])
}
