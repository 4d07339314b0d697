//! `ibvrs fault`, as the program under it sees each fault.

use crate::sandbox::{Sandbox, assert_fails, stdout};
use crate::subject::Subject;

const RETRY_EXCEEDED: &str = "transport retry counter exceeded";
const FLUSHED: &str = "Work Request Flushed Error";

fn start() -> (Sandbox, Subject) {
    let sandbox = Sandbox::new();
    let subject = Subject::start(&sandbox);
    (sandbox, subject)
}

#[track_caller]
fn fault(sandbox: &Sandbox, arguments: &str) {
    assert_eq!(stdout(&mut sandbox.ibvrs(&format!("fault {arguments}"))), "");
}

#[test]
fn the_port_goes_down_and_up_for_every_member() {
    let (sandbox, first) = start();
    let mut subjects = [first, Subject::start(&sandbox)];
    (0..2).for_each(|_| fault(&sandbox, "port-down"));
    for subject in &mut subjects {
        subject.says(&[("event", "port error of 1"), ("quiet", "none"), ("port", "down")]);
        subject.says(&[("write 0 1", RETRY_EXCEEDED), ("landed", "0")]);
    }
    fault(&sandbox, "port-up");
    for subject in &mut subjects {
        subject.says(&[("event", "port active of 1"), ("port", "active"), ("reconnect", "ok")]);
        subject.says(&[("write 0 2", "success"), ("landed", "2")]);
    }
}

#[test]
fn a_gid_is_set_and_emptied() {
    let (sandbox, mut subject) = start();
    for (index, gid) in [(7, "fe80::77"), (0, "fe80::1:2"), (7, "::")] {
        fault(&sandbox, &format!("gid {index} {gid}"));
        subject.says(&[("event", "GID table change of 1"), (&format!("gid {index}"), gid)]);
    }
    assert_fails(&mut sandbox.ibvrs("fault gid 8 fe80::1"), 1, "8");
    subject.says(&[("quiet", "none")]);
}

#[test]
fn a_pkey_is_set_and_decides_who_may_talk() {
    let (sandbox, mut subject) = start();
    // Two limited members may not.
    for (pkey, status) in [("0x8001", "success"), ("0x1", RETRY_EXCEEDED), ("0", RETRY_EXCEEDED)] {
        subject.says(&[("reconnect", "ok")]);
        fault(&sandbox, &format!("pkey 0 {pkey}"));
        subject.says(&[("event", "P_Key change of 1"), ("pkey 0", pkey), ("write 0", status)]);
    }
    assert_fails(&mut sandbox.ibvrs("fault pkey 8 1"), 1, "8");
}

#[test]
fn a_qp_fails_and_flushes() {
    let (sandbox, mut subject) = start();
    let victim = subject.qps[1];
    subject.says(&[("receive 1", "ok")]);
    fault(&sandbox, &format!("qp {victim:#x}"));
    subject.says(&[
        ("event", &format!("local work queue catastrophic error of {victim}")),
        ("failed 1", "yes"),
        ("poll 1", FLUSHED),
        ("write 1", FLUSHED),
        ("failed 0", "no"),
        ("write 0", RETRY_EXCEEDED),
    ]);
    assert_fails(&mut sandbox.ibvrs(&format!("fault qp {}", victim + 100)), 1, "QP");
}

#[test]
fn the_nth_request_fails_and_moves_nothing() {
    let (sandbox, mut subject) = start();
    fault(&sandbox, "request 3");
    subject.says(&[("write 0 1", "success"), ("write 1 2", "success")]);
    subject.says(&[("write 0 3", RETRY_EXCEEDED), ("landed", "2"), ("failed 0", "yes")]);
    subject.says(&[("reconnect", "ok"), ("write 0 4", "success")]);
}

#[test]
fn only_the_chosen_qps_requests_count() {
    let (sandbox, mut subject) = start();
    fault(&sandbox, &format!("request 2 --qp {}", subject.qps[1]));
    subject.says(&[("write 0", "success"), ("write 1", "success"), ("write 0", "success")]);
    subject.says(&[("write 1", RETRY_EXCEEDED)]);
}

#[test]
fn a_request_fails_with_each_status() {
    let (sandbox, mut subject) = start();
    for (name, status) in [
        ("retry-exc", RETRY_EXCEEDED),
        ("rnr-retry-exc", "RNR retry counter exceeded"),
        ("rem-access", "remote access error"),
        ("rem-inv-req", "remote invalid request error"),
        ("rem-op", "remote operation error"),
        ("loc-len", "local length error"),
        ("loc-prot", "local protection error"),
        ("loc-qp-op", "local QP operation error"),
        ("bad-resp", "bad response error"),
        ("fatal", "fatal error"),
        ("general", "general error"),
    ] {
        fault(&sandbox, &format!("request --status {name}"));
        subject.says(&[("write 0", status), ("reconnect", "ok")]);
    }
}

#[test]
fn a_removed_device_is_gone_until_it_is_restored() {
    let (sandbox, mut subject) = start();
    let is_unusable =
        || stdout(sandbox.ibvrs("devices").env("IBVRS_SHM", "1")).contains("shm0 is unusable");
    fault(&sandbox, "remove");
    subject.says(&[("event", "local catastrophic error"), ("port", "EIO"), ("allocate", "EIO")]);
    subject.says(&[("open", "ENODEV")]);
    assert!(is_unusable());

    fault(&sandbox, "restore");
    assert!(!is_unusable());
    Subject::start(&sandbox).says(&[("write 0", "success"), ("quiet", "none")]);
    subject.says(&[("allocate", "EIO"), ("close", "ok"), ("open", "ok")]);
}

#[test]
fn faults_end_with_the_last_member_however_it_goes() {
    for arguments in ["port-down", "remove", "request"] {
        let (sandbox, subject) = start();
        fault(&sandbox, arguments);
        drop(subject);
        Subject::start(&sandbox).says(&[
            ("port", "active"),
            ("write 0", "success"),
            ("close", "ok"),
        ]);
    }
}

#[test]
fn another_fabric_is_not_disturbed() {
    let ((sandbox, _disturbed), (_other, mut subject)) = (start(), start());
    fault(&sandbox, "port-down");
    subject.says(&[("quiet", "none"), ("write 0", "success")]);
}

#[test]
fn a_fault_needs_a_member() {
    assert_fails(&mut Sandbox::new().ibvrs("fault port-down"), 1, "attach to shm0");
}

#[test]
fn a_wrong_value_is_a_wrong_command_line() {
    for arguments in ["gid 0 zz", "pkey 0 0x10000", "qp x", "request 0", "request --status ok"] {
        assert_fails(&mut Sandbox::new().ibvrs(&format!("fault {arguments}")), 2, "invalid value");
    }
}
