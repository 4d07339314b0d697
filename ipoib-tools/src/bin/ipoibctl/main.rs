//! `ipoibctl`: shows, configures and debugs IP over InfiniBand.
//!
//! This file is the command line, and `docs/ipoib.md` is the manual.

mod text;

use std::{
    io::{self, Write},
    net::{AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand, builder::BoolishValueParser, value_parser};
use ipoib_tools::{
    check::check,
    configure::{self, Outcome, Settings},
    groups::groups,
    hardware::HardwareAddress,
    host::Host,
    join::join,
    link::Mode,
    list::list,
    mgid::{Group, LINK_LOCAL},
    partition::{Membership, Partition},
    resolve::{Request, resolve},
    watch::Watcher,
};
use nix::sys::signal::SigSet;
use serde::Serialize;

use crate::text::{Groups, Interfaces, Text};

#[derive(Parser)]
#[command(name = "ipoibctl", version, about, after_help = "The manual is docs/ipoib.md.")]
struct Arguments {
    /// Print JSON, whose fields are stable, instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the IPoIB interfaces
    List {
        /// Only this interface
        name: Option<String>,
    },
    /// Give an interface a child in a partition, unless it has one
    #[command(after_help = "A new child inherits its parent's mode and MTU, and is down.")]
    Add {
        /// The interface of a port, such as ib0
        parent: String,
        /// The P_Key in hexadecimal. Its membership bit is ignored
        #[arg(long, value_name = "KEY")]
        pkey: Partition,
        /// The child's name, instead of PARENT.8xxx. It allows a second child in one partition
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        settings: SettingArguments,
    },
    /// Delete a child, if it exists
    Del {
        /// The child, such as ib0.800a
        name: String,
    },
    /// Change an interface's settings: all that are given, or none
    #[command(mut_group("SettingArguments", |group| group.required(true)))]
    Set {
        /// The interface
        name: String,
        #[command(flatten)]
        settings: SettingArguments,
    },
    /// Say which interface would receive a connection request
    #[command(after_help = "The exit status is 1 if none would.")]
    Resolve {
        /// The RDMA device that the request arrives on
        #[arg(long)]
        device: String,
        /// The number of its port
        #[arg(long, value_name = "N")]
        port: u8,
        /// The request's P_Key in hexadecimal
        #[arg(long, value_name = "KEY")]
        pkey: Partition,
        /// The GID that it is sent to
        #[arg(long)]
        gid: Option<Ipv6Addr>,
        /// The IP address that it is for, which only breaks a tie
        #[arg(long, value_name = "ADDRESS")]
        ip: Option<IpAddr>,
    },
    /// Map an IP group to its multicast GID, or that back to the group
    Mgid {
        /// An IPv4 or IPv6 group, or `broadcast`; or, without --pkey, an MGID to read back
        #[arg(value_parser = group_address)]
        address: IpAddr,
        /// The P_Key in hexadecimal [default: 0xffff]
        #[arg(long, value_name = "KEY")]
        pkey: Option<Partition>,
        /// The scope of the link's broadcast group
        #[arg(long, default_value_t = LINK_LOCAL, value_parser = value_parser!(u8).range(..16))]
        scope: u8,
    },
    /// Explain a 20-byte hardware address
    Decode {
        /// As `ip link` or `ip neighbour` shows it
        address: HardwareAddress,
    },
    /// Show the multicast groups of the interfaces
    #[command(after_help = "Only debugfs shows which are joined, and those that are send-only.")]
    Mcast {
        /// Only those of this interface
        name: Option<String>,
    },
    /// Join a group, print its parameters, and stay in it until interrupted
    Join {
        /// An IPv4 or IPv6 group
        address: IpAddr,
        /// Join to send, and not to receive
        #[arg(long)]
        send_only: bool,
        /// The interface to join on, where several could
        #[arg(long, value_name = "NAME")]
        interface: Option<String>,
    },
    /// Find out why a link does not work
    #[command(after_help = "The exit status is 1 if anything is found.")]
    Check {
        /// Only this interface
        name: Option<String>,
    },
    /// Print changes of ports, LIDs, GIDs, P_Keys and interfaces as they happen
    Watch,
    /// Write the manual pages and shell completions, for `make`
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Args)]
struct SettingArguments {
    /// How to send to a single peer
    #[arg(long)]
    mode: Option<Mode>,
    /// The MTU in bytes
    #[arg(long)]
    mtu: Option<u32>,
    /// Whether to leave alone the groups that programs have joined themselves
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "on", hide_possible_values = true)]
    umcast: Option<bool>,
}

