//! `add`, `del` and `set`. Each changes only what differs, reads it back, and undoes it on failure.

use nix::errno::Errno;
use serde::Serialize;

use crate::{
    Error, Result,
    host::{Host, Interface},
    link::{Ipoib, Link, Mode, Parent, Rtnetlink},
    list::{Description, describe},
    partition::{Partition, child_name},
};

/// What IPoIB puts before a packet, and so what its MTU is less than the fabric's.
pub(crate) const HEADER: u32 = 4;
/// The largest MTU of connected mode.
const CONNECTED_MTU: u32 = 65520;

/// What to set. `None` leaves a setting as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The mode. A change of it also sets the MTU to the largest of the new mode.
    pub mode: Option<Mode>,
    /// The MTU.
    pub mtu: Option<u32>,
    /// Whether to leave alone the groups that user space has joined.
    pub umcast: Option<bool>,
}

impl Settings {
    fn of(link: &Link, ipoib: &Ipoib) -> Self {
        Self { mode: Some(ipoib.mode), mtu: Some(link.mtu), umcast: Some(ipoib.umcast) }
    }
}

/// What a command has done.
#[derive(Debug, Serialize)]
pub struct Outcome {
    /// The name of the interface, in the spelling that it has or had.
    pub name: String,
    /// What happened to it.
    pub action: Action,
    /// The interface as it was read back, unless it is gone.
    pub interface: Option<Description>,
}

/// What happened to an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// It is new.
    Created,
    /// It has other settings.
    Changed,
    /// It was as asked already.
    Unchanged,
    /// It is gone.
    Deleted,
    /// There was none to delete.
    Absent,
}

serde_plain::derive_display_from_serialize!(Action);

/// Gives `parent` a child in `partition`. One that is there already gets `settings`, and inherits
/// nothing. With a `name`, only the child of that name counts as being there.
pub fn add(
    parent: &str,
    partition: Partition,
    name: Option<&str>,
    settings: Settings,
) -> Result<Outcome> {
    name.map(check_name).transpose()?;
    match try_add(parent, partition, name, settings) {
        // Somebody has made it since we looked.
        Err(error) if error.errno() == Some(Errno::EEXIST) => {
            try_add(parent, partition, name, settings)
        }
        outcome => outcome,
    }
}

fn try_add(
    parent: &str,
    partition: Partition,
    name: Option<&str>,
    settings: Settings,
) -> Result<Outcome> {
    let host = Host::read()?;
    let parent = host.interface(parent)?;
    if parent.ipoib.parent != Parent::None {
        return Err(Error::ChildAsParent(parent.name.clone()));
    }
    let is_wanted = |child: &Interface<'_>| {
        child.ipoib.parent == Parent::Index(parent.index) && child.ipoib.partition() == partition
    };
    let new_name = name.map_or_else(|| child_name(&parent.name, partition), str::to_owned);
    let named = host.interface(&new_name).ok().filter(is_wanted);
    if let Some(child) =
        named.or_else(|| host.interfaces().find(is_wanted).filter(|_| name.is_none()))
    {
        return change(child, settings);
    }
    if host.named(&new_name).is_some() {
        return Err(Error::NameTaken(new_name));
    }
    let mode = settings.mode.unwrap_or(parent.ipoib.mode);
    check_mode(parent.link, parent.ipoib, mode)?;

    let mut netlink = Rtnetlink::open()?;
    netlink.create(&new_name, &parent, partition)?;
    let made = netlink.read(&new_name).and_then(|(child, _)| {
        // A child is born in datagram mode, with the largest MTU of that.
        let inherited = Some(parent.mtu).filter(|&mtu| mode == Mode::Connected || mtu <= child.mtu);
        let settings = Settings { mode: Some(mode), mtu: settings.mtu.or(inherited), ..settings };
        apply(&mut netlink, &new_name, settings)?;
        outcome(&new_name, Action::Created)
    });
    made.map_err(|failure| failure.after_undo(netlink.delete(&new_name)))
}

