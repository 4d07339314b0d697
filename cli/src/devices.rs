//! `ibvrs devices`: the devices and ports that a program would see.
//!
//! The structs here are the JSON output, on which scripts depend. A field may be added, but none
//! is ever renamed, removed or given another meaning.

use std::io::Write;

use anyhow::{Context, Result};
use libibverbs_rs::{self as verbs, Discovery, Scan};
use serde::Serialize;

use crate::{libdir, shm, table};

#[derive(Serialize)]
struct Listing {
    devices: Vec<Device>,
    unusable: Vec<Unusable>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    guid: String,
    provider: String,
    hosted: bool,
    release: Option<u32>,
    transport: String,
    ports: Vec<Port>,
}

#[derive(Serialize)]
struct Port {
    number: u8,
    state: String,
    link_layer: String,
    lid: u16,
    mtu: u32,
    gids: Vec<Gid>,
}

#[derive(Serialize)]
struct Gid {
    index: u32,
    gid: String,
    r#type: String,
}

#[derive(Serialize)]
struct Unusable {
    name: String,
    reason: String,
}

/// Prints the listing, for scripts or for people.
pub fn print(json: bool, out: &mut impl Write) -> Result<()> {
    // C providers are reached as under `run`: through our library, and not the distribution's.
    let library = libdir::unpack()?.path().join("libibverbs.so.1");
    let discovery = Discovery::new().shm(shm::by_default()?);
    // SAFETY: it is the library that this program carries.
    #[allow(unsafe_code)]
    let scan = unsafe { discovery.library(library) }.scan();
    let listing = Listing::of(&scan.context("cannot look for RDMA devices")?);
    let text = if json { serde_json::to_string_pretty(&listing)? } else { listing.to_text() };
    Ok(writeln!(out, "{text}")?)
}

impl Listing {
    /// A device that fails to open or to answer is listed as unusable, and hides no other.
    fn of(scan: &Scan) -> Self {
        let mut listing = Self { devices: Vec::new(), unusable: Vec::new() };
        for device in scan.unusable() {
            listing.add_unusable(device.name(), device.reason().to_string());
        }
        for device in scan.devices() {
            match Device::query(device) {
                Ok(device) => listing.devices.push(device),
                Err(error) => listing.add_unusable(device.name(), format!("{error:#}")),
            }
        }
        listing
    }

    fn add_unusable(&mut self, name: &str, reason: String) {
        self.unusable.push(Unusable { name: name.to_owned(), reason });
    }

    fn to_text(&self) -> String {
        let header = ["DEVICE", "PORT", "STATE", "LINK LAYER", "MTU", "LID", "GUID", "PROVIDER"];
        let rows = self.devices.iter().flat_map(|device| {
            device.ports.iter().map(|port| {
                [
                    device.name.clone(),
                    port.number.to_string(),
                    port.state.clone(),
                    port.link_layer.clone(),
                    port.mtu.to_string(),
                    // Zero is no address: the port is on Ethernet, or has met no subnet manager.
                    if port.lid == 0 { "-".to_owned() } else { port.lid.to_string() },
                    device.guid.clone(),
                    match device.release {
                        Some(release) => format!("{} (rdma-core {release})", device.provider),
                        None => device.provider.clone(),
                    },
                ]
            })
        });
        let mut text = if self.devices.is_empty() {
            "No usable RDMA device. IBVRS_SHM=1 adds shm0, which needs no hardware.".to_owned()
        } else {
            table::render(header, &["PORT", "MTU", "LID"], rows)
        };
        for Unusable { name, reason } in &self.unusable {
            text += &format!("\n{name} is unusable: {reason}");
        }
        text
    }
}

impl Device {
    fn query(device: &verbs::Device) -> Result<Self> {
        let context = device.open()?;
        let ports = (1..=context.port_count()).map(|number| Ok(Port::of(&context.port(number)?)));
        Ok(Self {
            name: device.name().to_owned(),
            guid: device.guid().to_string(),
            provider: device.provider().to_owned(),
            hosted: device.is_hosted(),
            release: device.provider_release(),
            transport: device.transport().to_string(),
            ports: ports.collect::<Result<_>>()?,
        })
    }
}

impl Port {
    fn of(port: &verbs::Port) -> Self {
        let gids = port.gids().iter().map(|entry| Gid {
            index: entry.index(),
            gid: entry.gid().to_string(),
            r#type: entry.kind().to_string(),
        });
        Self {
            number: port.number(),
            state: port.state().to_string(),
            link_layer: port.link_layer().to_string(),
            lid: port.lid(),
            mtu: port.mtu(),
            gids: gids.collect(),
        }
    }
}
