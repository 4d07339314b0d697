//! Drives `subject.c`.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::sandbox::Sandbox;

pub struct Subject {
    pub process: Child,
    pub qps: [u32; 2],
    answers: Lines<BufReader<ChildStdout>>,
}

impl Subject {
    pub fn build(sandbox: &Sandbox) {
        if !sandbox.path("subject").exists() {
            let masks = include_str!("../../../tests/programs/rc_masks.h");
            fs::write(sandbox.path("rc_masks.h"), masks).unwrap();
            sandbox.compile("subject", include_str!("subject.c"), "-Wall -Werror -libverbs");
        }
    }

    pub fn start(sandbox: &Sandbox) -> Self {
        Self::start_with(sandbox, "--shm")
    }

    /// With these options of `ibvrs run`.
    pub fn start_with(sandbox: &Sandbox, options: &str) -> Self {
        Self::build(sandbox);
        let mut command = sandbox.ibvrs(&format!("run {options} -- ./subject"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let numbers = answers.next().expect("the subject starts").unwrap();
        let qps = <[_; 2]>::from(numbers.split_once(' ').unwrap()).map(|qp| qp.parse().unwrap());
        Self { process, qps, answers }
    }

    /// Gives each order, and checks its answer.
    #[track_caller]
    pub fn says(&mut self, dialogue: &[(&str, &str)]) {
        for (order, expected) in dialogue {
            writeln!(self.process.stdin.as_ref().unwrap(), "{order}").unwrap();
            let answer = self.answers.next().expect("the subject lives").unwrap();
            assert_eq!(answer, *expected, "the answer to {order:?}");
        }
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        // Closing the device, where a test has not, would say nothing more.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
