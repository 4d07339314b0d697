//! `ibvrs run --require-traffic`.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use ibvrs_tests::eventually;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sandbox::{IBVRS, Sandbox, assert_fails, output};
use crate::subject::Subject;

const OPTIONS: &str = "--shm --require-traffic";
const ONE_WRITE: &str = "sent 100 bytes in 1 messages, and received 100 bytes in 1 messages";

#[test]
fn a_job_that_moves_nothing_fails_even_beside_one_that_does() {
    let sandbox = Sandbox::new();
    let mut other = Subject::start(&sandbox);
    other.says(&[("write 0", "success")]);
    for script in ["true", "./subject </dev/null", "echo send 0 | ./subject"] {
        assert_fails(&mut sandbox.shell(OPTIONS, script), 1, "moved no byte over RDMA");
    }
}

#[test]
fn the_traffic_of_any_descendant_counts() {
    let sandbox = Sandbox::new();
    Subject::build(&sandbox);
    for script in [
        "echo write 0 | ./subject",
        "printf 'write 0\\nclose\\n' | IBVRS_FABRIC=$PWD/another ./subject",
        // It aborts.
        "printf 'write 0\\nnonsense\\n' | ./subject; true",
        &format!(
            "echo write 0 | {IBVRS} run --host inner --require-traffic -- ./subject 2>/dev/null"
        ),
    ] {
        assert_fails(&mut sandbox.shell(OPTIONS, script), 0, ONE_WRITE);
    }
}

#[test]
fn the_programs_own_failure_and_signals_are_passed_on() {
    let sandbox = Sandbox::new();
    assert_fails(&mut sandbox.shell(OPTIONS, "exit 7"), 7, "sent 0 bytes");
    assert_fails(&mut sandbox.ibvrs("run --shm --require-traffic -- ./absent"), 127, "cannot run");
    assert_eq!(
        output(&mut sandbox.shell(OPTIONS, "kill -USR1 $$")).status.signal(),
        Some(Signal::SIGUSR1 as i32)
    );

    let script = "trap 'exit 9' TERM; touch ready; while sleep 0.05; do :; done";
    let mut job = sandbox.shell(OPTIONS, script).stderr(Stdio::null()).spawn().unwrap();
    eventually("it has started", || sandbox.path("ready").exists().then_some(()));
    kill(Pid::from_raw(job.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(9));
}

#[test]
fn it_is_refused_where_shm0_is_off() {
    assert_fails(
        Sandbox::new().ibvrs("run --require-traffic -- true").env("IBVRS_SHM", "0"),
        125,
        "add --shm",
    );
}
