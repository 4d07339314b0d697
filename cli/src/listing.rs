//! The devices with their ports and tables, as `ibvrs devices` and `ibvrs info` report them.
//!
//! The structs here are the JSON output, on which scripts depend. A field may be added, but none
//! is ever renamed, removed or given another meaning.

use std::io::Write;

use anyhow::Result;
use libibverbs_rs::{self as verbs, Context, GidEntry, GidFilter};
use serde::Serialize;

use crate::discovery::{self, Opened, Unusable};

#[derive(Serialize)]
pub struct Listing {
    devices: Vec<Device>,
    unusable: Vec<Unusable>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub guid: String,
    provider: String,
    hosted: bool,
    release: Option<u32>,
    pub transport: String,
    pub ports: Vec<Port>,
}

#[derive(Serialize)]
pub struct Port {
    pub number: u8,
    pub state: String,
    pub link_layer: String,
    pub lid: u16,
    pub mtu: u32,
    pub gid_index: Option<u32>,
    pub gids: Vec<Gid>,
    pub pkeys: Vec<PKey>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u32,
    pub gid: String,
    pub r#type: String,
    pub netdev: Option<String>,
}

#[derive(Serialize)]
pub struct PKey {
    pub index: usize,
    pub pkey: String,
    pub full_member: bool,
}

impl Listing {
    /// Lists the device called `name`, or all. Of all, one that fails to open or to answer is
    /// listed as unusable, and hides no other. P_Keys are slow to read, and left out unless asked for.
    pub fn query(name: Option<&str>, with_pkeys: bool) -> Result<Self> {
        let Opened { contexts, mut unusable } = discovery::open(name)?;
        let mut devices = Vec::new();
        for context in contexts {
            match Device::query(&context, with_pkeys) {
                Ok(device) => devices.push(device),
                Err(error) if name.is_some() => return Err(error.into()),
                Err(error) => unusable.push(Unusable::new(context.device().name(), error)),
            }
        }
        Ok(Self { devices, unusable })
    }

    /// Prints it for scripts, or for people with the usable devices as `render` lays them out.
    pub fn print(
        &self,
        json: bool,
        render: fn(&[Device]) -> String,
        out: &mut impl Write,
    ) -> Result<()> {
        if json {
            return Ok(writeln!(out, "{}", serde_json::to_string_pretty(self)?)?);
        }
        if self.devices.is_empty() {
            writeln!(
                out,
                "No usable RDMA device. IBVRS_SHM=1 adds shm0, which needs no hardware."
            )?;
        } else {
            writeln!(out, "{}", render(&self.devices))?;
        }
        Ok(self.unusable.iter().try_for_each(|device| writeln!(out, "{}", device.to_text()))?)
    }
}

impl Device {
    fn query(context: &Context, with_pkeys: bool) -> verbs::Result<Self> {
        let device = context.device();
        let ports =
            (1..=context.port_count()).map(|number| Port::of(&context.port(number)?, with_pkeys));
        Ok(Self {
            name: device.name().to_owned(),
            guid: device.guid().to_string(),
            provider: device.provider().to_owned(),
            hosted: device.is_hosted(),
            release: device.provider_release(),
            transport: device.transport().to_string(),
            ports: ports.collect::<verbs::Result<_>>()?,
        })
    }

    /// The provider, with its release if it is one in C.
    pub fn provider_text(&self) -> String {
        match self.release {
            Some(release) => format!("{} (rdma-core {release})", self.provider),
            None => self.provider.clone(),
        }
    }
}

impl Port {
    fn of(port: &verbs::Port, with_pkeys: bool) -> verbs::Result<Self> {
        let gids = port.gids().iter().map(|entry| Gid {
            index: entry.index(),
            gid: entry.gid().to_string(),
            r#type: entry.kind().to_string(),
            netdev: entry.netdev().map(str::to_owned),
        });
        let pkeys = if with_pkeys { port.try_pkeys()? } else { &[] };
        let pkeys = pkeys.iter().enumerate().filter(|(_, key)| key.partition() != 0);
        let pkeys = pkeys.map(|(index, key)| PKey {
            index,
            pkey: key.to_string(),
            full_member: key.is_full_member(),
        });
        Ok(Self {
            number: port.number(),
            state: port.state().to_string(),
            link_layer: port.link_layer().to_string(),
            lid: port.lid(),
            mtu: port.mtu(),
            gid_index: port.routable_gid(&GidFilter::new()).map(GidEntry::index),
            gids: gids.collect(),
            pkeys: pkeys.collect(),
        })
    }

    /// The LID, unless the port is on Ethernet or has met no subnet manager.
    pub fn assigned_lid(&self) -> Option<u16> {
        Some(self.lid).filter(|&lid| lid != 0)
    }
}
