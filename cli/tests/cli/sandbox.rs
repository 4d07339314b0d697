//! An empty home and temporary folder to run `ibvrs` in, and helpers to judge what it does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

pub const IBVRS: &str = env!("CARGO_BIN_EXE_ibvrs");

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::with_prefix("ibvrs-cli-").unwrap());
        for name in ["", "home", "tmp"] {
            sandbox.folder(name, 0o755);
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// Creates a folder, or changes its mode.
    pub fn folder(&self, name: &str, mode: u32) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    }

    /// `program`, with nothing of the caller's environment.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.path("")).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.path("home")).env("TMPDIR", self.path("tmp"));
        command.env("IBVRS_FABRIC", self.path("fabric"));
        command
    }

    /// `ibvrs` with these arguments, which are split at spaces.
    pub fn ibvrs(&self, arguments: &str) -> Command {
        let mut command = self.command(IBVRS);
        command.args(arguments.split_whitespace());
        command
    }

    /// `ibvrs run OPTIONS -- sh -c SCRIPT`.
    pub fn shell(&self, options: &str, script: &str) -> Command {
        let mut command = self.ibvrs(&format!("run {options} -- sh -c"));
        command.arg(script);
        command
    }

    pub fn libdir(&self) -> PathBuf {
        stdout(&mut self.ibvrs("libdir")).into()
    }

    /// Compiles `source` to the file `name`, with options that are split at spaces.
    pub fn compile(&self, name: &str, source: &str, options: &str) -> PathBuf {
        fs::write(self.path("source.c"), source).unwrap();
        stdout(self.command("cc").args(["source.c", "-o", name]).args(options.split_whitespace()));
        self.path(name)
    }
}

#[track_caller]
pub fn output(command: &mut Command) -> Output {
    command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; see `tests/run install`"))
}

/// The standard output, less its last newline, of a command that must succeed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = output(command);
    assert!(status.success(), "{command:?}: {status}\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap().trim_end_matches('\n').to_owned()
}

/// Checks that a command exits with `code` and says `complaint` on standard error.
#[track_caller]
pub fn assert_fails(command: &mut Command, code: i32, complaint: &str) {
    let Output { status, stderr, .. } = output(command);
    let stderr = String::from_utf8_lossy(&stderr);
    assert_eq!(status.code(), Some(code), "{command:?}\n{stderr}");
    assert!(stderr.contains(complaint), "{command:?} did not say {complaint:?}:\n{stderr}");
}

/// The names in a folder, sorted.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|e| e.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}
