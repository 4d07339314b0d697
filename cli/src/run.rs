//! `ibvrs run`: becomes another program, on our libraries.
//!
//! The program replaces this process, so its signals, terminal, process id and exit status need
//! no passing on, and a launcher such as `srun` or `mpirun` sees no process in between.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result};

use crate::{inherited, libdir, shm};

/// The program could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {}", program.display())]
struct ExecError {
    program: OsString,
    source: io::Error,
}

/// Executes `command`, and so returns only on failure. `shm` is the user's choice, if any.
pub fn run(shm: Option<bool>, explain: bool, command: &[OsString]) -> Result<Infallible> {
    let (program, arguments) = command.split_first().context("no program to run")?;
    let shm = shm.map_or_else(shm::by_default, Ok)?;

    let mut command = Command::new(program);
    command.args(arguments).env(shm::VARIABLE, if shm { "1" } else { "0" });
    libdir::unpack()?.apply_to(&mut command, shm);
    inherited::pass_on(&mut command);
    if explain {
        command.env("IBVRS_LOG", "warn");
    }
    Err(ExecError { program: program.clone(), source: command.exec() }.into())
}

/// The status for a failure of [`run`], as `env(1)` has them: apart from what programs return.
pub fn exit_code(error: &Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref::<ExecError>() {
        Some(error) if error.source.kind() == ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    })
}
