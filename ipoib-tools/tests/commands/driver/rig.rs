//! The guest, fakehca, and what `ip` says.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::{Child, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
    time::Duration,
};

use ibvrs_tests::{FakeHca, Guest, Kernel};
pub use ibvrs_tests::{control_fakehca as control, eventually, shell};
use serde_json::Value;
pub use serde_json::json;

pub use crate::common::*;

static GUEST: Guest = Guest::new(Kernel::Linux6_12);
const PATIENCE: Duration = Duration::from_secs(30);

/// Runs `body` on a new fake0, whose interfaces `ib0` and `ib1` are down.
#[track_caller]
pub fn on_fakehca(parameters: &str, body: impl FnOnce()) {
    let fakehca = FakeHca::build();
    GUEST.run(|| {
        shell(
            "if [ -e /sys/module/fakehca ]; then rmmod fakehca; fi
             if [ -e /sys/class/net/bond9 ]; then ip link del bond9; fi
             [ -e /sys/module/ib_ipoib ] || modprobe ib_ipoib",
        );
        fakehca.load(parameters);
        body();
    });
}

pub fn attribute(name: &str, file: &str) -> String {
    fs::read_to_string(format!("/sys/class/net/{name}/{file}"))
        .unwrap_or_default()
        .trim()
        .to_owned()
}

#[track_caller]
pub fn await_carrier(name: &str, carrier: bool) {
    eventually("the carrier changes", || {
        ((attribute(name, "carrier") == "1") == carrier).then_some(())
    });
}

/// Sets interfaces up, and waits for their carriers.
#[track_caller]
pub fn bring_up(names: &[&str]) {
    for name in names {
        shell(&format!("ip link set {name} up"));
    }
    names.iter().for_each(|name| await_carrier(name, true));
}

/// Gives an interface another GUID, which is all of its address that the driver lets change.
pub fn set_guid(name: &str, guid: &str) {
    let kept = &attribute(name, "address")[..12 * 3];
    shell(&format!("ip link set {name} down; ip link set {name} address {kept}{guid}"));
}

/// Puts an interface into a new `bond9`, and brings both up.
pub fn bond(member: &str) {
    shell(&format!(
        "ip link add bond9 type bond mode active-backup miimon 100
         ip link set {member} down; ip link set {member} master bond9; ip link set bond9 up"
    ));
    await_carrier(member, true);
}

pub fn ip(line: &str) -> Vec<Value> {
    serde_json::from_str(&shell(&format!("ip -json {line}"))).unwrap()
}

/// What `list` reports, once it has been compared with `ip -d link`.
#[track_caller]
pub fn listed() -> Vec<Value> {
    let ours = json("list")["interfaces"].as_array().unwrap().clone();
    let theirs = ip("-d link show type ipoib");
    assert_eq!(ours.len(), theirs.len());
    for link in theirs {
        let (data, flags) = (&link["linkinfo"]["info_data"], link["flags"].as_array().unwrap());
        let interface = ours.iter().find(|interface| interface["name"] == link["ifname"]).unwrap();
        let number = |field: &str| match &data[field] {
            Value::String(text) => u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap(),
            number => number.as_u64().unwrap(),
        };
        let expected = json!({
            "parent": link["link"], "master": link["master"], "mtu": link["mtu"],
            "address": link["address"], "broadcast": link["broadcast"], "mode": data["mode"],
            "pkey": format!("{:#06x}", number("key")), "umcast": number("umcast") != 0,
            "up": flags.contains(&json!("UP")), "carrier": flags.contains(&json!("LOWER_UP")),
        });
        has(interface, expected);
    }
    ours
}

/// A command that goes on until it is dropped.
pub struct Running {
    process: Child,
    lines: Receiver<String>,
}

impl Running {
    /// Its standard output and error come as one.
    pub fn start(line: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = command(line);
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        Self { process: command.spawn().unwrap(), lines: lines_of(reader) }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("another line")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let line = self.line();
        serde_json::from_str(&line).expect(&line)
    }

    pub fn status(&mut self) -> Option<i32> {
        self.process.try_wait().unwrap()?.code()
    }

    pub fn signal(&self, signal: &str) {
        shell(&format!("kill -{signal} {}", self.process.id()));
    }
}

fn lines_of(reader: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = channel();
    thread::spawn(|| {
        BufReader::new(reader)
            .lines()
            .map_while(Result::ok)
            .try_for_each(move |line| sender.send(line))
    });
    lines
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
