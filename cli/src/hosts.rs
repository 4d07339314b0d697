//! `ibvrs hosts`: the ports of shm0's fabric, and the links between them that have faults.
//!
//! The structs here are the JSON output, on which scripts depend. A field may be added, but none
//! is ever renamed, removed or given another meaning.

use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use ibvrs_cli::table;
use ibvrs_shm::{Fabric, Operator, PortReport};
use nix::errno::Errno;
use serde::Serialize;

#[derive(Default, Serialize)]
struct Listing {
    hosts: Vec<Host>,
    links: Vec<Link>,
}

#[derive(Serialize)]
struct Host {
    name: String,
    hostname: String,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    name: &'static str,
    state: &'static str,
    link_layer: &'static str,
    lid: u16,
    addresses: Vec<IpAddr>,
    sent_bytes: u64,
    received_bytes: u64,
}

#[derive(Serialize)]
struct Link {
    from_host: String,
    from_device: &'static str,
    to_host: String,
    to_device: &'static str,
    cut: bool,
    delay_us: u64,
    loss: f64,
}

/// Prints the listing, for scripts or for people.
pub fn print(json: bool, out: &mut impl Write) -> Result<()> {
    let mut ports = match Operator::attach(&Fabric::from_env()?) {
        Err(error) if error.errno() == Errno::ENODEV => Vec::new(),
        operator => operator?.ports(),
    };
    ports.sort_by_key(|port| (port.host.clone(), port.guid));
    let hosts =
        ports.chunk_by(|a, b| ibvrs_shm::first_sibling(a.guid) == ibvrs_shm::first_sibling(b.guid));
    let mut listing = Listing {
        hosts: hosts.map(Host::of).collect(),
        links: ports.iter().flat_map(Link::from_port).collect(),
    };
    listing.links.sort_by_key(Link::row);
    let text = if json { serde_json::to_string_pretty(&listing)? } else { listing.to_text() };
    Ok(writeln!(out, "{text}")?)
}

impl Host {
    fn of(ports: &[PortReport]) -> Self {
        let device = |port: &PortReport| Device {
            name: port.device,
            state: match (port.is_removed, port.is_up) {
                (true, _) => "removed",
                (_, true) => "active",
                (_, false) => "down",
            },
            link_layer: if port.is_ethernet { "Ethernet" } else { "InfiniBand" },
            lid: port.lid,
            addresses: port.addresses.clone(),
            sent_bytes: port.traffic.sent_bytes,
            received_bytes: port.traffic.received_bytes,
        };
        let (name, hostname) = (ports[0].host.clone(), ports[0].node_name.clone());
        Self { name, hostname, devices: ports.iter().map(device).collect() }
    }
}

impl Link {
    fn from_port(port: &PortReport) -> impl Iterator<Item = Self> {
        port.links.iter().map(|(to_host, to_device, link)| Self {
            from_host: port.host.clone(),
            from_device: port.device,
            to_host: to_host.clone(),
            to_device,
            cut: link.is_cut,
            delay_us: link.delay().as_micros() as u64,
            loss: link.loss(),
        })
    }

    fn row(&self) -> [String; 3] {
        let faults = [
            self.cut.then(|| "cut".to_owned()),
            (self.delay_us != 0)
                .then(|| format!("takes {:?}", Duration::from_micros(self.delay_us))),
            (self.loss != 0.0).then(|| format!("loses {}%", (self.loss * 1e6).round() / 1e4)),
        ];
        [
            format!("{} {}", self.from_host, self.from_device),
            format!("{} {}", self.to_host, self.to_device),
            Vec::from_iter(faults.into_iter().flatten()).join(", "),
        ]
    }
}

impl Listing {
    fn to_text(&self) -> String {
        const HEADER: [&str; 8] =
            ["HOST", "DEVICE", "STATE", "LINK LAYER", "LID", "ADDRESS", "SENT", "RECEIVED"];

        if self.hosts.is_empty() {
            return "Nobody has shm0 open on this fabric.".to_owned();
        }
        let row = |host: &Host, it: &Device| {
            let address = it.addresses.first().map_or("-".to_owned(), IpAddr::to_string);
            let [lid, sent, received] =
                [it.lid.into(), it.sent_bytes, it.received_bytes].map(|it| it.to_string());
            [&host.name, it.name, it.state, it.link_layer, &lid, &address, &sent, &received]
                .map(str::to_owned)
        };
        let rows =
            self.hosts.iter().flat_map(|host| host.devices.iter().map(move |it| row(host, it)));
        let ports = table::render(HEADER, &["LID", "SENT", "RECEIVED"], rows);
        match self.links.is_empty() {
            true => ports,
            false => {
                ports
                    + "\n\n"
                    + &table::render(["FROM", "TO", "FAULT"], &[], self.links.iter().map(Link::row))
            }
        }
    }
}
