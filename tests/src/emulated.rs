//! Programs on the adapters of `ibvrs run --emulate`.

use std::ffi::OsStr;

use crate::library::{Library, ibvrs};
use crate::program::Program;
use crate::release::Release;

/// What drives an emulated adapter, behind our library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// Our own provider.
    Native,
    /// The C provider of this release of rdma-core.
    C(u32),
}

impl Driver {
    /// `ibvrs run --emulate ADAPTER -- PROGRAM`, which must open this driver's provider and no other.
    pub fn run(self, adapter: &str, program: impl AsRef<OsStr>) -> Program {
        let run =
            Program::new(ibvrs()).options("run --emulate").arg(adapter).arg("--").arg(program);
        match self {
            Self::Native => run.on(Library::Ours).env("IBVRS_PROVIDERS", "native"),
            Self::C(release) => {
                let vendor = adapter.split('-').next().unwrap_or(adapter);
                Release::new(release).hosted(vendor, run)
            }
        }
    }
}
