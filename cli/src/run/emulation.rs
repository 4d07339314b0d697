//! `ibvrs run --emulate`: gives the program an adapter that the machine does not have.

use std::{env, fs::File, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use ibvrs_emulator::{Model, Options};

/// Names a file that gets a line for each command and each queue entry.
const TRACE: &str = "IBVRS_EMULATOR_TRACE";
/// What the preloaded library reads.
const PROCESS: &str = "IBVRS_EMULATOR";

#[derive(Clone, Copy, ValueEnum)]
pub enum Adapter {
    /// A ConnectX-5 with an InfiniBand port
    Mlx5,
    /// A ConnectX-5 with an Ethernet port
    Mlx5Roce,
    /// An Elastic Fabric Adapter
    Efa,
    /// An early one, with two rings in each CQ and no wide entries
    EfaOld,
}

impl Adapter {
    /// For `--emulate`. A value from a script or a file may have spaces around it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let names = Self::value_variants().iter().filter_map(Self::to_possible_value);
        let names = Vec::from_iter(names.map(|it| it.get_name().to_owned()));
        Self::from_str(text.trim(), true)
            .map_err(|_| format!("the adapters are {}", names.join(", ")))
    }

    pub fn is_efa(self) -> bool {
        matches!(self, Self::Efa | Self::EfaOld)
    }

    /// Starts the emulator for this process, which is to become `command`, and returns its view.
    pub fn start(self, seed: u64, command: &mut Command) -> Result<PathBuf> {
        ensure!(env::var_os(PROCESS).is_none(), "--emulate cannot be used under another --emulate");
        let model = match self {
            Self::Mlx5 => Model::Mlx5,
            Self::Mlx5Roce => Model::Mlx5Roce,
            Self::Efa => Model::Efa,
            Self::EfaOld => Model::EfaOld,
        };
        let trace = env::var_os(TRACE).filter(|path| !path.is_empty());
        let trace = trace.map(|path| {
            File::create(&path).with_context(|| format!("cannot write {TRACE}, {}", path.display()))
        });
        let emulator = ibvrs_emulator::start(Options { model, seed, trace: trace.transpose()? })?;
        command.env(PROCESS, emulator.process.to_string()).env_remove("SYSFS_PATH");
        Ok(emulator.view)
    }
}

/// Whether this process is a program of an emulator's.
pub fn is_running() -> bool {
    env::var_os(PROCESS).is_some()
}
