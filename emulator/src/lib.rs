//! Models of mlx5 and EFA adapters with their kernel drivers, for `ibvrs run --emulate`.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! A seccomp filter hands a program's commands to a helper process, which plays the kernel (`uverbs`, `cm`) and
//! the adapter (`mlx5` or `efa`). It reaches the program's memory through `/proc`. One thread runs it all.
//!
//! The adapters' layouts are declared here a second time, so that a mistake in a provider of ours does not
//! pass for being made twice. rdma-core's providers are the judges of these.

/// Declares structs that are read from bytes, and written as bytes.
macro_rules! layouts {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }
    )*};
}

#[macro_use]
mod report;

mod buffer;
mod cm;
mod efa;
mod mlx5;
mod process;
mod sandbox;
mod supervisor;
mod sysfs;
mod tree;
mod uverbs;

use std::{
    fs::{File, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use ibvrs_core::{Doing, Result};

use self::{efa::Efa, mlx5::Mlx5, uverbs::Adapter};
pub use self::{sandbox::check, tree::Tree};

/// What to emulate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Model {
    /// A ConnectX-5 with an InfiniBand port.
    Mlx5,
    /// The same with an Ethernet port.
    Mlx5Roce,
    /// A recent EFA.
    Efa,
    /// An EFA with two sub-CQs, and without wide entries.
    EfaOld,
}

/// How to emulate it.
#[derive(Debug)]
pub struct Options {
    /// The adapter.
    pub model: Model,
    /// Chooses the order in which SRD delivers.
    pub seed: u64,
    /// Gets a line for each command and each queue entry.
    pub trace: Option<File>,
}

/// A helper that serves this process and its descendants, until the last of them ends.
#[derive(Debug)]
pub struct Emulator {
    /// The folder that stands in for the RDMA parts of `/sys` and `/dev`.
    pub view: PathBuf,
    /// The helper's process, which must be allowed to reach the programs' memory.
    pub process: i32,
}

/// Starts the helper, and puts this process under its filter for good. There is only one thread.
pub fn start(options: Options) -> Result<Emulator> {
    match options.model {
        Model::Mlx5 => launch(Mlx5::new(false), options.trace),
        Model::Mlx5Roce => launch(Mlx5::new(true), options.trace),
        Model::Efa => launch(Efa::new(true, options.seed), options.trace),
        Model::EfaOld => launch(Efa::new(false, options.seed), options.trace),
    }
}

fn launch(adapter: impl Adapter, trace: Option<File>) -> Result<Emulator> {
    sandbox::check_host()?;
    let identity = adapter.identity();
    let folder = (tempfile::Builder::new().prefix("ibvrs-view-"))
        .permissions(Permissions::from_mode(0o755))
        .tempdir()
        .doing("make a temporary folder for the adapter's sysfs")?;
    let view = folder.path().canonicalize().doing("find the temporary folder")?;
    sysfs::write(&view, &identity).doing(format_args!("fill {}", view.display()))?;
    let process = sandbox::fork_helper(folder, trace, |listener, program, trace| {
        report::start(identity.name, trace);
        supervisor::run(adapter, &listener, program);
    })?;
    Ok(Emulator { view, process })
}
