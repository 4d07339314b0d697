//! Runs part of a test inside one of the lab's guests.
//!
//! The guest sees the host's files, so it can run this very test binary. The host sends a shell in
//! the guest the command line that selects the current test; there, [`Guest::run`] calls its closure.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::lab::lab_file;
use crate::library::{LIBRARY_VARIABLE, Library};
use crate::prepared;
use crate::run::{Lock, runner};
use crate::sample::{EVERY_CASE_VARIABLE, SAMPLE_VARIABLE};
use crate::shell::quote;

/// Set in the guest's copy of the test.
const INSIDE_VARIABLE: &str = "IBVRS_TESTS_INSIDE_GUEST";
/// Printed in the guest when the closure has returned: a filter that matches no test exits with 0.
const BODY_RETURNED: &str = "@ibvrs-tests: body returned";
/// Printed by the guest's shell after each test, before the exit status.
const TEST_ENDED: &str = "@ibvrs-tests: exit status ";
/// The last resort against a hung kernel. Programs have far shorter limits of their own.
const GUEST_SECONDS: &str = "1500";

/// A kernel that the lab can boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Debian 12's default.
    Linux6_1,
    /// Debian 12's newer series, and the only one with [`modules`](crate::modules).
    Linux6_12,
    /// The current kernel of Debian forky.
    Forky,
}

/// A virtual machine with `rxe0` up (IPv4 GID at index 1) and no network card.
///
/// It boots on first use, and stops when it has been idle for a while or the run ends. Tests that
/// use the same `Guest` share a boot, and may see what earlier tests left there. Under nextest,
/// each slot of a test group has a boot of its own.
#[derive(Debug)]
pub struct Guest {
    kernel: Kernel,
    /// What tells this guest from others, in every process.
    declared_at: &'static Location<'static>,
}

impl Guest {
    /// A guest that has not booted yet.
    #[must_use]
    #[track_caller]
    pub const fn new(kernel: Kernel) -> Self {
        Self { kernel, declared_at: Location::caller() }
    }

    /// Runs `body` in the guest, as root, and fails if it panics. What it prints is relayed.
    ///
    /// A test calls this once. Its code before the call runs on the host and again in the guest,
    /// so that is the place for [`compile_c`](crate::compile_c) and the like, and for little else.
    /// Files written in the guest stay there.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce()) {
        thread_local!(static CALLED: Cell<bool> = const { Cell::new(false) });
        /// Emulated cores are slow enough without competing for real ones.
        static CORES: Mutex<()> = Mutex::new(());

        assert!(!CALLED.replace(true), "a test calls `Guest::run` only once");
        if inside_guest() {
            body();
            println!("{BODY_RETURNED}");
            std::process::exit(0);
        }
        let command = current_test_command();
        let _cores = CORES.lock().unwrap_or_else(PoisonError::into_inner);
        let [group, slot] = ["NEXTEST_TEST_GROUP", "NEXTEST_TEST_GROUP_SLOT"]
            .map(|name| env::var(name).unwrap_or_default());
        let turn = Lock::take(&format!("{}-{:?}-{group}-{slot}", self.declared_at, self.kernel));
        // The path is put back only after the test, so that one that is killed leaves no busy guest.
        let running = turn.take_path().and_then(|folder| Machine::attach(folder).ok());
        let machine = running.unwrap_or_else(|| Machine::boot(self.kernel));
        let passed = machine.run_test(&command).unwrap_or_else(|| report_death(&machine.folder));
        turn.keep_path(&machine.folder);
        assert!(passed, "the test failed in the guest ({:?})", self.kernel);
    }
}

pub(crate) fn inside_guest() -> bool {
    env::var_os(INSIDE_VARIABLE).is_some()
}

/// The shell command that runs the calling test, and no other, in a guest.
fn current_test_command() -> String {
    let thread = thread::current();
    let test = thread.name().expect("libtest names each test's thread");
    let binary = env::current_exe().expect("the test's own path");

    // Any test may start a program, so the library is built and its folder passed on unasked.
    let _ = Library::under_test().folder();
    let mut words = vec!["env".to_owned(), format!("{INSIDE_VARIABLE}=1")];
    words.extend(prepared::environment());
    let of_the_harness = [LIBRARY_VARIABLE, EVERY_CASE_VARIABLE, SAMPLE_VARIABLE];
    for name in of_the_harness.into_iter().chain(["IBVRS_LOG", "HOME", "XDG_CACHE_HOME"]) {
        words.extend(env::var(name).map(|value| format!("{name}={value}")));
    }
    words.push(binary.to_string_lossy().into_owned());
    quote(words.iter().map(String::as_str).chain([test, "--exact", "--nocapture", "--quiet"]))
}

fn report_death(folder: &Path) -> ! {
    let errors = fs::read(folder.join("errors")).unwrap_or_default();
    panic!("the guest died:\n{}", String::from_utf8_lossy(&errors));
}

/// The use of a guest that `tests/lab/keep-vm` keeps, and whose shell reads from us.
#[derive(Debug)]
struct Machine {
    folder: PathBuf,
    _in_use: File,
    input: File,
    output: File,
}

impl Machine {
    fn boot(kernel: Kernel) -> Self {
        let series = match kernel {
            Kernel::Linux6_1 => "6.1",
            Kernel::Linux6_12 => "6.12",
            Kernel::Forky => "forky",
        };
        // It outlives this test, so it shares neither its output nor its process group.
        let mut keeper = Command::new(lab_file("keep-vm"))
            .args([&runner().to_string(), "-k", series, "-t", GUEST_SECONDS])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("starting keep-vm");
        let mut printed = BufReader::new(keeper.stdout.take().expect("a piped stdout")).lines();
        thread::spawn(move || keeper.wait());
        let folder = printed.next().and_then(Result::ok).expect("keep-vm prints its folder");
        Self::attach(folder.clone().into()).unwrap_or_else(|_| report_death(folder.as_ref()))
    }

    /// Fails if the guest has stopped.
    fn attach(folder: PathBuf) -> io::Result<Self> {
        let in_use = File::open(&folder)?;
        in_use.lock()?;
        // Opening a FIFO would otherwise wait for ever for a guest that is gone.
        let open = |name, write: bool| {
            let mut options = File::options();
            options.read(!write).write(write).custom_flags(OFlag::O_NONBLOCK.bits());
            let fifo = options.open(folder.join(name))?;
            fcntl(&fifo, FcntlArg::F_SETFL(OFlag::empty()))?;
            io::Result::Ok(fifo)
        };
        let (input, output) = (open("input", true)?, open("output", false)?);
        Ok(Self { folder, _in_use: in_use, input, output })
    }

    /// Returns whether the test passed, or `None` if the guest is gone.
    fn run_test(&self, command: &str) -> Option<bool> {
        writeln!(&self.input, "{command} </dev/null; echo \"{TEST_ENDED}$?\"").ok()?;
        let mut returned = false;
        for line in BufReader::new(&self.output).split(b'\n') {
            let line = String::from_utf8_lossy(&line.ok()?).into_owned();
            if let Some((_, status)) = line.split_once(TEST_ENDED) {
                return Some(returned && status == "0");
            } else if line.ends_with(BODY_RETURNED) {
                returned = true;
            } else if !line.is_empty() && line != "running 1 test" {
                println!("{line}");
            }
        }
        None
    }
}
