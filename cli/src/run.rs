//! `ibvrs run`: becomes another program, on our libraries.
//!
//! The program replaces this process, so its signals, terminal, process id and exit status need
//! no passing on, and a launcher such as `srun` or `mpirun` sees no process in between. Only
//! the options that judge or record a job need a `supervisor`.

mod check;
mod emulation;
mod fallback;
mod host;
mod supervisor;
mod symbols;
mod trace;
mod traffic;
mod ucx;
mod view;

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result, ensure};
use clap::Args;
use ibvrs_layers::Mode;

use self::emulation::Adapter;
pub use self::{emulation::is_running as is_emulated, fallback::report_obstacles};
use crate::libdir::{self, Preloads};
use crate::{fault::number, inherited, shm};

/// The program could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {}", program.display())]
struct ExecError {
    program: OsString,
    source: io::Error,
}

#[derive(Args)]
pub struct Run {
    /// Offer the shared-memory device shm0
    #[arg(long, overrides_with = "no_shm")]
    shm: bool,
    /// Do not offer shm0
    #[arg(long)]
    no_shm: bool,
    #[command(flatten)]
    host: host::Options,
    /// Fail if the program and its children move no byte over shm0, and print what they move
    #[arg(long, conflicts_with_all = ["no_shm", "rdma_core"])]
    require_traffic: bool,
    /// Say on standard error why a verbs call or a work request fails
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    checks: check::Options,
    /// Write a timeline of calls, requests and connections to this file, for Perfetto
    #[arg(long, value_name = "FILE", conflicts_with = "rdma_core")]
    trace: Option<PathBuf>,
    /// Keep the counters that `ibvrs top` shows
    #[arg(long, conflicts_with = "rdma_core")]
    top: bool,
    /// Offer an emulated adapter in place of the machine's: mlx5, mlx5-roce, efa or efa-old
    #[arg(long, value_name = "ADAPTER", value_parser = Adapter::parse)]
    emulate: Option<Adapter>,
    /// Choose the order in which an emulated EFA delivers SRD messages [default: 0]
    #[arg(long, requires = "emulate", value_parser = number::<u64>)]
    seed: Option<u64>,
    /// Leave the program on rdma-core's libraries, with the emulated adapter
    #[arg(long, requires = "emulate", conflicts_with_all = ["shm", "explain"])]
    rdma_core: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Run {
    /// Executes the program, and so returns only on failure.
    pub fn execute(self) -> Result<Infallible> {
        let (program, arguments) = self.command.split_first().context("no program to run")?;
        let asks = self.shm || self.host.are_given();
        let chosen = (asks || self.no_shm).then_some(asks);
        let (shm, kernel) = self.survey(chosen.or_else(shm::setting))?;
        ensure!(
            shm || !self.require_traffic,
            "--require-traffic counts what crosses shm0, which is off; add --shm"
        );
        let needs_c_provider = kernel.as_ref().is_some_and(|it| it.needs_c_provider);
        let libdir = libdir::unpack()?;

        let mut command = Command::new(program);
        inherited::pass_on(command.args(arguments));
        let flags = [
            ("--require-traffic", self.require_traffic),
            ("--check", self.checks.check),
            ("--trace", self.trace.is_some()),
            ("--top", self.top),
        ];
        let demand =
            fallback::demand(chosen, self.explain).or(flags.iter().find(|it| it.1).map(|it| it.0));
        let job = fallback::Job { program, demand, shm, needs_c_provider };
        let fallback = if self.rdma_core { None } else { job.fallback(&libdir)? };
        let verbs = !self.rdma_core && fallback.is_none();
        if let Some(fallback) = fallback {
            say(&fallback);
            fallback.apply_to(&mut command);
        }
        if verbs {
            command.env(shm::VARIABLE, if shm { "1" } else { "0" });
        }
        if verbs && self.explain {
            command.env("IBVRS_LOG", "warn");
        }
        if verbs || self.emulate.is_some() {
            let is_native = env::var_os("IBVRS_PROVIDERS").is_some_and(|it| it == "native");
            let efa = self.emulate.map_or(is_native, Adapter::is_efa);
            libdir
                .apply(&mut command, Preloads { verbs, efa, view: shm || self.emulate.is_some() });
        }
        let adapters = (verbs && shm).then(|| self.host.apply_to(&mut command)).transpose()?;
        if adapters.is_some() && self.emulate.is_none() && kernel.is_some_and(|it| !it.has_devices)
        {
            ucx::apply_to(&mut command);
        }
        command.envs(self.top.then_some((Mode::TOP, "1")));
        self.supervise(&mut command)?;
        let emulated =
            self.emulate.map(|it| it.start(self.seed.unwrap_or(0), &mut command)).transpose()?;
        view::apply_to(&mut command, &adapters.unwrap_or_default(), emulated);
        Err(ExecError { program: program.clone(), source: command.exec() }.into())
    }

    /// Returns in a child, if any option needs this process to stay.
    fn supervise(&self, command: &mut Command) -> Result<()> {
        if !self.require_traffic && !self.checks.check && self.trace.is_none() {
            return Ok(());
        }
        let (folder, mut observers) =
            (supervisor::folder()?, Vec::<Box<dyn supervisor::Observer>>::new());
        if self.require_traffic {
            observers.push(Box::new(traffic::Counter::new(folder.path(), command)?));
        }
        if let Some(file) = &self.trace {
            observers.push(Box::new(trace::Tracer::new(file, folder.path(), command)?));
        }
        if self.checks.check {
            observers.push(Box::new(check::Checker::new(&self.checks, folder.path(), command)?));
        }
        supervisor::supervise(folder, observers)
    }

    /// Whether the program gets shm0, and what the machine has, where that counts.
    fn survey(&self, chosen: Option<bool>) -> Result<(bool, Option<shm::Kernel>)> {
        if self.emulate.is_some() {
            return Ok((chosen.unwrap_or(false), None));
        }
        let kernel = shm::Kernel::survey();
        // If the search fails, so will the program's own, should it make one.
        if let Some(chosen) = chosen {
            return Ok((chosen, kernel.ok()));
        }
        let kernel = kernel?;
        if let Some(hidden) = &kernel.hidden_adapter {
            say(format_args!("{hidden}; shm0 stays off without --shm"));
        }
        Ok((kernel.lacks_rdma(), Some(kernel)))
    }
}

/// One write, so that the ranks of a job do not mix their lines. The program runs even if it fails.
fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("ibvrs: {line}\n").as_bytes());
}

/// The status for a failure of [`Run::execute`], as `env(1)` has them: apart from what programs return.
pub fn exit_code(error: &Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref::<ExecError>() {
        Some(error) if error.source.kind() == ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    })
}
