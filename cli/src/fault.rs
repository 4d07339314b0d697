//! `ibvrs fault`: makes shm0 fail under the programs that are using it.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use clap_num::maybe_hex;
use libibverbs_rs::Failure;
use libibverbs_rs::shm::{Fabric, Links, Ports};

/// The names are those of `enum ibv_wc_status`.
const FAILURES: [(&str, Failure); 11] = [
    ("retry-exc", Failure::RetryExceeded),
    ("rnr-retry-exc", Failure::RnrRetryExceeded),
    ("rem-access", Failure::RemoteAccess),
    ("rem-inv-req", Failure::RemoteInvalidRequest),
    ("rem-op", Failure::RemoteOperation),
    ("loc-len", Failure::LocalLength),
    ("loc-prot", Failure::LocalProtection),
    ("loc-qp-op", Failure::LocalQpOperation),
    ("bad-resp", Failure::BadResponse),
    ("fatal", Failure::Fatal),
    ("general", Failure::General),
];

/// A fault, and where it is aimed.
#[derive(Args)]
pub struct Injection {
    #[command(subcommand)]
    fault: Fault,
    /// Only this host: its name, what `hostname` prints there, or one of its addresses
    #[arg(long, global = true)]
    host: Option<String>,
    /// Only this device, such as shm1. Of a link, that may be either end
    #[arg(long, global = true)]
    device: Option<String>,
    /// Only this port of a device
    #[arg(long, global = true, value_name = "NUMBER", value_parser = number::<u8>)]
    port: Option<u8>,
}

#[derive(Args)]
struct Ends {
    /// The links between the two hosts, between one and all others, or else all links
    #[arg(value_name = "HOST", num_args = 0..=2, action = clap::ArgAction::Set)]
    hosts: Vec<String>,
    /// Only the direction that leaves the first host
    #[arg(long)]
    one_way: bool,
}

#[derive(Subcommand)]
enum Fault {
    /// Take the port down
    PortDown,
    /// Bring the port up again
    PortUp,
    /// Set an entry of the GID table
    Gid {
        /// From 0 to 7, or on Ethernet to 63
        #[arg(value_parser = number::<u32>)]
        index: u32,
        /// Written as an IP address; :: empties the entry
        #[arg(value_parser = |text: &str| text.trim().parse::<IpAddr>())]
        gid: IpAddr,
    },
    /// Set an entry of the P_Key table
    Pkey {
        /// From 0 to 7
        #[arg(value_parser = number::<u16>)]
        index: u16,
        /// Such as 0x8001; 0 empties the entry
        #[arg(value_parser = number::<u16>)]
        pkey: u16,
    },
    /// Put a QP into the error state
    Qp {
        /// As `ibvrs ps` lists it, or in hexadecimal after 0x
        #[arg(value_parser = number::<u32>)]
        number: u32,
    },
    /// Fail a send request that is still to come
    Request {
        /// Which one, counting from now
        #[arg(default_value = "1")]
        nth: NonZeroU32,
        /// Count only this QP's requests
        #[arg(long, value_name = "NUMBER", value_parser = number::<u32>)]
        qp: Option<u32>,
        /// The status of its completion
        #[arg(long, default_value = FAILURES[0].0, value_parser = failure())]
        status: Failure,
    },
    /// Remove the device
    Remove,
    /// Let a removed device be opened again
    Restore,
    /// Cut links
    Cut(Ends),
    /// Mend links: they are no longer cut, slow or lossy
    Heal(Ends),
    /// Make links slow
    Delay {
        /// For each direction, such as 200us or 5ms
        #[arg(value_parser = delay)]
        time: Duration,
        #[command(flatten)]
        ends: Ends,
    },
    /// Make links lose datagrams
    Drop {
        /// Such as 5% or 0.05
        #[arg(value_parser = share)]
        share: f64,
        #[command(flatten)]
        ends: Ends,
        /// The same seed loses the same datagrams
        #[arg(long, default_value = "0", value_parser = number::<u64>)]
        seed: u64,
    },
}

pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    T::try_from(maybe_hex(text.trim())?).map_err(|_| "it is too large".to_owned())
}

fn delay(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&text.trim().to_lowercase())
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse().ok().map(|number: f64| number / whole);
    share.filter(|it| (0.0..=1.0).contains(it)).ok_or("a share is from 0 to 1, or from 0% to 100%")
}

fn failure() -> impl TypedValueParser<Value = Failure> {
    PossibleValuesParser::new(FAILURES.map(|(name, _)| name)).try_map(|given| {
        let found = FAILURES.into_iter().find(|(name, _)| *name == given);
        found.map(|(_, failure)| failure).ok_or("no such status")
    })
}

impl Injection {
    pub fn inject(self) -> Result<()> {
        let fabric = Fabric::attach()?;
        let (ports, links) = (self.ports(&fabric), |ends| self.links(&fabric, ends));
        Ok(match self.fault {
            Fault::PortDown => ports.take_down(),
            Fault::PortUp => ports.bring_up(),
            Fault::Gid { index, gid } => ports.set_gid(index, Some(gid.into())),
            Fault::Pkey { index, pkey } => ports.set_pkey(index, Some(pkey.into())),
            Fault::Qp { number } => ports.fail_qp(number),
            Fault::Request { nth, qp, status } => ports.fail_request(nth, qp, status),
            Fault::Remove => ports.remove_devices(),
            Fault::Restore => ports.restore_devices(),
            Fault::Cut(ref ends) => links(ends)?.cut(),
            Fault::Heal(ref ends) => links(ends)?.heal(),
            Fault::Delay { time, ref ends } => links(ends)?.set_delay(time),
            Fault::Drop { share, ref ends, seed } => links(ends)?.set_loss(share, seed),
        }?)
    }

    fn ports<'a>(&self, fabric: &'a Fabric) -> Ports<'a> {
        let ports = self.host.iter().fold(fabric.ports(), |it, host| it.host(host));
        let ports = self.device.iter().fold(ports, |it, device| it.device(device));
        self.port.into_iter().fold(ports, Ports::port)
    }

    /// `--host` counts as the first host.
    fn links<'a>(&self, fabric: &'a Fabric, ends: &Ends) -> Result<Links<'a>> {
        let hosts = Vec::from_iter(self.host.iter().chain(&ends.hosts));
        ensure!(hosts.len() <= 2, "a link has two hosts, not {}", hosts.len());
        let links = match hosts[..] {
            [host, peer] => fabric.links().between(host, peer),
            [host] => fabric.links().host(host),
            _ => fabric.links(),
        };
        let links = self.device.iter().fold(links, |it, device| it.device(device));
        let links = self.port.into_iter().fold(links, Links::port);
        Ok(if ends.one_way { links.one_way() } else { links })
    }
}
