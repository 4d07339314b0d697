//! `ibvrs ps`: the members of shm0's fabric, and their QPs.
//!
//! The structs here are the JSON output, on which scripts depend. A field may be added, but none
//! is ever renamed, removed or given another meaning.

use std::fs;
use std::io::{ErrorKind, Write};

use anyhow::Result;
use ibvrs_cli::table;
use libibverbs_rs::shm::{self, Fabric};
use serde::Serialize;

#[derive(Serialize)]
struct Listing {
    members: Vec<Member>,
}

#[derive(Serialize)]
struct Member {
    slot: u32,
    host: String,
    device: String,
    pid: Option<u32>,
    command: Option<String>,
    answers: bool,
    counters: Counters,
    qps: Vec<Qp>,
}

#[derive(Serialize)]
struct Qp {
    number: u32,
    r#type: String,
    state: String,
    peer: Option<u32>,
    counters: Counters,
}

#[derive(Serialize)]
struct Counters {
    requests: u64,
    request_bytes: u64,
    receives: u64,
    receive_bytes: u64,
    errors: u64,
}

/// Prints the listing, for scripts or for people.
pub fn print(json: bool, out: &mut impl Write) -> Result<()> {
    let members = match Fabric::attach() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        fabric => fabric?.members().iter().map(Member::of).collect(),
    };
    let listing = Listing { members };
    let text = if json { serde_json::to_string_pretty(&listing)? } else { listing.to_text() };
    Ok(writeln!(out, "{text}")?)
}

impl Listing {
    /// A row of totals for each member, and below it a row for each of its QPs.
    fn to_text(&self) -> String {
        const HEADER: [&str; 11] = [
            "PID", "COMMAND", "QP", "TYPE", "STATE", "PEER", "REQUESTS", "BYTES", "RECEIVES",
            "BYTES", "ERRORS",
        ];
        const NUMERIC: [&str; 7] = ["PID", "QP", "PEER", "REQUESTS", "BYTES", "RECEIVES", "ERRORS"];

        if self.members.is_empty() {
            return "Nobody has shm0 open on this fabric.".to_owned();
        }
        let first = &self.members[0];
        let is_cluster =
            self.members.iter().any(|it| (&it.host, &it.device) != (&first.host, &first.device));
        let rows = (self.members.iter())
            .flat_map(|it| [it.row(is_cluster)].into_iter().chain(it.qps.iter().map(Qp::row)));
        table::render(HEADER, &NUMERIC, rows)
    }
}

impl Member {
    fn of(member: &shm::Member) -> Self {
        let command = member.pid().and_then(|pid| fs::read(format!("/proc/{pid}/comm")).ok());
        Self {
            slot: member.slot(),
            host: member.host().to_owned(),
            device: member.device().to_owned(),
            pid: member.pid(),
            command: command.map(|name| String::from_utf8_lossy(&name).trim_end().to_owned()),
            answers: member.answers(),
            counters: member.counters().into(),
            qps: member.qps().iter().map(Qp::of).collect(),
        }
    }

    fn row(&self, with_place: bool) -> [String; 11] {
        let mut command = or_dash(self.command.as_ref().map(|name| name.escape_debug()));
        if with_place {
            command += &format!(" on {} {}", self.host, self.device);
        }
        let state = if self.answers { "" } else { "stopped" };
        let names = [&or_dash(self.pid), &command, "", "", state, ""];
        row(names, &self.counters)
    }
}

impl Qp {
    fn of(qp: &shm::Qp) -> Self {
        Self {
            number: qp.number(),
            r#type: qp.kind().to_string(),
            state: qp.state().to_string(),
            peer: qp.peer(),
            counters: qp.counters().into(),
        }
    }

    fn row(&self) -> [String; 11] {
        let (number, peer) = (self.number.to_string(), or_dash(self.peer));
        row(["", "", &number, &self.r#type, &self.state, &peer], &self.counters)
    }
}

impl From<shm::Counters> for Counters {
    fn from(counters: shm::Counters) -> Self {
        Self {
            requests: counters.requests(),
            request_bytes: counters.request_bytes(),
            receives: counters.receives(),
            receive_bytes: counters.receive_bytes(),
            errors: counters.errors(),
        }
    }
}

fn row(names: [&str; 6], it: &Counters) -> [String; 11] {
    let counts = [it.requests, it.request_bytes, it.receives, it.receive_bytes, it.errors];
    std::array::from_fn(|column| match names.get(column) {
        Some(&name) => name.to_owned(),
        None => counts[column - names.len()].to_string(),
    })
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
