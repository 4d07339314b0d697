//! `ibvrs run --trace`: writing a job's timeline in the Trace Event Format, which Perfetto opens.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use ibvrs_abi::verbs::ibv_wc_status;
use ibvrs_layers::{
    Mode, now,
    trace::{Event, Kind, Timeline},
};
use nix::errno::Errno;
use serde_json::{Value, json};

use super::{say, supervisor::Observer};

pub struct Tracer {
    timeline: Timeline,
    file: File,
    path: PathBuf,
    began: u64,
}

impl Tracer {
    pub fn new(path: &Path, folder: &Path, command: &mut Command) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        let rings = folder.join("trace");
        let timeline =
            Timeline::create(&rings).with_context(|| format!("cannot make {}", rings.display()))?;
        command.env(Mode::TRACE, rings);
        Ok(Self { timeline, file, path: path.to_owned(), began: now() })
    }

    fn write(&self) -> io::Result<()> {
        let (mut events, ended) = (Vec::from_iter(self.timeline.events()), now());
        // A call comes before those that it contains.
        events.sort_by_key(|it| (it.start, std::cmp::Reverse(it.end.unwrap_or(ended))));
        let mut out = BufWriter::new(&self.file);
        write!(
            out,
            r#"{{"displayTimeUnit":"ns","droppedEvents":{},"traceEvents":["#,
            self.timeline.dropped()
        )?;
        let entries =
            events.iter().enumerate().flat_map(|(id, event)| self.entries(id, event, ended));
        for (place, entry) in entries.enumerate() {
            out.write_all(if place == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut out, &entry)?;
        }
        out.write_all(b"\n]}\n").and_then(|()| out.flush())
    }

    /// What had not ended lasts until the job did.
    fn entries(&self, id: usize, event: &Event, ended: u64) -> Vec<Value> {
        let Event { kind, pid, thread, start, qp, value, bytes, status, .. } = *event;
        let micros = |nanos: u64| nanos as f64 / 1000.0;
        let (name, end) = (event.name.as_str(), event.end.unwrap_or(ended).max(start));
        let [ts, until] = [start, end].map(|time| micros(time.saturating_sub(self.began)));
        let outcome =
            |text: String| if event.end.is_some() { text } else { "unfinished".to_owned() };
        let call = |args: Value| json!({"ph": "X", "name": name, "pid": pid, "tid": thread, "ts": ts, "dur": micros(end - start), "args": args});
        let instant = |category: &str, args: Value| json!({"ph": "i", "cat": category, "name": name, "pid": pid, "tid": thread, "ts": ts, "args": args});
        vec![match kind {
            Kind::Process => {
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
            }
            Kind::Call | Kind::DataCall if status != 0 || event.end.is_none() => call(
                json!({"errno": outcome(format!("{:?}", Errno::from_raw(status.cast_signed())))}),
            ),
            Kind::DataCall if qp != 0 => call(json!({"qp": qp, "count": value})),
            Kind::DataCall if value != 0 => call(json!({"count": value})),
            Kind::Call | Kind::DataCall => call(json!({})),
            Kind::Connection if value != 0 => {
                instant("connection", json!({"id": format!("{value:#x}")}))
            }
            Kind::Connection => {
                instant("connection", if qp == 0 { json!({}) } else { json!({"qp": qp}) })
            }
            Kind::Finding => instant("finding", json!({})),
            Kind::Request => {
                let name = if qp == 0 { format!("SRQ {name}") } else { format!("QP {qp} {name}") };
                let args = json!({"wr_id": format!("{value:#x}"), "bytes": bytes, "status": outcome(format!("{:?}", ibv_wc_status(status)))});
                let edge = |phase: &str, ts: f64| json!({"ph": phase, "cat": "request", "name": name, "id2": {"local": format!("{id:#x}")}, "pid": pid, "tid": thread, "ts": ts});
                let mut begin = edge("b", ts);
                begin["args"] = args;
                return vec![begin, edge("e", until)];
            }
        }]
    }
}

impl Observer for Tracer {
    fn finish(self: Box<Self>) -> bool {
        let written = self.write().inspect_err(|error| {
            say(format_args!("cannot write {}: {error}", self.path.display()))
        });
        if let dropped @ 1.. = self.timeline.dropped() {
            say(format_args!("the trace has the latest events, and lacks {dropped} earlier ones"));
        }
        written.is_ok()
    }
}
