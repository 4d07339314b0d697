//! `ibvrs`: runs RDMA programs on libibverbs-rs, examines devices, and disturbs shm0.
//!
//! This file is the command line. Each command has a module, and `docs/ibvrs.md` is the manual.

mod compare;
mod demo;
mod devices;
mod discovery;
mod doctor;
mod events;
mod fault;
mod hosts;
mod info;
mod inherited;
mod libdir;
mod listing;
mod private_folder;
mod ps;
mod run;
mod shm;
mod top;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use ibvrs_cli::manual;

#[derive(Parser)]
#[command(version, about)]
#[command(after_help = "The manual is docs/ibvrs.md. See also libibverbs-rs(7) and ibvrs-shm(7).")]
enum Command {
    /// Run a program and its children on libibverbs-rs
    #[command(after_help = "By default, shm0 is on only where the machine has no RDMA device.")]
    Run(run::Run),
    /// The process that `run` starts to try the machine's providers
    #[command(hide = true)]
    RunChild,
    /// Print the folder that holds the libraries, for LD_LIBRARY_PATH
    Libdir,
    /// List the devices that a program sees under `ibvrs run`
    Devices {
        /// Print JSON, whose fields are stable, instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Show ports with their GID and P_Key tables, and the GID index to use
    Info {
        /// Only this device
        device: Option<String>,
        /// Print JSON, whose fields are stable, instead of tables
        #[arg(long)]
        json: bool,
    },
    /// Follow the asynchronous events of devices and their ports
    Events {
        /// Only this device
        device: Option<String>,
        /// Print a JSON object, whose fields are stable, on each line
        #[arg(long)]
        json: bool,
    },
    /// Find out why RDMA does not work here, and how to fix it
    #[command(after_help = "The exit status is 1 if any finding is an error.")]
    Doctor {
        /// Print JSON, whose fields are stable, instead of a table
        #[arg(long)]
        json: bool,
    },
    /// The process that `doctor` starts
    #[command(hide = true)]
    DoctorChild,
    /// Run the conformance suite under an adapter's C provider and under ours, and show what differs
    #[command(after_help = "The exit status is 1 if a case passes under the C provider and fails \
                            under ours. The suite needs make, a C compiler and rdma-core's headers.")]
    Compare {
        /// The suite's options and patterns, such as `-d mlx5_0 'data.*'`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// List the processes and QPs on shm0's fabric, with their counters
    Ps {
        /// Print JSON, whose fields are stable, instead of tables
        #[arg(long)]
        json: bool,
    },
    /// List the hosts on shm0's fabric, with their ports, addresses, counters and broken links
    Hosts {
        /// Print JSON, whose fields are stable, instead of tables
        #[arg(long)]
        json: bool,
    },
    /// Show the QPs of running programs on any device, with their depths, rates and times
    #[command(
        after_help = "A program shows here if `ibvrs run` has started it with --top, --check, --explain or --trace."
    )]
    Top(top::Top),
    /// Make shm0 fail under the programs that are using it
    #[command(after_help = "IBVRS_FABRIC chooses the fabric.")]
    Fault(fault::Injection),
    /// Move checked data between two processes on shm0, and print latency and bandwidth
    Demo,
    /// One of the processes that `demo` starts
    #[command(hide = true)]
    DemoChild {
        parent: i32,
        #[command(subcommand)]
        role: demo::Role,
    },
    /// Write the manual pages and shell completions, for `make`
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

impl Command {
    fn execute(self, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Run(run) => match run.execute()? {},
            Self::RunChild => run::report_obstacles(out),
            Self::Libdir => {
                out.write_all(libdir::unpack()?.path().as_os_str().as_bytes())?;
                Ok(writeln!(out)?)
            }
            Self::Devices { json } => devices::print(json, out),
            Self::Info { device, json } => info::print(device.as_deref(), json, out),
            Self::Events { device, json } => events::follow(device.as_deref(), json, out),
            Self::Doctor { json } => doctor::run(json, out),
            Self::DoctorChild => doctor::initiate(out),
            Self::Compare { options } => compare::run(&options, out),
            Self::Ps { json } => ps::print(json, out),
            Self::Hosts { json } => hosts::print(json, out),
            Self::Top(top) => top.show(out),
            Self::Fault(fault) => fault.inject(),
            Self::Demo => demo::run(out),
            Self::DemoChild { parent, role } => role.play(parent, out),
            Self::Generate { folder } => manual::generate("ibvrs", &Self::command(), &folder),
        }
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    let runs_a_program = matches!(command, Command::Run(_));
    let Err(error) = command.execute(&mut io::stdout()) else { return ExitCode::SUCCESS };
    ibvrs_cli::complain("ibvrs", &error);
    if runs_a_program { run::exit_code(&error) } else { ExitCode::FAILURE }
}
