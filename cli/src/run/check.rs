//! `ibvrs run --check`: printing the findings of a job's processes, and failing it after an error.
//!
//! [`Line`] is the JSON output. A field may be added, but none is ever renamed, removed or given another meaning.

use std::{
    collections::HashSet,
    env,
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use ibvrs_layers::{
    Mode,
    finding::{Id, Job, MOST_OF_AN_ID, Report},
};
use serde::Serialize;

use super::{
    say,
    supervisor::{Observer, listen},
    symbols::Symbols,
};

/// A process sends its report at once, unless it is stopped.
const PATIENCE: Duration = Duration::from_secs(1);

const THRESHOLD: &str = "MALLOC_MMAP_THRESHOLD_";

#[derive(Args)]
#[group(id = "checking")]
pub struct Options {
    /// Find the program's mistakes, and exit with 1 after an error
    #[arg(long, conflicts_with = "rdma_core")]
    pub check: bool,
    /// Leave out the findings with these ids
    #[arg(long, requires = "check", value_name = "ID,...", value_delimiter = ',', value_parser = id)]
    suppress: Vec<Id>,
    /// Write the findings to this file too, as JSON lines
    #[arg(long, requires = "check", value_name = "FILE")]
    findings: Option<PathBuf>,
}

fn id(name: &str) -> Result<Id, String> {
    let all = || Vec::from_iter(Id::ALL.iter().map(|id| id.name())).join(", ");
    Id::named(name).ok_or_else(|| format!("the ids are {}", all()))
}

#[derive(Serialize)]
struct Line<'a> {
    severity: &'static str,
    id: &'static str,
    message: &'a str,
    fix: &'static str,
    pid: u32,
    sites: Vec<CallSite<'a>>,
}

#[derive(Serialize)]
struct CallSite<'a> {
    role: &'a str,
    calls: Vec<String>,
}

pub struct Checker {
    job: Job,
    listener: UnixListener,
    json: Option<(File, PathBuf)>,
    symbols: Symbols,
    /// For each id, the call sites that have been printed.
    printed: Vec<HashSet<Vec<Vec<String>>>>,
    has_lost_a_line: bool,
}

impl Checker {
    pub fn new(options: &Options, folder: &Path, command: &mut Command) -> Result<Self> {
        let create = |path: &PathBuf| {
            File::create(path)
                .map(|file| (file, path.clone()))
                .with_context(|| format!("cannot write {}", path.display()))
        };
        let json = options.findings.as_ref().map(create).transpose()?;
        let job = Job::create(folder, &options.suppress).context("cannot make the job's counts")?;
        let (listener, printed) = (listen(job.socket())?, vec![HashSet::new(); Id::ALL.len()]);
        command.env(Mode::CHECK, folder);
        // Only a block that `free` unmaps is seen to go. Left alone, glibc raises this as a program runs.
        command.envs(env::var_os(THRESHOLD).is_none().then_some((THRESHOLD, "131072")));
        Ok(Self {
            job,
            listener,
            json,
            symbols: Symbols::default(),
            printed,
            has_lost_a_line: false,
        })
    }

    fn receive(&mut self, stream: UnixStream) -> Option<()> {
        let mut bytes = Vec::new();
        stream
            .set_read_timeout(Some(PATIENCE))
            .and_then(|()| (&stream).take(1 << 20).read_to_end(&mut bytes))
            .ok()?;
        let report = Report::decode(&bytes)?;
        let sites = Vec::from_iter(
            report
                .sites
                .iter()
                .map(|(role, frames)| CallSite { role, calls: self.symbols.name(frames) }),
        );
        // The ranks of a job make the same mistakes.
        let (id, pid, printed) = (report.id, report.pid, &mut self.printed[report.id as usize]);
        if printed.len() >= MOST_OF_AN_ID
            || !printed.insert(sites.iter().map(|it| it.calls.clone()).collect())
        {
            return None;
        }
        say(report.line(|frames| self.symbols.name(frames)));
        let line = Line {
            severity: id.severity(),
            id: id.name(),
            message: &report.message,
            fix: id.fix(),
            pid,
            sites,
        };
        let (file, path) = self.json.as_mut()?;
        if let Err(error) = file.write_all((serde_json::to_string(&line).ok()? + "\n").as_bytes()) {
            say(format_args!("cannot write {}: {error}", path.display()));
            (self.json, self.has_lost_a_line) = (None, true);
        }
        None
    }
}

impl Observer for Checker {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.listener.as_fd())
    }

    fn attend(&mut self) {
        while let Ok((stream, _)) = self.listener.accept() {
            self.receive(stream);
        }
    }

    fn finish(self: Box<Self>) -> bool {
        let list = |is_error| {
            let found =
                Id::ALL.iter().filter(|&&id| id.is_error() == is_error && self.job.count(id) != 0);
            Vec::from_iter(found.map(|&id| format!("{} {}", self.job.count(id), id.name())))
                .join(", ")
        };
        let (errors, warnings) = (list(true), list(false));
        if !errors.is_empty() || !warnings.is_empty() {
            let or_none =
                |list: &'_ str| if list.is_empty() { "none".to_owned() } else { list.to_owned() };
            say(format_args!(
                "--check found these errors: {}; and these warnings: {}",
                or_none(&errors),
                or_none(&warnings)
            ));
        }
        errors.is_empty() && !self.has_lost_a_line
    }
}
