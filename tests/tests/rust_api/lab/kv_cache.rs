//! The example `kv_cache`, under a crowd of clients of which some die or stall.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use ibvrs_tests::{CHECKOUT, eventually, examples, take_the_cores};
use libibverbs_rs::shm::Fabric;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const PROCESSES: usize = 20;
const CLIENTS: usize = 50;

struct Process(Child, Lines<BufReader<ChildStdout>>);

impl Process {
    fn start(fabric: &Fabric, arguments: &str) -> Self {
        let mut command = Command::new("sh");
        // A client costs the server one descriptor, and this leaves no room for two.
        command
            .arg("-c")
            .arg(format!("ulimit -n 1200 && exec \"$0\" {arguments}"))
            .arg(examples().join("kv_cache"));
        // With one arena, what is freed is used again.
        command.env("IBVRS_FABRIC", fabric.path()).env("MALLOC_ARENA_MAX", "1");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    #[track_caller]
    fn says(&mut self, words: &str) -> String {
        let line = self.1.next().expect("another line").unwrap();
        assert!(line.contains(words), "{line}");
        line
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    /// Its descriptors, its mappings and its resident bytes.
    fn holdings(&self) -> [usize; 3] {
        let it = procfs::process::Process::new(self.0.id() as i32).unwrap();
        [
            it.fd_count().unwrap(),
            it.maps().unwrap().len(),
            it.status().unwrap().vmrss.unwrap() as usize * 1024,
        ]
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A third of the processes are stopped or killed in full flow. Each other client then has a further round.
fn crowd(fabric: &Fabric, server: &Process, address: &str, random: &mut fastrand::Rng) {
    let start = || Process::start(fabric, &format!("use {address} {CLIENTS}"));
    let mut all = Vec::from_iter((0..PROCESSES).map(|_| start()));
    all.iter_mut().for_each(|process| drop(process.says("have connected")));
    assert!(server.holdings()[0] > PROCESSES * CLIENTS);

    random.shuffle(&mut all);
    let victims = all.split_off(2 * PROCESSES / 3);
    for (victim, signal) in victims.iter().zip([Signal::SIGSTOP, Signal::SIGKILL].iter().cycle()) {
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        victim.signal(*signal);
    }
    all.push_mut(start()).says("have connected");
    all.iter_mut().for_each(|process| drop(process.0.stdin.take()));
    for process in &mut all {
        process.says("values came back whole");
        assert!(process.0.wait().unwrap().success());
    }
}

#[test]
fn it_has_at_most_400_lines() {
    let source = std::fs::read_to_string(format!("{CHECKOUT}/examples/kv_cache.rs")).unwrap();
    assert!(source.lines().count() <= 400);
}

#[test]
fn a_thousand_clients_are_served_and_leave_nothing_behind() {
    let (_cores, fabric, mut random) =
        (take_the_cores(), Fabric::private().unwrap(), fastrand::Rng::with_seed(18));
    let mut server = Process::start(&fabric, "serve 127.0.0.1:0");
    let address = server.says("listening on").rsplit(' ').next().unwrap().to_owned();
    let idle = server.holdings();

    let mut after_a_crowd = || {
        crowd(&fabric, &server, &address, &mut random);
        eventually("the server has no QP, and the descriptors that it began with", || {
            let has_qps = fabric.members().iter().any(|member| !member.qps().is_empty());
            Some(server.holdings()).filter(|now| !has_qps && now[0] == idle[0])
        })
    };
    // The first fills the store, and grows the heap and the pools to what a crowd needs.
    let (first, second) = (after_a_crowd(), after_a_crowd());
    assert!(
        second[1] <= first[1] + 40 && second[2] <= first[2] + (6 << 20),
        "{first:?} {second:?}"
    );
}
