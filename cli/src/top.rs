//! `ibvrs top`: the QPs of this user's programs that run with a layer, on any device.
//!
//! The structs here are the JSON output. A field may be added, but none is ever renamed, removed or given another meaning.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use ibvrs_cli::table;
use ibvrs_layers::board::{Board, QueueRecord, SRQ};
use serde::Serialize;

/// Puts the cursor at the top left, and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Top {
    /// Print one snapshot as JSON, whose fields are stable, instead of a live table
    #[arg(long)]
    json: bool,
    /// The time over which rates are taken, such as 500ms
    #[arg(long, default_value = "1s", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds
        .map_or_else(|| humantime::parse_duration(&text), Ok)
        .map_err(|error| error.to_string())?;
    if time.is_zero() { Err("it must be more than 0".to_owned()) } else { Ok(time) }
}

#[derive(Serialize)]
struct Snapshot {
    seconds: f64,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    command: String,
    qps: Vec<Qp>,
}

#[derive(Serialize)]
struct Qp {
    device: String,
    number: u32,
    r#type: String,
    state: String,
    peer: Option<u32>,
    srq: bool,
    send: Queue,
    receive: Queue,
    errors: u64,
    mean_completion_ns: Option<u64>,
    longest_completion_ns: Option<u64>,
}

#[derive(Serialize)]
struct Queue {
    depth: u64,
    capacity: u32,
    messages: u64,
    bytes: u64,
    messages_per_second: f64,
    bytes_per_second: f64,
}

/// The counters of a QP whose growth is shown.
type Counters = [u64; 6];
/// Those of each QP, by its board and its identity there.
type Earlier = HashMap<(PathBuf, (u64, u64)), Counters>;

fn counters(qp: &QueueRecord) -> Counters {
    let (sending, receiving) = (&qp.sending, &qp.receiving);
    [
        &sending.requests,
        &sending.bytes,
        &receiving.messages,
        &receiving.bytes,
        &sending.times,
        &sending.total_time,
    ]
    .map(|it| it.get())
}

impl Top {
    /// On a terminal it goes on until it is interrupted.
    pub fn show(&self, out: &mut impl Write) -> Result<()> {
        let (is_live, mut earlier) = (!self.json && io::stdout().is_terminal(), Earlier::new());
        Snapshot::take(&mut earlier, 1.0);
        loop {
            let start = Instant::now();
            sleep(self.interval);
            let snapshot = Snapshot::take(&mut earlier, start.elapsed().as_secs_f64());
            let text = if self.json {
                serde_json::to_string_pretty(&snapshot)?
            } else {
                snapshot.to_text()
            };
            writeln!(out, "{}{text}", if is_live { CLEAR } else { "" })?;
            if !is_live {
                return Ok(());
            }
        }
    }
}

impl Snapshot {
    /// Looks at every board, and replaces the counters that they had so many seconds `earlier`.
    fn take(earlier: &mut Earlier, seconds: f64) -> Self {
        let (before, mut processes) = (std::mem::take(earlier), Vec::new());
        for path in Board::paths() {
            let opened = Board::open(&path).inspect_err(|error| eprintln!("ibvrs: {error}"));
            let Ok(Some(board)) = opened else { continue };
            let qps = board.live::<QueueRecord>().filter(|(_, it)| it.kind() != SRQ).map(
                |(_, record)| {
                    let (key, now) = ((path.clone(), record.identity()), counters(record));
                    let then = before.get(&key).copied().unwrap_or_default();
                    earlier.insert(key, now);
                    Qp::of(
                        &board,
                        record,
                        now,
                        std::array::from_fn(|at| now[at].saturating_sub(then[at])),
                        seconds,
                    )
                },
            );
            let mut qps = Vec::from_iter(qps);
            qps.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
            processes.push(Process {
                pid: board.header().pid.get(),
                command: board.header().command.get(),
                qps,
            });
        }
        processes.sort_by_key(|it| it.pid);
        Self { seconds, processes }
    }