impl From<SettingArguments> for Settings {
    fn from(SettingArguments { mode, mtu, umcast }: SettingArguments) -> Self {
        Self { mode, mtu, umcast }
    }
}

fn group_address(text: &str) -> Result<IpAddr, AddrParseError> {
    if text == "broadcast" { Ok(Ipv4Addr::BROADCAST.into()) } else { text.parse() }
}

impl Arguments {
    fn execute(self) -> Result<ExitCode> {
        let out = Output { json: self.json };
        match self.command {
            Command::List { name } => {
                let host = Host::read()?;
                out.print(&Interfaces { interfaces: list(&host, name.as_deref())? })?;
                host.absence().into_iter().chain(host.unusable()).for_each(warn);
            }
            Command::Add { parent, pkey, name, settings } => {
                out.configure(|| configure::add(&parent, pkey, name.as_deref(), settings.into()))?;
            }
            Command::Del { name } => out.configure(|| configure::delete(&name))?,
            Command::Set { name, settings } => {
                out.configure(|| configure::set(&name, settings.into()))?;
            }
            Command::Resolve { device, port, pkey: partition, gid, ip } => {
                let answer =
                    resolve(&Host::read()?, &Request { device, port, partition, gid, ip })?;
                out.print(&answer)?;
                return Ok(status(answer.interface.is_some()));
            }
            Command::Mgid { address, pkey, scope } => {
                let read_back = match (address, pkey) {
                    (IpAddr::V6(mgid), None) => Group::of_mgid(mgid),
                    _ => None,
                };
                let map = || Group::new(address, pkey.unwrap_or(Partition::DEFAULT), scope);
                out.print(&read_back.map_or_else(map, Ok)?)?;
            }
            Command::Decode { address } => out.print(&address.decode())?,
            Command::Mcast { name } => {
                let host = Host::read()?;
                out.print(&Groups { groups: groups(&host, name.as_deref())? })?;
                host.absence().into_iter().for_each(warn);
            }
            Command::Join { address, send_only, interface } => {
                let joined = join(&Host::read()?, address, interface.as_deref(), send_only)?;
                out.print(&joined.grant)?;
                return Err(joined.hold().into());
            }
            Command::Check { name } => {
                let report = check(&Host::read()?, name.as_deref())?;
                out.print(&report)?;
                return Ok(status(report.findings.is_empty()));
            }
            Command::Watch => {
                let mut watcher = Watcher::new()?;
                let (ports, interfaces) = watcher.counts();
                eprintln!(
                    "ipoibctl: watching {ports} InfiniBand ports and {interfaces} interfaces"
                );
                loop {
                    watcher.wait()?.iter().try_for_each(|change| out.print(change))?;
                }
            }
            Command::Generate { folder } => {
                ibvrs_cli::manual::generate("ipoibctl", &Self::command(), &folder)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

struct Output {
    json: bool,
}

impl Output {
    /// JSON takes one line a report, so that those of `join` and `watch` can be read as they come.
    fn print(&self, report: &(impl Serialize + Text)) -> Result<()> {
        let text = if self.json { serde_json::to_string(report)? } else { report.text() };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    fn configure(&self, change: impl FnOnce() -> ipoib_tools::Result<Outcome>) -> Result<()> {
        // A signal between two steps would leave an interface half made.
        SigSet::all().thread_block()?;
        let outcome = change();
        SigSet::all().thread_unblock()?;
        let outcome = outcome?;
        self.print(&outcome)?;
        let lacks_key = outcome.interface.filter(|it| it.membership == Some(Membership::None));
        if let Some(interface) = lacks_key {
            warn(format_args!(
                "the port's P_Key table lacks partition {}, so {} gets no carrier until the subnet \
                 manager adds it",
                interface.partition, interface.name
            ));
        }
        Ok(())
    }
}

fn warn(warning: impl std::fmt::Display) {
    eprintln!("ipoibctl: warning: {warning}");
}

fn status(good: bool) -> ExitCode {
    if good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    Arguments::parse().execute().unwrap_or_else(|error| {
        ibvrs_cli::complain("ipoibctl", &error);
        ExitCode::FAILURE
    })
}
