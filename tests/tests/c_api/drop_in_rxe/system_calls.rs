//! A connection and a transfer cost no more system calls than on rdma-core.
//!
//! `--nocapture` prints the counts. With `IBVRS_TESTS_LIBRARY=rdma-core` they are the limits below.

use std::collections::BTreeMap;
use std::fs;

use ibvrs_tests::{Ends, Program, RXE_ADDRESS};

use super::Setting::Linux6_12;

/// Calls whose number depends on timing. `cmtime` yields in a loop while it waits, its threads
/// contend, and an emulated machine may have no clock that can be read without the kernel.
const UNTRACED: &str = "trace=!sched_yield,futex,clock_gettime,gettimeofday";

/// By how many calls two whole runs may differ for other reasons, such as the heap's growth.
const STRAY_CALLS: f64 = 8.0;

/// One system call, as strace prints it: a descriptor with its path, a buffer as its first byte.
#[derive(Clone, Copy)]
struct Call<'a>(&'a str);

impl<'a> Call<'a> {
    /// `None` for the second half of an interrupted line, and for a signal.
    fn parse(line: &'a str) -> Option<Self> {
        let (_thread, call) = line.split_once(' ')?;
        let call = call.trim_start();
        call.starts_with(|first: char| first.is_ascii_lowercase()).then_some(Self(call))
    }

    fn name(self) -> &'a str {
        self.0.split('(').next().unwrap_or_default()
    }

    /// rxe is told of new sends by a `write`, while other verbs are ioctls.
    fn is_doorbell(self) -> bool {
        self.name() == "write" && self.0.contains("/uverbs0>")
    }

    /// `RDMA_USER_CM_CMD_GET_EVENT` is 12, a form feed.
    fn fetches_event(self) -> bool {
        self.name() == "write" && self.0.contains(r#"/rdma_cm>, "\f""#)
    }
}

/// strace's logs of the server and of the client.
fn trace(run: impl FnOnce(Ends)) -> [String; 2] {
    let folder = tempfile::tempdir().unwrap();
    let logs = ["server", "client"].map(|side| folder.path().join(side));
    let strace = Program::new("strace").options("-f --seccomp-bpf -y -s 1 -e").arg(UNTRACED);
    let [server, client] = logs.each_ref().map(|log| strace.clone().arg("-o").arg(log));
    run(Ends::new(server, client, RXE_ADDRESS));
    logs.map(|log| fs::read_to_string(log).unwrap())
}

/// Asserts that one more unit of work costs the server and the client at most their `limits`, in
/// the calls that `select` keeps. Start-up and exit cancel between the two `lengths` of a run.
fn assert_cost(
    limits: [f64; 2],
    lengths: [u32; 2],
    run: impl Fn(Ends, u32),
    select: impl Fn(&mut Vec<Call>),
) {
    let [short, long] = lengths.map(|units| trace(|ends| run(ends, units)));
    let units = f64::from(lengths[1] - lengths[0]);
    let costs = [0, 1].map(|side| {
        let mut added = BTreeMap::new();
        for (log, sign) in [(&short[side], -1), (&long[side], 1)] {
            let mut calls = log.lines().filter_map(Call::parse).collect();
            select(&mut calls);
            for call in calls {
                *added.entry(call.name()).or_insert(0) += sign;
            }
        }
        added.retain(|_, calls| *calls != 0);
        let cost = f64::from(added.values().sum::<i32>()) / units;
        println!("{}: {cost:.2} calls, from {added:?} in {units}", ["server", "client"][side]);
        cost
    });
    let within = |side: usize| (0.5..=limits[side] + STRAY_CALLS / units).contains(&costs[side]);
    assert!(within(0) && within(1), "{costs:.2?}, where rdma-core takes {limits:?}");
}

/// Fetching events is left out. That is one call for each event that the kernel raises, and a slow
/// run lives to see each connection's `TIMEWAIT_EXIT`.
#[test]
fn per_connection_of_cmtime() {
    Linux6_12.run(|| {
        let run = |ends: Ends, connections| ends.cmtime(connections);
        assert_cost([21.0, 25.0], [2, 18], run, |calls| calls.retain(|call| !call.fetches_event()));
    });
}

/// A side that sleeps makes as many calls as its peer's speed dictates, so both spin. They also
/// spin in the kernel while they connect and close, so only what lies between sends counts.
#[test]
fn per_round_trip_of_rstream() {
    Linux6_12.run(|| {
        let run = |ends: Ends, rounds| ends.rstream_round_trips("-T nonblocking", rounds);
        assert_cost([1.0, 1.0], [4, 68], run, |calls| {
            calls.truncate(calls.iter().rposition(|call| call.is_doorbell()).expect("a send"));
            calls.drain(..calls.iter().position(|call| call.is_doorbell()).expect("two sends"));
        });
    });
}
