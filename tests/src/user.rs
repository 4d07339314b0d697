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
use crate::shell::{bash, stdout_of};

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
        self.run_through(&self.home().join("ibvrs"), program)
    }

    /// The same with these options of `ibvrs run`, and always with shm0.
    pub fn ibvrs_run_with(&self, options: &str, program: impl AsRef<OsStr>) -> Program {
        let run =
            Program::new(self.home().join("ibvrs")).options(&format!("run --shm {options} --"));
        self.launch(run.arg(program), &self.libdir)
    }

    /// The same through another copy of `ibvrs`.
    pub fn run_through(&self, ibvrs: &Path, program: impl AsRef<OsStr>) -> Program {
        let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut d| d.next().is_some());
        let run = Program::new(ibvrs).options(if has_rdma { "run --shm --" } else { "run --" });
        self.launch(run.arg(program), &self.libdir)
    }

    /// `program` with shm0, on the libraries in `folder`, which only `LD_LIBRARY_PATH` names.
    pub fn run_on(&self, folder: &Path, program: impl AsRef<OsStr>) -> Program {
        let program = Program::new(program).env("LD_LIBRARY_PATH", folder).env("IBVRS_SHM", "1");
        self.launch(program, folder)
    }

    /// As [`shell`](crate::shell()), in the home folder and with none of the test's environment.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut bash = bash(script);
        log_in(bash.env_clear(), self.uid, self.home());
        stdout_of(&mut bash)
    }

    fn launch(&self, program: Program, libdir: &Path) -> Program {
        let program = program.env("IBVRS_FABRIC", self.fabric_name()).in_fabric(self.fabric());
        program.launched_by(self.uid, self.home().to_owned(), libdir.to_owned())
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
