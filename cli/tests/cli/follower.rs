//! A running `ibvrs events`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, ChildStdout, Stdio};
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::sandbox::{IBVRS, Sandbox};

pub struct Follower {
    process: Child,
    events: Lines<BufReader<ChildStdout>>,
    remarks: Lines<BufReader<ChildStderr>>,
}

impl Follower {
    /// Returns once it says that it follows these `devices`.
    #[track_caller]
    pub fn start(sandbox: &Sandbox, arguments: &str, devices: &str) -> Self {
        // An event that never comes must not hang the test.
        let mut command = sandbox.command("timeout");
        command.args(["60", IBVRS, "events"]).args(arguments.split_whitespace());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let events = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut remarks = BufReader::new(process.stderr.take().unwrap()).lines();
        assert_eq!(remarks.next().unwrap().unwrap(), format!("ibvrs: following {devices}"));
        Self { process, events, remarks }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.events.next().expect("another event").unwrap()
    }

    /// Checks the next line of JSON. Scripts depend on all of its fields.
    #[track_caller]
    pub fn sees(&mut self, device: &str, port: Option<u8>, event: &str) {
        let record: Value = serde_json::from_str(&self.line()).unwrap();
        let time = record["time"].as_str().unwrap();
        assert_eq!(record, json!({ "time": time, "device": device, "port": port, "event": event }));
        let age = SystemTime::now().duration_since(humantime::parse_rfc3339(time).unwrap());
        assert!(age.unwrap() < Duration::from_secs(60), "{record}");
    }

    /// Checks that it prints no more events, and fails for want of a device.
    #[track_caller]
    pub fn ends(mut self) {
        assert!(self.events.next().is_none());
        assert!(self.remarks.next().unwrap().unwrap().ends_with("failed or been removed"));
        assert_eq!(self.process.wait().unwrap().code(), Some(1));
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        // `timeout` passes this signal on.
        if let Ok(None) = self.process.try_wait() {
            let _ = kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGTERM);
            let _ = self.process.wait();
        }
    }
}
