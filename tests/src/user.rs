//! A user without privileges, on a machine without RDMA.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::geteuid;
use tempfile::TempDir;

use crate::library::ibvrs;
use crate::program::Program;
use crate::shell::stdout_of;

const NOBODY: u32 = 65_534;

/// An unprivileged user with an empty home, a copy of `ibvrs` and a shm0 fabric of their own.
///
/// It is the current user, or `nobody` when the tests run as root.
#[derive(Debug)]
pub struct OrdinaryUser {
    uid: u32,
    home: TempDir,
    libdir: PathBuf,
}

impl OrdinaryUser {
    /// Makes the home folder, which lasts as long as this value.
    #[must_use]
    #[allow(clippy::new_without_default, reason = "it builds the product and creates files")]
    pub fn new() -> Self {
        let uid = if geteuid().is_root() { NOBODY } else { geteuid().as_raw() };
        let home = TempDir::with_prefix("ibvrs-test-").expect("a temporary folder");
        chown(home.path(), Some(uid), None).expect("giving the folder away");
        let mut user = Self { uid, home, libdir: PathBuf::new() };
        let mut libdir = Command::new(user.install(&ibvrs()));
        log_in(libdir.arg("libdir"), uid, user.home());
        user.libdir = stdout_of(&mut libdir).into();
        user
    }

    /// The home folder, which is also where programs start.
    #[must_use]
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Copies a program into the home folder, as the checkout may be closed to this user.
    #[must_use]
    pub fn install(&self, program: &Path) -> PathBuf {
        // A copy made in this process could leak its descriptor into another test's fork, and
        // running it would then fail with ETXTBSY.
        stdout_of(Command::new("install").arg(program).arg(self.home()));
        self.home().join(program.file_name().expect("the path names a file"))
    }

    /// `ibvrs run -- PROGRAM`, with `--shm` only where a real device would keep shm0 off.
    pub fn ibvrs_run(&self, program: impl AsRef<OsStr>) -> Program {
        let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut d| d.next().is_some());
        Program::new(self.home().join("ibvrs"))
            .options(if has_rdma { "run --shm --" } else { "run --" })
            .arg(program)
            .env("IBVRS_FABRIC", self.fabric_name())
            .in_fabric(self.fabric())
            .launched_by(self.uid, self.home().to_owned(), self.libdir.clone())
    }

    fn fabric_name(&self) -> &OsStr {
        self.home().file_name().expect("the folder has a name")
    }

    fn fabric(&self) -> PathBuf {
        format!("/dev/shm/ibvrs-{}-{}", self.uid, self.fabric_name().display()).into()
    }
}

impl Drop for OrdinaryUser {
    fn drop(&mut self) {
        // A server that had to be killed leaves the folder behind.
        let _ = fs::remove_dir_all(self.fabric());
    }
}

/// Makes `command` run as `uid`, in `home`.
pub(crate) fn log_in(command: &mut Command, uid: u32, home: &Path) {
    if geteuid().is_root() {
        command.uid(uid).gid(uid);
    }
    command.current_dir(home).env("HOME", home).env("PATH", "/usr/local/bin:/usr/bin:/bin");
    for variable in ["XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"] {
        command.env_remove(variable);
    }
}
