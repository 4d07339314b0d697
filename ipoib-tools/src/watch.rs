//! `watch`: changes of InfiniBand ports and IPoIB interfaces.
//!
//! Each port and interface is a set of facts, and a change is a fact that differs from the last
//! reading. Events say when to read. Some changes raise none, those of GIDs above all, so everything
//! is also read once a second.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    os::fd::AsFd,
    time::SystemTime,
};

use ibvrs_uverbs::netlink::Netlink;
use libibverbs_rs::{self as verbs, Context, Event, PKey, PortState};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::socket::SockProtocol,
};
use serde::Serialize;

use crate::{
    Error, Result,
    host::{Host, Port},
    link::{Link, Rtnetlink},
};

const PERIOD_IN_MS: u16 = 1000;

/// A fact that has changed.
#[derive(Debug, Serialize)]
pub struct Change {
    /// When it was noticed, in UTC.
    pub time: String,
    /// Whose fact it is.
    #[serde(flatten)]
    pub subject: Subject,
    /// Which fact. A subject that comes or goes has one change, of its `state`.
    pub what: &'static str,
    /// The index in the table, for a GID or a P_Key of a port.
    pub index: Option<u32>,
    /// What it was, if it was there.
    pub old: Option<String>,
    /// What it is, if it is there.
    pub new: Option<String>,
}

/// What has facts.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Subject {
    Port { device: String, port: u8 },
    Interface { interface: String },
}

