//! `ibvrs demo`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ibvrs_tests::eventually;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sandbox::{Sandbox, assert_fails, names_in, stdout};

/// The figures in the row that begins with `name`.
#[track_caller]
fn figures(report: &str, name: &str) -> Vec<f64> {
    let row = report.lines().find(|line| line.starts_with(name));
    let row = row.unwrap_or_else(|| panic!("no row for {name} in:\n{report}"));
    let figures: Vec<f64> = row.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(figures.iter().all(|&figure| figure > 0.0), "{row}");
    figures
}

/// The demo, with `script` standing in for the first perftest tool that it runs.
fn demo_with_perftest(sandbox: &Sandbox, script: &str) -> Command {
    let preamble = "#!/bin/sh\nPATH=/usr/bin:/bin\nln -sn ${IBVRS_FABRIC%/*} fabric 2>/dev/null";
    fs::write(sandbox.path("script"), format!("{preamble}\n{script}")).unwrap();
    stdout(sandbox.command("install").args(["-D", "script", "bin/ib_send_lat"]));
    let mut command = sandbox.ibvrs("demo");
    command.env("PATH", sandbox.path("bin"));
    command
}

/// The folder of the demo's fabric, as the stand-in for perftest saw it.
fn fabric(sandbox: &Sandbox) -> PathBuf {
    sandbox.path("fabric").read_link().unwrap()
}

#[test]
fn it_measures_each_operation_with_nothing_else_installed() {
    let sandbox = Sandbox::new();
    let report =
        stdout(sandbox.ibvrs("demo").env("PATH", sandbox.path("home")).env("IBVRS_SHM", "0"));
    for (row, count) in [("send", 2), ("RDMA write", 2), ("RDMA read", 2), ("fetch and add", 1)] {
        assert_eq!(figures(&report, row).len(), count);
    }
    assert!(report.contains("With the package perftest installed"), "{report}");
    assert_eq!(names_in(&sandbox.path("tmp")), [""; 0]);
}

#[test]
fn it_runs_perftest_where_that_is_installed() {
    let report = stdout(&mut Sandbox::new().ibvrs("demo"));
    assert!(report.contains("ib_send_lat"), "install perftest");
    for (row, count) in [("ib_send", 2), ("ib_write", 2), ("ib_read", 2), ("ib_atomic", 1)] {
        assert_eq!(figures(&report, row).len(), count);
    }
}

#[test]
fn a_failing_perftest_fails_the_demo_in_its_own_words() {
    let sandbox = Sandbox::new();
    assert_fails(
        &mut demo_with_perftest(&sandbox, "echo out of order >&2; exit 3"),
        1,
        "out of order",
    );
}

#[test]
fn a_figure_from_an_uncalibrated_clock_is_not_printed() {
    for figure in ["0.00", "inf"] {
        let sandbox = Sandbox::new();
        assert_fails(&mut demo_with_perftest(&sandbox, &format!("echo {figure}")), 1, "too busy");
    }
}

#[test]
fn a_server_that_dies_is_not_waited_for() {
    let sandbox = Sandbox::new();
    let script =
        r#"case "$*" in *127.0.0.1) echo "Couldn't connect";; *) echo no port;; esac >&2; false"#;
    assert_fails(&mut demo_with_perftest(&sandbox, script), 1, "no port");
    assert!(!fabric(&sandbox).exists());
}

/// Ends a demo with `signal` while it waits for perftest, checks that its children die too, and
/// returns the folder that it made for its fabric.
fn interrupt(signal: Signal) -> PathBuf {
    let sandbox = Sandbox::new();
    let script = "echo $$ >>pids; exec sleep 120";
    let mut demo = demo_with_perftest(&sandbox, script).stdout(Stdio::null()).spawn().unwrap();
    let pids = eventually("server and client run", || {
        fs::read_to_string(sandbox.path("pids")).ok().filter(|pids| pids.lines().count() == 2)
    });
    assert!(fabric(&sandbox).exists());

    kill(Pid::from_raw(demo.id().cast_signed()), signal).unwrap();
    assert_eq!(demo.wait().unwrap().signal(), Some(signal as i32));
    for pid in pids.lines() {
        // The link is gone even while the dead process waits to be reaped.
        let program = Path::new("/proc").join(pid).join("exe");
        eventually("the child is dead", || program.read_link().is_err().then_some(()));
    }
    fabric(&sandbox)
}

#[test]
fn an_interrupted_demo_leaves_no_process_and_no_file() {
    assert!(!interrupt(Signal::SIGTERM).exists());
}

#[test]
fn a_killed_demo_leaves_no_process() {
    fs::remove_dir_all(interrupt(Signal::SIGKILL)).unwrap();
}
