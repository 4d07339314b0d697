//! A fabric's hosts, their ports, and the links between those.
//!
//! The ports follow the [`Commons`] in its file, which grows with them. One is added by the first process
//! of its host, and stays for as long as the fabric does, so its LID and its faults outlast a restart of
//! its programs.
//!
//! - `host`: which ports a process has. `port`: what is known of one.
//! - `addresses`: its IP addresses. `link`, `path`: getting from one to another.
//! - `counters`, `countdown`: what it has carried, and failing a request on demand.

mod addresses;
mod countdown;
mod counters;
mod host;
mod link;
mod path;
mod port;

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::*},
    },
};

use ibvrs_core::{Errno, Error, Keeper, Result};

pub use self::{
    addresses::{InterfaceAddress, Interfaces},
    host::{Adapter, Host, Shape, device_index, first_sibling},
    link::Link,
    port::{Change, Port},
};
use self::{countdown::Countdown, counters::PortCounters, host::address_of};
use crate::{
    Fabric,
    fabric::Commons,
    limits::MAX_PORTS,
    os::{self, Growing, LINE, Part},
    shared::CatchUp,
};

crate::shared_struct! {
    /// The subnet's part of the [`Commons`].
    #[repr(align(64))]
    pub struct Directory {
        /// Counts the changes to ports and links. While it stays the same, so does what a request found.
        epoch: AtomicU64,
        pub countdown: Countdown,
        /// That of the port with each LID, from 1 on. The first zero ends them.
        guids: [AtomicU64; MAX_PORTS],
    }
}

/// The ports of a fabric.
pub struct Subnet {
    commons: Part<Commons>,
    memory: Arc<Growing>,
    catch_up: CatchUp,
    fabric: Fabric,
}

/// Where the port with this LID starts in the file.
fn offset_of(lid: u16) -> usize {
    size_of::<Commons>() + (usize::from(lid) - 1) * size_of::<Port>()
}

impl Subnet {
    /// With the ports that `memory` covers. `None` if the file is too short to be a fabric's.
    pub(crate) fn new(fabric: &Fabric, memory: Growing) -> Option<Self> {
        let memory = Arc::new(memory);
        let commons = Part::of(&memory, |memory| memory.slice(0, 1)?.first())?;
        Some(Self { commons, memory, catch_up: Box::new(|_| ()), fabric: fabric.clone() })
    }

    /// The same, with the ports that are added later too.
    pub(crate) fn following(self, catch_up: CatchUp) -> Self {
        Self { catch_up, ..self }
    }

    /// That of a fabric on which this process has a device open.
    pub fn attach(fabric: &Fabric) -> Result<Self> {
        let keeper = Keeper::get()?;
        let subnet = keeper.run(|| fabric.map_subnet())?;
        let fabric = fabric.clone();
        Ok(subnet.following(Box::new(move |memory| keeper.run(|| fabric.cover_subnet(memory)))))
    }

    /// The port with this [number](Port::number).
    pub fn port(&self, number: u16) -> Option<&Port> {
        let guid = self.directory.guids.get(usize::from(number).checked_sub(1)?)?;
        let find = || self.place_of(&self.memory, number);
        let port = (guid.load(SeqCst) != 0).then(|| {
            find().or_else(|| {
                (self.catch_up)(&self.memory);
                find()
            })
        });
        port.flatten().filter(|port| port.is_described())
    }

