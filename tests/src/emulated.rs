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
        self.run_with("", adapter, program)
    }

    /// The same with more options of `ibvrs run`.
    pub fn run_with(self, options: &str, adapter: &str, program: impl AsRef<OsStr>) -> Program {
        /// Many programs link Debian's libmlx5, which would then drive the device.
        const PRELOAD: &str = r#"LD_PRELOAD=$LD_PRELOAD:$0 exec "$@""#;

        let run = Program::new(ibvrs())
            .options(&format!("run {options} --emulate"))
            .arg(adapter)
            .arg("--");
        let Self::C(release) = self else {
            return run.arg(program).on(Library::Ours).env("IBVRS_PROVIDERS", "native");
        };
        let (release, vendor) =
            (Release::new(release), adapter.split('-').next().unwrap_or(adapter));
        let run = match vendor {
            "mlx5" => run.options("sh -c").arg(PRELOAD).arg(release.provider(vendor)),
            _ => run,
        };
        release.hosted(vendor, run.arg(program))
    }
}
