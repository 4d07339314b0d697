//! Releases of rdma-core, one for each layout of the providers' private ABI that can be installed.

use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::lab::lab_file;
use crate::library::Library;
use crate::prepared::prepared;
use crate::program::Program;
use crate::shell::stdout_of;

/// An installed release of rdma-core.
#[derive(Clone, Debug)]
pub struct Release {
    /// The folder of `libibverbs.so.1`.
    libraries: PathBuf,
    tools: PathBuf,
}

impl Release {
    /// Debian 12's own.
    pub const DEBIAN: u32 = 44;

    /// Debian's, or one of those that `tests/lab/releases` installs.
    /// Call it before [`Guest::run`](crate::Guest::run).
    #[must_use]
    pub fn new(number: u32) -> Self {
        if number == Self::DEBIAN {
            let libraries = format!("/usr/lib/{ARCH}-linux-gnu").into();
            return Self { libraries, tools: "/usr/bin".into() };
        }
        let prefix = Self::package(&number.to_string());
        Self { libraries: prefix.join("lib"), tools: prefix.join("bin") }
    }

    /// The prefix of anything that `tests/lab/releases` installs, such as `ucx`.
    #[must_use]
    pub fn package(name: &str) -> PathBuf {
        prepared("releases", || stdout_of(&mut Command::new(lab_file("releases"))).into())
            .join(name)
    }

    /// One of its programs, such as `ibv_devinfo`. conda-forge's have an `RPATH`.
    #[must_use]
    pub fn tool(&self, name: &str) -> PathBuf {
        self.tools.join(name)
    }

    /// The files of all its providers.
    #[must_use]
    pub fn providers(&self) -> Vec<PathBuf> {
        let folder = fs::read_dir(self.libraries.join("libibverbs")).expect("the release's folder");
        folder.map(|entry| entry.expect("a folder entry").path()).collect()
    }

    /// The file of one provider, such as `rxe`.
    #[must_use]
    pub fn provider(&self, name: &str) -> PathBuf {
        let start = format!("{}-rdmav", self.stem(name).display());
        let found =
            self.providers().into_iter().find(|file| file.to_string_lossy().starts_with(&start));
        found.unwrap_or_else(|| panic!("there is no {start}*"))
    }

    /// What `RDMAV_DRIVERS` calls that provider.
    #[must_use]
    pub fn stem(&self, name: &str) -> PathBuf {
        self.libraries.join(format!("libibverbs/lib{name}"))
    }

    /// Puts `program` on our libraries and on one provider of this release, and no other.
    pub fn hosted(&self, name: &str, program: Program) -> Program {
        let program = program.on(Library::Hosted).env("RDMAV_DRIVERS", self.stem(name));
        program.opening([self.provider(name)])
    }

    /// Puts `program` on this release's own libraries.
    pub fn original(&self, program: Program) -> Program {
        program.on_release_in(self.libraries.clone())
    }
}
