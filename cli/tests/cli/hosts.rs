//! `ibvrs run --host`, `ibvrs hosts`, and faults that are aimed.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_fails, stdout};
use crate::subject::Subject;

fn listing(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&stdout(&mut sandbox.ibvrs("hosts --json"))).unwrap()
}

fn two_hosts() -> (Sandbox, [Subject; 2]) {
    let sandbox = Sandbox::new();
    let subjects =
        ["--host a", "--host B --devices 0x2"].map(|it| Subject::start_with(&sandbox, it));
    (sandbox, subjects)
}

/// Scripts depend on all of this. Add to it, but change nothing.
#[test]
fn the_json_keeps_its_promise() {
    let (sandbox, [mut a, _b]) = two_hosts();
    a.says(&[("write 0", "success")]);
    for fault in [
        "delay 1.5ms a b --device SHM1 --one-way",
        "drop 2.5% --host b --device shm1 --one-way",
        "--host b port-down --device shm1",
    ] {
        stdout(&mut sandbox.ibvrs(&format!("fault {fault}")));
    }
    let found = listing(&sandbox);
    let device = |host: usize, index: usize, state: &str, lid: u16, bytes: u64| {
        let addresses = &found["hosts"][host]["devices"][index]["addresses"];
        assert!(addresses[0].as_str().unwrap().starts_with("127."));
        json!({ "name": format!("shm{index}"), "state": state, "link_layer": "InfiniBand", "lid": lid,
                "addresses": addresses, "sent_bytes": bytes, "received_bytes": bytes })
    };
    let promised = json!({
        "hosts": [
            { "name": "a", "hostname": "a", "devices": [device(0, 0, "active", 1, 100)] },
            { "name": "b", "hostname": "b", "devices": [device(1, 0, "active", 2, 0), device(1, 1, "down", 3, 0)] },
        ],
        "links": [
            { "from_host": "a", "from_device": "shm0", "to_host": "b", "to_device": "shm1", "cut": false, "delay_us": 1500, "loss": 0.0 },
            { "from_host": "b", "from_device": "shm1", "to_host": "a", "to_device": "shm0", "cut": false, "delay_us": 0, "loss": 0.025 },
        ],
    });
    assert_eq!(found, promised);
    let text = stdout(&mut sandbox.ibvrs("hosts"));
    assert!(text.contains("takes 1.5ms") && text.contains("loses 2.5%"), "{text}");
    assert!(stdout(&mut sandbox.ibvrs("ps")).contains("subject on b shm0"));
}

#[test]
fn a_host_is_found_by_its_name_or_its_address() {
    let (sandbox, [mut a, mut b]) = two_hosts();
    let ask = |options, script| stdout(&mut sandbox.shell(options, script));
    assert_eq!(ask("--host B", "uname -n; ls /sys/class/infiniband"), "b\nshm0\nshm1");
    let address = |name| {
        let mut getent = sandbox.ibvrs(&format!("run --shm -- getent ahostsv4 {name}"));
        json!(stdout(&mut getent).split_whitespace().next().unwrap())
    };
    let devices = &listing(&sandbox)["hosts"][1]["devices"];
    assert_eq!(
        [address("b"), address("B.localhost")],
        [0; 2].map(|at| devices[at]["addresses"][0].clone())
    );
    assert_eq!(address("shm1.b"), devices[1]["addresses"][0]);

    stdout(
        &mut sandbox.ibvrs(&format!("fault port-down --host {}", address("b").as_str().unwrap())),
    );
    b.says(&[("event", "port error of 1")]);
    a.says(&[("quiet", "none"), ("write 0", "success")]);
}

#[test]
fn what_is_wrong_is_named_and_changes_nothing() {
    let (sandbox, _subjects) = two_hosts();
    let before = listing(&sandbox);
    for (arguments, code, complaint) in [
        ("run --host a/b -- true", 2, "is no host name"),
        ("run --devices 0 -- true", 2, "from 1 to 8 devices"),
        ("run --devices 9 -- true", 2, "from 1 to 8 devices"),
        ("run --link-layer iwarp -- true", 2, "neither infiniband nor ethernet"),
        ("run --host a --no-shm -- true", 2, "cannot be used with"),
        ("run --host a --devices 2 -- true", 125, "with 1 InfiniBand device, not 2"),
        ("run --host a --link-layer ethernet -- true", 125, "not 1 Ethernet device"),
        ("fault cut a c", 1, "no host \"c\", only a, b"),
        ("fault cut a b --device shm2", 1, "no device \"shm2\""),
        ("fault cut a b a", 2, "unexpected"),
        ("fault port-down --host a --device shm1", 1, "only shm0"),
        ("fault port-down --port 2", 1, "no port 2"),
        ("fault delay 5 a b", 2, "unit"),
        ("fault delay 2min a b", 1, "at most 60s"),
        ("fault drop 150% a b", 2, "from 0 to 1"),
        ("fault drop nan", 2, "from 0 to 1"),
    ] {
        assert_fails(&mut sandbox.ibvrs(arguments), code, complaint);
    }
    assert_fails(
        sandbox.ibvrs("run --shm -- true").env("IBVRS_DEVICES", "many"),
        125,
        "IBVRS_DEVICES",
    );
    assert_eq!(listing(&sandbox), before);
}

#[test]
fn with_one_host_a_links_fault_is_within_it() {
    let sandbox = Sandbox::new();
    let mut subject = Subject::start_with(&sandbox, "--link-layer ethernet");
    stdout(&mut sandbox.ibvrs("fault cut"));
    subject.says(&[("write 0 1", "transport retry counter exceeded"), ("quiet", "none")]);
    stdout(&mut sandbox.ibvrs("fault heal"));
    subject.says(&[("reconnect", "ok"), ("write 0 2", "success"), ("landed", "2")]);
}