type Fact = (&'static str, Option<u32>);
type Facts = BTreeMap<Fact, String>;

const STATE: Fact = ("state", None);
const NAME: Fact = ("name", None);

/// Follows the machine, from the moment that it is made.
pub struct Watcher {
    news: Netlink,
    netlink: Rtnetlink,
    contexts: Vec<Context>,
    ports: BTreeMap<(String, u8), Facts>,
    links: BTreeMap<u32, Facts>,
    changes: Vec<Change>,
}

impl Watcher {
    /// Takes the first reading.
    pub fn new() -> Result<Self> {
        let news = Netlink::subscribe(SockProtocol::NetlinkRoute, libc::RTMGRP_LINK as u32);
        let mut watcher = Self {
            news: news.map_err(Error::of("subscribe to rtnetlink"))?,
            netlink: Rtnetlink::open()?,
            contexts: Vec::new(),
            ports: BTreeMap::new(),
            links: BTreeMap::new(),
            changes: Vec::new(),
        };
        watcher.open_new_devices()?;
        watcher.read()?;
        watcher.changes.clear();
        Ok(watcher)
    }

    /// How many ports and how many interfaces it follows.
    pub fn counts(&self) -> (usize, usize) {
        (self.ports.len(), self.links.len())
    }

    /// Waits for changes.
    pub fn wait(&mut self) -> Result<Vec<Change>> {
        while self.changes.is_empty() {
            let descriptors = self.contexts.iter().map(AsFd::as_fd).chain([self.news.as_fd()]);
            let mut all: Vec<_> =
                descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            poll(&mut all, PERIOD_IN_MS).map_err(Error::of("wait for events"))?;
            self.read()?;
        }
        Ok(mem::take(&mut self.changes))
    }

    fn read(&mut self) -> Result<()> {
        let known: BTreeSet<u32> = self.links.keys().copied().collect();
        self.read_ports();
        self.read_links()?;
        // A new device shows itself by its interfaces.
        if self.links.keys().any(|index| !known.contains(index)) {
            self.open_new_devices()?;
            self.read_ports();
        }
        Ok(())
    }

    fn open_new_devices(&mut self) -> Result<()> {
        for port in Host::read()?.ports.into_iter().filter(Port::is_infiniband) {
            if self.contexts.iter().all(|known| known.device().name() != port.device()) {
                self.contexts.push(port.context);
            }
        }
        Ok(())
    }

    fn read_ports(&mut self) {
        for context in mem::take(&mut self.contexts) {
            if self.read_device(&context).is_ok() {
                self.contexts.push(context);
            } else {
                // It has been removed.
                for number in 1..=context.port_count() {
                    self.note_port(context.device().name(), number, Facts::new());
                }
            }
        }
    }

    fn read_device(&mut self, context: &Context) -> verbs::Result<()> {
        let device = context.device().name();
        // A port that has gone down and come back leaves no trace but its events.
        while let Some(event) = context.try_next_event()? {
            let (number, state) = match event {
                Event::PortActive(number) => (number, PortState::Active),
                Event::PortError(number) => match context.port(number)?.state() {
                    PortState::Active => (number, PortState::Down),
                    state => (number, state),
                },
                _ => continue,
            };
            if let Some(mut facts) = self.ports.get(&(device.to_owned(), number)).cloned() {
                facts.insert(STATE, state.to_string());
                self.note_port(device, number, facts);
            }
        }
        for port in Port::all_of(context)?.into_iter().filter(Port::is_infiniband) {
            self.note_port(device, port.view.number(), port_facts(&port.view));
        }
        Ok(())
    }

    fn read_links(&mut self) -> Result<()> {
        let links = self.netlink.links()?;
        // News has each step of a change, and may be older than the list, which must then wait.
        if !self.read_news()? {
            let gone =
                self.links.keys().filter(|&&index| links.iter().all(|link| link.index != index));
            for index in gone.copied().collect::<Vec<_>>() {
                self.note_link(index, Facts::new());
            }
            links.iter().for_each(|link| self.note_link(link.index, link_facts(link)));
        }
        Ok(())
    }

    /// Returns whether there was any of an IPoIB interface.
    fn read_news(&mut self) -> Result<bool> {
        let mut any = false;
        loop {
            let messages = match self.news.news() {
                Err(Errno::EAGAIN) => return Ok(any),
                // The next list makes up for what was lost.
                Err(Errno::ENOBUFS) => continue,
                messages => messages.map_err(Error::of("read rtnetlink"))?,
            };
            for (kind, body) in messages {
                if let Some(link) = Link::parse(&body).filter(|link| link.ipoib.is_some()) {
                    let exists = kind == libc::RTM_NEWLINK;
                    self.note_link(
                        link.index,
                        if exists { link_facts(&link) } else { Facts::new() },
                    );
                    any = true;
                }
            }
        }
    }

    fn note_port(&mut self, device: &str, port: u8, new: Facts) {
        let old = replace(&mut self.ports, (device.to_owned(), port), &new);
        self.compare(&Subject::Port { device: device.to_owned(), port }, &old, &new);
    }

    fn note_link(&mut self, index: u32, new: Facts) {
        let old = replace(&mut self.links, index, &new);
        if let Some(name) = new.get(&NAME).or(old.get(&NAME)) {
            self.compare(&Subject::Interface { interface: name.clone() }, &old, &new);
        }
    }

    fn compare(&mut self, subject: &Subject, old: &Facts, new: &Facts) {
        let facts: BTreeSet<&Fact> = match old.is_empty() || new.is_empty() {
            true => [&STATE].into(),
            false => old.keys().chain(new.keys()).collect(),
        };
        for fact @ &(what, index) in facts {
            let (old, new) = (old.get(fact).cloned(), new.get(fact).cloned());
            if old != new {
                let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
                self.changes.push(Change { time, subject: subject.clone(), what, index, old, new });
            }
        }
    }
}

/// Stores `new`, where no facts mean no subject, and returns what was there.
fn replace<K: Ord>(known: &mut BTreeMap<K, Facts>, key: K, new: &Facts) -> Facts {
    let old = if new.is_empty() { known.remove(&key) } else { known.insert(key, new.clone()) };
    old.unwrap_or_default()
}

fn port_facts(port: &verbs::Port) -> Facts {
    let mut facts = Facts::from([
        (STATE, port.state().to_string()),
        (("lid", None), port.lid().to_string()),
        (("sm_lid", None), port.subnet_manager_lid().to_string()),
        (("mtu", None), port.mtu().to_string()),
    ]);
    let gids = port.gids().iter();
    facts.extend(gids.map(|entry| (("gid", Some(entry.index())), entry.gid().to_string())));
    let pkeys = (0..).zip(port.pkeys()).filter(|(_, key)| key.partition() != 0);
    facts.extend(pkeys.map(|(index, key)| (("pkey", Some(index)), key.to_string())));
    facts
}

fn link_facts(link: &Link) -> Facts {
    let Some(ipoib) = link.ipoib else { return Facts::new() };
    let on_or_off = |on| if on { "on" } else { "off" }.to_owned();
    Facts::from([
        (NAME, link.name.clone()),
        (STATE, if link.up { "up" } else { "down" }.to_owned()),
        (("carrier", None), on_or_off(link.carrier)),
        (("mode", None), ipoib.mode.to_string()),
        (("mtu", None), link.mtu.to_string()),
        (("umcast", None), on_or_off(ipoib.umcast)),
        (("pkey", None), PKey::from(ipoib.pkey).to_string()),
        (("address", None), ipoib.address.to_string()),
    ])
}
