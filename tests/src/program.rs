//! One run of a program under test.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fmt, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::library::Library;
use crate::loader::{CM, Loaded, Providers, Sources};
use crate::shell::INSTALL_HINT;

/// The exit statuses of coreutils' `timeout`.
const TIMED_OUT: i32 = 124;
const NOT_FOUND: i32 = 127;

/// What chooses libraries and providers, and so is not inherited.
const CHOOSING_VARIABLES: [&str; 5] = [
    "LD_LIBRARY_PATH",
    "IBVRS_PROVIDERS",
    "IBVRS_PROVIDER_RELEASE",
    "RDMAV_DRIVERS",
    "IBV_DRIVERS",
];

/// How a program comes by its libraries.
#[derive(Clone, Debug)]
enum Loading {
    /// Through `LD_LIBRARY_PATH`, or the loader's default.
    Path { verbs: Library, cm: Library },
    /// Through `LD_LIBRARY_PATH`, from another release of rdma-core in this folder.
    Release(PathBuf),
    /// By its own means, such as `ibvrs run`, which must pick this folder.
    Launcher(PathBuf),
}

/// A program to run on [`Library::under_test`], with a time limit of 60 seconds.
///
/// Every run is checked against the dynamic loader's log, children included: it fails unless the
/// chosen libibverbs and librdmacm were the only ones loaded. [`Library::Ours`] must open no C
/// provider and the others at least one, unless [`Program::opening`] names them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Program {
    words: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    loading: Loading,
    providers: Option<Providers>,
    seconds: u32,
    user: Option<(u32, PathBuf)>,
    fabric: Option<PathBuf>,
}

impl Program {
    /// A program by path, or by name in `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![program.as_ref().to_owned()],
            environment: Vec::new(),
            loading: Loading::Path { verbs: Library::under_test(), cm: Library::under_test() },
            providers: None,
            seconds: 60,
            user: None,
            fabric: None,
        }
    }

    /// Adds one argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.words.push(argument.as_ref().to_owned());
        self
    }

    /// Adds the arguments that white space separates in `options`.
    pub fn options(self, options: &str) -> Self {
        options.split_whitespace().fold(self, Self::arg)
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// Chooses both libraries.
    pub fn on(self, library: Library) -> Self {
        self.on_mixed(library, library)
    }

    /// Chooses libibverbs, and the librdmacm on top of it.
    pub fn on_mixed(mut self, verbs: Library, cm: Library) -> Self {
        self.loading = Loading::Path { verbs, cm };
        self
    }

    /// Chooses the libraries of the release of rdma-core in `folder`.
    pub(crate) fn on_release_in(mut self, folder: PathBuf) -> Self {
        self.loading = Loading::Release(folder);
        self
    }

    /// Names the files of all the C providers that the program must open.
    pub fn opening(mut self, providers: impl IntoIterator<Item = PathBuf>) -> Self {
        self.providers = Some(Providers::Exactly(providers.into_iter().collect()));
        self
    }

    /// Sets the time after which the program and its children are killed.
    pub fn limit_seconds(mut self, seconds: u32) -> Self {
        self.seconds = seconds;
        self
    }

    /// Marks the program as started by `uid` in `home`, and loading from `libdir` by its own means.
    pub(crate) fn launched_by(mut self, uid: u32, home: PathBuf, libdir: PathBuf) -> Self {
        self.user = Some((uid, home));
        self.loading = Loading::Launcher(libdir);
        self
    }

    /// Records the folder of the shm0 fabric that the program will join.
    pub(crate) fn in_fabric(mut self, folder: PathBuf) -> Self {
        self.fabric = Some(folder);
        self
    }

    pub(crate) fn fabric(&self) -> Option<&Path> {
        self.fabric.as_deref()
    }

    /// Runs the program, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&self) -> String {
        self.start().wait().success()
    }

    /// Starts the program.
    pub fn start(&self) -> Running {
        self.spawn().unwrap_or_else(|error| panic!("starting {:?}: {error}", self.words))
    }

    fn spawn(&self) -> io::Result<Running> {
        let files = TempDir::new()?;
        let loader_logs = files.path().join("loader");
        fs::create_dir(&loader_logs)?;

        // `timeout` ends the whole process group, even if this test has itself been killed.
        let mut command = Command::new("timeout");
        command
            .args(["--kill-after=5", &self.seconds.to_string()])
            .args(&self.words)
            .envs(Loaded::recording(&loader_logs))
            .stdin(Stdio::null())
            .stdout(File::create(files.path().join("stdout"))?)
            .stderr(File::create(files.path().join("stderr"))?);
        for variable in CHOOSING_VARIABLES {
            command.env_remove(variable);
        }
        let (sources, library) = match &self.loading {
            Loading::Path { verbs, cm } => {
                (Sources::arrange(*verbs, *cm, &files.path().join("lib"))?, *verbs)
            }
            Loading::Release(folder) => (Sources::both(Some(folder.clone())), Library::RdmaCore),
            Loading::Launcher(folder) => (Sources::both(Some(folder.clone())), Library::Ours),
        };
        if !matches!(self.loading, Loading::Launcher(_)) {
            command.envs(sources.search_path().map(|folder| ("LD_LIBRARY_PATH", folder)));
        }
        if library == Library::Hosted {
            command.env("IBVRS_PROVIDERS", "hosted");
        }
        let providers = self.providers.clone().unwrap_or(Providers::of(library));
        if let Some((uid, home)) = &self.user {
            fs::set_permissions(files.path(), Permissions::from_mode(0o711))?;
            std::os::unix::fs::chown(&loader_logs, Some(*uid), None)?;
            crate::user::log_in(&mut command, *uid, home);
        }
        let child = command.envs(self.environment.clone()).process_group(0).spawn()?;
        let command_line = self.words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        Ok(Running { child, command_line, sources, providers, files })
    }
}

