//! `ibvrs compare`: the conformance suite on one adapter, under the vendor's C provider and under ours.
//!
//! The suite is C, so that it meets the libraries as programs do. This program carries its sources.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::available_parallelism;

use anyhow::{Context, Result, ensure};
use ibvrs_cli::table;

use crate::libdir::{self, Libdir, Preloads};
use crate::shm;

// `SOURCES`: the name and the text of each file.
include!(concat!(env!("OUT_DIR"), "/conformance.rs"));

/// What one run of the suite has printed.
struct Run {
    provider: String,
    /// Each case, with its outcome and the reason for that.
    cases: Vec<(String, Outcome)>,
}

struct Outcome {
    verdict: String,
    reason: String,
}

/// `options` are the suite's. It fails if a case that passes under the C provider fails under ours.
pub fn run(options: &[OsString], out: &mut impl Write) -> Result<()> {
    let libdir = libdir::unpack()?;
    let suite = build(&libdir).context(
        "cannot build the suite, which needs make, a C compiler, libibverbs-dev and librdmacm-dev",
    )?;
    let both = |more: &[&str]| {
        let run = |providers| {
            let mut command = Command::new(&suite);
            command.args(options).args(more).env(shm::VARIABLE, "0");
            command.env("IBVRS_PROVIDERS", providers).stderr(Stdio::inherit());
            libdir.apply(&mut command, Preloads { verbs: true, efa: false, view: false });
            Run::parse(&String::from_utf8_lossy(&command.output()?.stdout))
                .with_context(|| format!("with IBVRS_PROVIDERS={providers}"))
        };
        anyhow::Ok([run("hosted")?, run("native")?])
    };

    let [theirs, ours] = both(&[])?;
    let totals = [("C", &theirs), ("native", &ours)].map(|(name, run)| {
        let [passed, failed, skipped] =
            ["pass", "FAIL", "skip"].map(|it| run.count(it).to_string());
        [name.to_owned(), passed, failed, skipped, run.provider.clone()]
    });
    let header = ["PROVIDER", "PASSED", "FAILED", "SKIPPED", "FILE"];
    writeln!(out, "{}\n", table::render(header, &header[1..4], totals))?;

    let differences =
        Vec::from_iter(theirs.beside(&ours).filter(|it| it.1.verdict != it.2.verdict));
    let rows = differences.iter().map(|&(case, theirs, ours)| {
        let reason = if ours.verdict == "pass" { &theirs.reason } else { &ours.reason };
        [case, &theirs.verdict, &ours.verdict, reason].map(str::to_owned)
    });
    match differences.is_empty() {
        true => writeln!(out, "No case differs.\n")?,
        false => {
            writeln!(out, "{}\n", table::render(["CASE", "C", "NATIVE", "REASON"], &[], rows))?
        }
    }

    // Patterns add up, and `--speed` leaves out whatever else they select.
    let [their_speed, our_speed] = both(&["--speed", "speed.*"])?;
    let measured = their_speed.beside(&our_speed).filter(|it| it.1.verdict != "skip");
    let rows = measured
        .map(|(case, theirs, ours)| [case, &theirs.reason, &ours.reason].map(str::to_owned));
    writeln!(
        out,
        "{}",
        table::render(["SENDS OF 8 BYTES", "C", "NATIVE"], &["C", "NATIVE"], rows)
    )?;

    let lost =
        differences.iter().filter(|it| it.1.verdict == "pass" && it.2.verdict == "FAIL").count();
    ensure!(lost == 0, "{lost} of the cases that pass under the C provider fail under ours");
    Ok(())
}

/// Returns the suite's program, which is kept beside the libraries.
fn build(libdir: &Libdir) -> Result<PathBuf> {
    let folder = libdir.path().join("conformance");
    fs::create_dir_all(&folder)?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    for (name, text) in SOURCES {
        let path = folder.join(name);
        if !fs::read_to_string(&path).is_ok_and(|old| old == *text) {
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            fs::write(path, text)?;
        }
    }
    let mut make = Command::new("make");
    make.args(["--silent", "OUT=out", "CFLAGS=-O1 -Wno-error"]).current_dir(&folder);
    let status = make.arg(format!("--jobs={}", available_parallelism()?)).status()?;
    ensure!(status.success(), "make ended with {status}");
    Ok(folder.join("out/conformance"))
}

impl Run {
    fn parse(text: &str) -> Result<Self> {
        ensure!(text.ends_with(" skipped\n"), "the suite did not come to its end");
        let provider = text.lines().find_map(|line| line.strip_prefix("provider: "));
        let provider = provider.context("the device cannot be opened; `ibvrs devices` says why")?;
        let case = |line: &str| {
            let (verdict, rest) = line.split_once("  ")?;
            let (case, rest) = rest.split_once(' ')?;
            let reason = rest.split_once(" ms")?.1.trim().to_owned();
            Some((case.to_owned(), Outcome { verdict: verdict.to_owned(), reason }))
        };
        Ok(Self { provider: provider.to_owned(), cases: text.lines().filter_map(case).collect() })
    }

    fn count(&self, verdict: &str) -> usize {
        self.cases.iter().filter(|it| it.1.verdict == verdict).count()
    }

    /// Each case, with its outcome here and in the other run.
    fn beside<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a str, &'a Outcome, &'a Outcome)> {
        let others: HashMap<_, _> = other.cases.iter().map(|(case, it)| (case, it)).collect();
        self.cases
            .iter()
            .filter_map(move |(case, it)| Some((case.as_str(), it, *others.get(case)?)))
    }
}
