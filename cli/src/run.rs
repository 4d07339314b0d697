//! `ibvrs run`: becomes another program, on our libraries.
//!
//! The program replaces this process, so its signals, terminal, process id and exit status need
//! no passing on, and a launcher such as `srun` or `mpirun` sees no process in between.

mod fallback;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result};

pub use self::fallback::report_obstacles;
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
    let demand = fallback::demand(shm, explain);
    let (shm, needs_c_provider) = match (shm.or_else(shm::setting), shm::Kernel::survey()) {
        // If the search fails, so will the program's own, should it make one.
        (Some(chosen), kernel) => (chosen, kernel.is_ok_and(|kernel| kernel.needs_c_provider)),
        (None, kernel) => {
            let kernel = kernel?;
            if let Some(hidden) = &kernel.hidden_adapter {
                say(format_args!("{hidden}; shm0 stays off without --shm"));
            }
            (kernel.lacks_rdma(), kernel.needs_c_provider)
        }
    };
    let libdir = libdir::unpack()?;

    let mut command = Command::new(program);
    inherited::pass_on(command.args(arguments));
    let job = fallback::Job { program, demand, shm, needs_c_provider };
    if let Some(fallback) = job.fallback(&libdir)? {
        say(&fallback);
        fallback.apply_to(&mut command);
    } else {
        libdir.apply_to(command.env(shm::VARIABLE, if shm { "1" } else { "0" }), shm);
        if explain {
            command.env("IBVRS_LOG", "warn");
        }
    }
    Err(ExecError { program: program.clone(), source: command.exec() }.into())
}

/// One write, so that the ranks of a job do not mix their lines. The program runs even if it fails.
fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("ibvrs: {line}\n").as_bytes());
}

/// The status for a failure of [`run`], as `env(1)` has them: apart from what programs return.
pub fn exit_code(error: &Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref::<ExecError>() {
        Some(error) if error.source.kind() == ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    })
}