    fn place_of<'a>(&self, memory: &'a Growing, number: u16) -> Option<&'a Port> {
        memory.slice((offset_of(number) / LINE) as u32, 1)?.first()
    }

    /// The same, for keeping.
    pub(crate) fn keep_port(&self, number: u16) -> Option<Part<Port>> {
        self.port(number)?;
        Part::of(&self.memory, |memory| self.place_of(memory, number))
    }

    fn guids(&self) -> impl Iterator<Item = (u16, u64)> {
        (1..).zip(self.directory.guids.iter().map(|it| it.load(SeqCst)).take_while(|&it| it != 0))
    }

    /// All of them, in the order in which they joined.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.guids().filter_map(|(number, _)| self.port(number))
    }

    /// Those of one [host](Port::host).
    pub fn ports_of(&self, host: u64) -> impl Iterator<Item = &Port> {
        self.guids().filter(move |(_, guid)| guid >> 8 == host).filter_map(|(it, _)| self.port(it))
    }

    /// The port with this GUID.
    pub fn find(&self, guid: u64) -> Option<&Port> {
        self.port(self.guids().find(|&(_, it)| it == guid)?.0)
    }

    /// It is never zero for an endpoint, whose own port has been a change.
    #[inline(always)]
    pub(crate) fn epoch(&self) -> u64 {
        self.directory.epoch.load(Acquire)
    }

    /// Has every connection look at its ports and links again.
    pub(crate) fn note_change(&self) {
        self.directory.epoch.fetch_add(1, SeqCst);
    }

    /// Adds all the ports of an adapter's host, unless they are there, and returns the number of its own.
    /// `grow` makes the file and the mapping at least so long.
    pub(crate) fn add(
        &self,
        adapter: &Adapter,
        grow: impl Fn(&Growing, usize) -> Result<()>,
    ) -> Result<u16> {
        let (host, shape) = (&adapter.host, adapter.shape);
        if self.find(host.guid(0)).is_none() {
            self.check_room(adapter)?;
        }
        let mut own = 0;
        for index in 0..shape.devices {
            let number = self.claim(host.guid(index), &grow)?;
            let port = self.place_of(&self.memory, number).expect("the file has grown");
            if !port.is_described() || self.epoch() == 0 {
                port.describe(host, index, number, shape);
                self.note_change();
            }
            shape.check_against(port)?;
            own = if index == adapter.index { number } else { own };
        }
        Ok(own)
    }

    /// Checks a new host before anything is changed for it.
    fn check_room(&self, Adapter { host, shape, .. }: &Adapter) -> Result<()> {
        if self.guids().count() + usize::from(shape.devices) > MAX_PORTS {
            return Err(too_many_ports());
        }
        let Some(name) = &host.name else { return Ok(()) };
        let address = address_of(name, 0);
        let mut others = self.ports().filter_map(Port::given_name).filter(|other| other != name);
        others.find(|other| address_of(other, 0) == address).map_or(Ok(()), |other| {
            let cause = format!("the hosts {name} and {other} would both be {address}; rename one");
            Err(Error::new(Errno::EADDRINUSE, cause))
        })
    }

    /// The number of the port with this GUID, which gets the first free one if it has none.
    fn claim(&self, guid: u64, grow: impl Fn(&Growing, usize) -> Result<()>) -> Result<u16> {
        for (number, entry) in (1..).zip(&self.directory.guids) {
            let is_free_or_ours = |found| found == 0 || found == guid;
            if is_free_or_ours(entry.load(SeqCst)) {
                if self.place_of(&self.memory, number).is_none() {
                    grow(&self.memory, offset_of(number + 1))?;
                }
                let (Ok(found) | Err(found)) = entry.compare_exchange(0, guid, SeqCst, SeqCst);
                if is_free_or_ours(found) {
                    return Ok(number);
                }
            }
        }
        Err(too_many_ports())
    }

    /// Gives a host's ports the addresses that its namespace has now.
    pub fn publish(&self, host: u64, interfaces: &Interfaces) {
        let changed = Vec::from_iter(self.ports_of(host).filter(|port| port.publish(interfaces)));
        if changed.iter().any(|port| port.is_ethernet()) {
            self.note_change();
            let is_changed = |number| changed.iter().any(|port| u32::from(port.number()) == number);
            let slots = self.fabric.slots().filter(|&slot| is_changed(self.port_of_slot(slot)));
            slots.filter_map(|slot| self.fabric.segment(slot)).for_each(|it| it.doorbell.ring());
        }
    }

    /// Calls `look` with an adapter's port, or with what that would be if the adapter were opened now.
    pub(crate) fn preview<T>(adapter: &Adapter, look: impl FnOnce(&Port) -> T) -> T {
        let (subnet, interfaces) = (adapter.fabric().inspect(), Interfaces::list());
        if let Some((subnet, port)) =
            subnet.as_ref().and_then(|it| Some((it, it.find(adapter.guid())?)))
        {
            interfaces.iter().for_each(|interfaces| subnet.publish(port.host(), interfaces));
            return look(port);
        }
        let port = os::zeroed::<Port>();
        let number =
            subnet.map_or(0, |it| it.guids().count()) as u16 + 1 + u16::from(adapter.index);
        port.describe(&adapter.host, adapter.index, number, adapter.shape);
        interfaces.iter().for_each(|interfaces| _ = port.publish(interfaces));
        look(&port)
    }
}

fn too_many_ports() -> Error {
    Error::new(Errno::EUSERS, format!("the fabric's hosts have their limit of {MAX_PORTS} devices"))
}

impl Deref for Subnet {
    type Target = Commons;

    #[inline(always)]
    fn deref(&self) -> &Commons {
        &self.commons
    }
}