/// A program that has started. Dropping this ends it.
#[derive(Debug)]
#[must_use]
pub struct Running {
    child: Child,
    command_line: String,
    sources: Sources,
    providers: Providers,
    files: TempDir,
}

impl Running {
    /// Whether the program has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("waiting for a child").is_some()
    }

    /// What it has written so far to `stdout` or `stderr`.
    pub(crate) fn output(&self, stream: &str) -> String {
        let bytes = fs::read(self.files.path().join(stream)).expect("the program's output");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits for the end, and checks which libraries were loaded. Any exit status is accepted.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let status = self.child.wait().expect("waiting for a child");
        let outcome = Outcome {
            command_line: self.command_line.clone(),
            status,
            stdout: self.output("stdout"),
            stderr: self.output("stderr"),
            loaded: Loaded::read(&self.files.path().join("loader")),
        };
        if let Err(problem) = outcome.loaded.verify(&self.sources, &self.providers) {
            panic!("{problem}\n{outcome}");
        }
        outcome
    }

    /// Asks the program and its children to end.
    pub fn terminate(&mut self) {
        if !self.has_ended() {
            // The id is still ours: the child has not been reaped.
            let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.terminate();
        let _ = self.child.wait();
    }
}

/// How a program ended. `Display` gives a report fit for a failing assertion.
#[derive(Debug)]
#[must_use]
pub struct Outcome {
    command_line: String,
    /// The exit status: 124 if the time limit ended the program.
    pub status: ExitStatus,
    /// What it wrote to standard output.
    pub stdout: String,
    /// What it wrote to standard error.
    pub stderr: String,
    loaded: Loaded,
}

impl Outcome {
    /// Whether the program or a child loaded librdmacm, which was then the chosen one.
    #[must_use]
    pub fn loaded_librdmacm(&self) -> bool {
        !self.loaded.named(CM).is_empty()
    }

    /// Asserts success and returns the standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self}");
        self.stdout
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`: {}", self.command_line, self.status)?;
        match self.status.code() {
            Some(TIMED_OUT) => write!(f, " (time limit)")?,
            Some(NOT_FOUND) => write!(f, " (if it is missing, {INSTALL_HINT})")?,
            _ => {}
        }
        write!(f, "\n{}{}", self.stdout, self.stderr)
    }
}
