//! `ibvrs demo`: two processes exchange checked data on shm0 through `libibverbs.so.1`.
//!
//! This process only starts the two and prints what they measured. The [`initiator`] posts and
//! times the requests, the [`target`] plays the other end, and they keep in step by a
//! [`protocol`] on a socket. Both call the C interface, as any RDMA program does ([`verbs`]).

mod fabric;
mod initiator;
mod perftest;
mod protocol;
mod target;
mod verbs;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use ibvrs_cli::table;

use self::fabric::Fabric;
use self::initiator::Measurement;
use self::protocol::{BLOCK_BYTES, Channel, WORD_BYTES};

/// What a child of the demo does.
#[derive(clap::Subcommand)]
pub enum Role {
    Initiator,
    Target,
    /// Become another program
    Exec {
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

impl Role {
    /// Plays the role in a process that [`Fabric::start`] started.
    pub fn play(self, parent: i32, out: &mut impl Write) -> Result<()> {
        fabric::die_with(parent)?;
        let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        match self {
            Self::Initiator => Ok(serde_json::to_writer(out, &initiator::measure(channel)?)?),
            Self::Target => target::serve(channel),
            Self::Exec { program, arguments } => {
                Err(Command::new(program).args(arguments).exec().into())
            }
        }
    }
}

/// Runs the demo, and fails if any byte arrives wrong.
pub fn run(out: &mut impl Write) -> Result<()> {
    let fabric = Fabric::new()?;
    writeln!(out, "Two processes on shm0, through libibverbs.so.1, checking every byte:\n")?;
    let measurements = measure(&fabric)?;
    writeln!(out, "{}\n", tabulate("OPERATION", &measurements))?;

    if perftest::is_installed() {
        writeln!(out, "This machine's perftest, unmodified, on the same library and device:\n")?;
        writeln!(out, "{}\n", tabulate("PROGRAMS", &perftest::measure(&fabric)?))?;
    } else {
        writeln!(out, "With the package perftest installed, the demo runs that too.\n")?;
    }
    Ok(writeln!(out, "Run any RDMA program this way with: ibvrs run -- PROGRAM")?)
}

fn measure(fabric: &Fabric) -> Result<Vec<Measurement>> {
    let (left, right) = UnixStream::pair()?;
    let start = |role, socket| fabric.start([role], Stdio::from(OwnedFd::from(socket)));
    let (mut initiator, mut target) = (start("initiator", left)?, start("target", right)?);
    match (initiator.finish(), target.finish()) {
        (Ok(report), Ok(_)) => Ok(serde_json::from_str(&report)?),
        (Err(error), Ok(_)) => Err(error).context("the initiator failed"),
        (Ok(_), Err(error)) => Err(error).context("the target failed"),
        (Err(ours), Err(theirs)) => {
            bail!("both sides failed\n  initiator: {ours:#}\n  target: {theirs:#}")
        }
    }
}

fn tabulate(subject: &str, measurements: &[Measurement]) -> String {
    let latency = format!("LATENCY, {WORD_BYTES} B");
    let bandwidth = format!("BANDWIDTH, {} KiB", BLOCK_BYTES >> 10);
    let rows = measurements.iter().map(|Measurement { name, microseconds, mib_per_second }| {
        let bandwidth = mib_per_second.map_or("-".to_owned(), |rate| format!("{rate:.0} MiB/s"));
        [name.clone(), format!("{microseconds:.2} µs"), bandwidth]
    });
    table::render([subject, &latency, &bandwidth], &[&latency, &bandwidth], rows)
}
