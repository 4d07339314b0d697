//! Runs part of a test inside one of the lab's guests.
//!
//! The guest sees the host's files, so it can run this very test binary. The host sends a shell in
//! the guest the command line that selects the current test; there, [`Guest::run`] calls its closure.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use crate::lab::lab_file;
use crate::library::{LIBRARY_VARIABLE, Library};
use crate::prepared;
use crate::sample::EVERY_CASE_VARIABLE;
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
/// It boots on first use and stops when dropped, or with the test process. Tests that share a
/// `static` one share its boot, and see what earlier tests left there; make a local one to
/// unload modules or remove devices.
#[derive(Debug)]
pub struct Guest {
    kernel: Kernel,
    machine: Mutex<Option<Machine>>,
}

impl Guest {
    /// A guest that has not booted yet.
    #[must_use]
    pub const fn new(kernel: Kernel) -> Self {
        Self { kernel, machine: Mutex::new(None) }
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
        let mut slot = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        let mut machine = slot.take().unwrap_or_else(|| Machine::boot(self.kernel));
        let passed = machine.run_test(&command).expect("the guest died; see rdma-vm's message");
        *slot = Some(machine);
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
    for name in [LIBRARY_VARIABLE, EVERY_CASE_VARIABLE, "IBVRS_LOG", "HOME", "XDG_CACHE_HOME"] {
        words.extend(env::var(name).map(|value| format!("{name}={value}")));
    }
    words.push(binary.to_string_lossy().into_owned());
    quote(words.iter().map(String::as_str).chain([test, "--exact", "--nocapture", "--quiet"]))
}

/// A running `rdma-vm` whose command is a shell that reads from us.
#[derive(Debug)]
struct Machine {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Machine {
    fn boot(kernel: Kernel) -> Self {
        let series = match kernel {
            Kernel::Linux6_1 => "6.1",
            Kernel::Linux6_12 => "6.12",
            Kernel::Forky => "forky",
        };
        let mut process = Command::new(lab_file("rdma-vm"))
            .args(["-k", series, "-t", GUEST_SECONDS, "-i", "bash"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("starting rdma-vm");
        let output = BufReader::new(process.stdout.take().expect("a piped stdout"));
        Self { process, output }
    }

    /// Returns whether the test passed, or `None` if the guest is gone.
    fn run_test(&mut self, command: &str) -> Option<bool> {
        let input = self.process.stdin.as_mut()?;
        writeln!(input, "{command} </dev/null; echo \"{TEST_ENDED}$?\"").ok()?;
        let mut returned = false;
        for line in (&mut self.output).split(b'\n') {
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

impl Drop for Machine {
    fn drop(&mut self) {
        // `wait` closes the shell's input, upon which the guest powers off.
        let _ = self.process.wait();
    }
}
