//! The libraries that tests compare.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::checkout::CHECKOUT;
use crate::prepared::prepared;
use crate::shell::{shell, stdout_of};

/// Names the library that tests judge.
pub(crate) const LIBRARY_VARIABLE: &str = "IBVRS_TESTS_LIBRARY";

/// An implementation of `libibverbs.so.1` and `librdmacm.so.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// This project's, in the release build, with its native providers.
    Ours,
    /// This project's with `IBVRS_PROVIDERS=hosted`, on the distribution's C providers.
    Hosted,
    /// The distribution's.
    RdmaCore,
}

impl Library {
    /// Ours, unless `IBVRS_TESTS_LIBRARY` asks how `hosted` or `rdma-core` fares in the same test.
    #[must_use]
    pub fn under_test() -> Self {
        match env::var(LIBRARY_VARIABLE).as_deref() {
            Err(_) | Ok("ours") => Self::Ours,
            Ok("hosted") => Self::Hosted,
            Ok("rdma-core") => Self::RdmaCore,
            Ok(other) => panic!("{LIBRARY_VARIABLE} is ours, hosted or rdma-core, not {other}"),
        }
    }

    /// The folder to put in `LD_LIBRARY_PATH`, or `None` for the loader's own choice.
    #[must_use]
    pub fn folder(self) -> Option<PathBuf> {
        (self != Self::RdmaCore).then(|| {
            let ibvrs = ibvrs();
            prepared("libdir", || stdout_of(Command::new(ibvrs).arg("libdir")).into())
        })
    }
}

/// The folder of `ibvrs` and `ipoibctl`, if `IBVRS_TESTS_TOOLS` says that they are built already.
/// In any profile, `ibvrs` carries the release build of the libraries.
#[must_use]
pub fn built_tools() -> Option<PathBuf> {
    env::var_os("IBVRS_TESTS_TOOLS").map(PathBuf::from)
}

/// The `ibvrs` of [`built_tools`], or else the release build that users make.
#[must_use]
pub fn ibvrs() -> PathBuf {
    let build = || {
        let build = escargot::CargoBuild::new()
            .manifest_path(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.toml"))
            .package("ibvrs")
            .bin("ibvrs")
            .release();
        build.run().unwrap_or_else(|error| panic!("building ibvrs: {error}")).path().to_owned()
    };
    prepared("ibvrs", || built_tools().map_or_else(build, |folder| folder.join("ibvrs")))
}

/// The programs in `examples/`.
pub const EXAMPLES: [&str; 5] = ["pingpong", "kv_store", "kv_cache", "tokio_echo", "multicast"];

/// The folder of those. `tests/run` has built them beside the tools.
#[must_use]
pub fn examples() -> PathBuf {
    let build = || {
        let options = "--quiet --package ibvrs-examples --examples";
        shell(&format!("cd '{CHECKOUT}'; '{}' build {options}", env!("CARGO")));
        let test = env::current_exe().expect("the test's own path");
        test.ancestors().nth(3).expect("the target folder").join("debug")
    };
    prepared("examples", || built_tools().unwrap_or_else(build).join("examples"))
}
