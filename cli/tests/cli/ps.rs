//! `ibvrs ps`.

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, stdout};
use crate::subject::Subject;

fn members(sandbox: &Sandbox) -> Value {
    let mut listing: Value =
        serde_json::from_str(&stdout(&mut sandbox.ibvrs("ps --json"))).unwrap();
    listing["members"].take()
}

/// The table, with single spaces between its cells.
fn table(sandbox: &Sandbox) -> Vec<String> {
    let text = stdout(&mut sandbox.ibvrs("ps"));
    text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn counters(requests: u64, receives: u64, errors: u64) -> Value {
    json!({
        "requests": requests,
        "request_bytes": 100 * requests,
        "receives": receives,
        "receive_bytes": 100 * receives,
        "errors": errors,
    })
}

/// Its first QP has made a write and a send, and its second has received that and then failed.
fn busy_subject(sandbox: &Sandbox) -> Subject {
    let mut subject = Subject::start(sandbox);
    subject.says(&[("write 0", "success"), ("receive 1", "ok"), ("send 0", "success")]);
    subject.says(&[("poll 1", "success"), ("send 1", "RNR retry counter exceeded")]);
    subject
}

/// Scripts depend on all of this. Add to it, but change nothing.
#[test]
fn the_json_keeps_its_promise() {
    let sandbox = Sandbox::new();
    let subject = busy_subject(&sandbox);
    let (members, [first, second]) = (members(&sandbox), subject.qps);
    let promised = json!([{
        "slot": members[0]["slot"].as_u64().unwrap(),
        "host": members[0]["host"].as_str().filter(|it| it.starts_with("net:")).unwrap(),
        "device": "shm0",
        "pid": subject.process.id(),
        "command": "subject",
        "answers": true,
        "counters": counters(2, 1, 1),
        "qps": [
            { "number": first, "type": "RC", "state": "RTS", "peer": second, "counters": counters(2, 0, 0) },
            { "number": second, "type": "RC", "state": "ERR", "peer": first, "counters": counters(0, 1, 1) },
        ],
    }]);
    assert_eq!(members, promised);
}

#[test]
fn the_table_has_a_row_for_each_member_and_qp() {
    let sandbox = Sandbox::new();
    let subject = busy_subject(&sandbox);
    let [first, second] = subject.qps;
    let expected = [
        "PID COMMAND QP TYPE STATE PEER REQUESTS BYTES RECEIVES BYTES ERRORS".to_owned(),
        format!("{} subject 2 200 1 100 1", subject.process.id()),
        format!("{first} RC RTS {second} 2 200 0 0 0"),
        format!("{second} RC ERR {first} 0 0 1 100 1"),
    ];
    assert_eq!(table(&sandbox), expected);
}

#[test]
fn totals_outlive_their_qps() {
    let sandbox = Sandbox::new();
    let mut subject = busy_subject(&sandbox);
    subject.says(&[("destroy 0", "ok"), ("destroy 1", "ok")]);
    let member = &members(&sandbox)[0];
    assert_eq!((&member["counters"], &member["qps"]), (&counters(2, 1, 1), &json!([])));
}

#[test]
fn a_stopped_member_is_shown_in_full_and_a_dead_one_is_left_out() {
    let sandbox = Sandbox::new();
    let stopped = busy_subject(&sandbox);
    let [dead, _running] = [(); 2].map(|()| Subject::start(&sandbox));
    let pid = Pid::from_raw(stopped.process.id().cast_signed());
    kill(pid, Signal::SIGSTOP).unwrap();
    waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
    drop(dead);
    let members = members(&sandbox);
    let answers: Vec<_> = members.as_array().unwrap().iter().map(|it| &it["answers"]).collect();
    assert_eq!(answers, [false, true]);
    assert_eq!(members[0]["qps"].as_array().unwrap().len(), 2);
    assert_eq!(table(&sandbox)[1], format!("{pid} subject stopped 2 200 1 100 1"));
}

#[test]
fn an_empty_fabric_is_no_failure() {
    let sandbox = Sandbox::new();
    assert_eq!(members(&sandbox), json!([]));
    drop(Subject::start(&sandbox));
    assert_eq!(table(&sandbox), ["Nobody has shm0 open on this fabric."]);
}