    /// The busiest QPs come first.
    fn to_text(&self) -> String {
        const HEADER: [&str; 16] = [
            "PID", "COMMAND", "DEVICE", "QP", "TYPE", "STATE", "PEER", "SQ", "RQ", "SENT/s",
            "SENT B/s", "RECV/s", "RECV B/s", "ERRORS", "MEAN", "LONGEST",
        ];
        const TEXT: [&str; 4] = ["COMMAND", "DEVICE", "TYPE", "STATE"];

        let mut qps = Vec::from_iter(
            self.processes
                .iter()
                .flat_map(|process| process.qps.iter().map(move |qp| (process, qp))),
        );
        if qps.is_empty() {
            return "No program of yours has a QP that shows here. Start one with `ibvrs run --top`.".to_owned();
        }
        let rate = |qp: &Qp| qp.send.messages_per_second + qp.receive.messages_per_second;
        qps.sort_by(|a, b| rate(b.1).total_cmp(&rate(a.1)));
        let numeric = Vec::from_iter(HEADER.into_iter().filter(|name| !TEXT.contains(name)));
        table::render(HEADER, &numeric, qps.into_iter().map(|(process, qp)| qp.row(process)))
    }
}

impl Qp {
    fn of(
        board: &Board,
        record: &QueueRecord,
        totals: Counters,
        growth: Counters,
        seconds: f64,
    ) -> Self {
        let srq = record.srq().and_then(|index| board.at::<QueueRecord>(index));
        let (sending, receiver) = (&record.sending, srq.unwrap_or(record));
        let queue = |depth: u64, capacity, at: usize| Queue {
            depth,
            capacity,
            messages: totals[at],
            bytes: totals[at + 1],
            messages_per_second: growth[at] as f64 / seconds,
            bytes_per_second: growth[at + 1] as f64 / seconds,
        };
        let without = |prefix, name: String| name.trim_start_matches(prefix).to_owned();
        Self {
            device: record.device.get(),
            number: record.number(),
            r#type: without("IBV_QPT_", format!("{:?}", record.kind())),
            state: without("IBV_QPS_", format!("{:?}", record.state())),
            peer: record.peer(),
            srq: srq.is_some(),
            send: queue(sending.depth(), record.max_send_wr.get(), 0),
            receive: queue(receiver.receiving.depth(), receiver.max_recv_wr.get(), 2),
            errors: sending.errors.get() + record.receiving.errors.get(),
            mean_completion_ns: growth[5]
                .checked_div(growth[4])
                .or(totals[5].checked_div(totals[4])),
            longest_completion_ns: (totals[4] != 0).then(|| sending.longest_time.get()),
        }
    }

    fn row(&self, process: &Process) -> [String; 16] {
        let depth = |it: &Queue| format!("{}/{}", it.depth, it.capacity);
        let time = |nanos: Option<u64>| {
            nanos.map_or("-".to_owned(), |it| scaled(it as f64, ["ns", "µs", "ms", "s"]))
        };
        let rate = |value| scaled(value, ["", "k", "M", "G"]);
        [
            process.pid.to_string(),
            process.command.clone(),
            self.device.clone(),
            self.number.to_string(),
            self.r#type.clone(),
            self.state.clone(),
            self.peer.map_or("-".to_owned(), |it| it.to_string()),
            depth(&self.send),
            depth(&self.receive),
            rate(self.send.messages_per_second),
            rate(self.send.bytes_per_second),
            rate(self.receive.messages_per_second),
            rate(self.receive.bytes_per_second),
            self.errors.to_string(),
            time(self.mean_completion_ns),
            time(self.longest_completion_ns),
        ]
    }
}

/// In the largest of these units, each a thousand of the last, that it reaches.
fn scaled(value: f64, units: [&str; 4]) -> String {
    let power = (1..units.len()).take_while(|&it| value >= 1000_f64.powi(it as i32)).count();
    format!("{:.*}{}", power.min(1), value / 1000_f64.powi(power as i32), units[power])
}