/// Deletes a child, if it exists.
pub fn delete(name: &str) -> Result<Outcome> {
    let host = Host::read()?;
    let gone = |name: &str, action| Ok(Outcome { name: name.to_owned(), action, interface: None });
    let child = match host.interface(name) {
        Err(Error::NoSuchInterface(_) | Error::ModuleMissing) => return gone(name, Action::Absent),
        child => child?,
    };
    // The driver would answer that it has succeeded, and do nothing.
    if child.ipoib.parent == Parent::None {
        return Err(Error::ParentAsChild(child.name.clone()));
    }
    match Rtnetlink::open()?.delete(&child.name) {
        Err(error) if error.errno() == Some(Errno::ENODEV) => gone(&child.name, Action::Absent),
        deleted => deleted.and(gone(&child.name, Action::Deleted)),
    }
}

/// Gives an interface all of `settings`, or none.
pub fn set(name: &str, settings: Settings) -> Result<Outcome> {
    change(Host::read()?.interface(name)?, settings)
}

fn change(interface: Interface<'_>, settings: Settings) -> Result<Outcome> {
    let (name, before) = (&interface.name, Settings::of(interface.link, interface.ipoib));
    let mut netlink = Rtnetlink::open()?;
    match apply(&mut netlink, name, settings) {
        Ok(after) => {
            outcome(name, if after == before { Action::Unchanged } else { Action::Changed })
        }
        Err(failure) => Err(failure.after_undo(apply(&mut netlink, name, before))),
    }
}

/// Sets what differs, and returns all the settings as they then are.
fn apply(netlink: &mut Rtnetlink, name: &str, wanted: Settings) -> Result<Settings> {
    let (mut link, mut ipoib) = netlink.read(name)?;
    // First, as it decides which MTUs there are, and changes the MTU itself.
    if let Some(mode) = wanted.mode.filter(|&mode| mode != ipoib.mode) {
        check_mode(&link, &ipoib, mode)?;
        let set = netlink.set_mode(&link, mode);
        (link, ipoib) = netlink.read(name)?;
        // The driver may report EBUSY although it has changed the mode.
        if ipoib.mode != mode {
            return set.and(Err(Error::NotKept { name: link.name, setting: "mode" }));
        }
    }
    if let Some(mtu) = wanted.mtu.filter(|&mtu| mtu != link.mtu) {
        let mode = ipoib.mode;
        let refuse = |reason| Error::Mtu { name: name.to_owned(), mtu, mode, reason };
        netlink.set_mtu(&link, mtu).map_err(|error| match error.errno() {
            Some(Errno::EINVAL) => refuse(mtu_range(mode)),
            _ => error,
        })?;
        (link, ipoib) = netlink.read(name)?;
        // The driver silently keeps to the MTU of the broadcast group.
        if link.mtu != mtu {
            return Err(refuse(format!("its broadcast group allows {}", link.mtu)));
        }
    }
    if let Some(umcast) = wanted.umcast.filter(|&umcast| umcast != ipoib.umcast) {
        netlink.set_umcast(&link, umcast)?;
        (link, ipoib) = netlink.read(name)?;
        if ipoib.umcast != umcast {
            return Err(Error::NotKept { name: link.name, setting: "umcast" });
        }
    }
    Ok(Settings::of(&link, &ipoib))
}

fn mtu_range(mode: Mode) -> String {
    match mode {
        Mode::Datagram => format!(
            "that takes from 72 up to {HEADER} less than the fabric's MTU, so 2044 or 4092 on most; \
             connected mode takes more"
        ),
        Mode::Connected => format!("that takes from 68 up to {CONNECTED_MTU}, if the adapter does"),
    }
}

fn check_mode(link: &Link, ipoib: &Ipoib, mode: Mode) -> Result<()> {
    match mode == Mode::Connected && !ipoib.address.offers_connected_mode() {
        true => Err(Error::NoConnectedMode(link.name.clone())),
        false => Ok(()),
    }
}

fn check_name(name: &str) -> Result<()> {
    // The kernel would replace `%d` with a number.
    let is_reserved = |letter: char| letter.is_whitespace() || "/:%".contains(letter);
    let fits = (1..libc::IFNAMSIZ).contains(&name.len());
    match fits && !name.contains(is_reserved) && ![".", ".."].contains(&name) {
        true => Ok(()),
        false => Err(Error::BadName(name.to_owned())),
    }
}

fn outcome(name: &str, action: Action) -> Result<Outcome> {
    let host = Host::read()?;
    let interface = describe(&host, host.interface(name)?);
    Ok(Outcome { name: name.to_owned(), action, interface: Some(interface) })
}
