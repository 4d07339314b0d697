//! Builds the suite, and reads the table that it prints.

#[cfg(feature = "lab")]
use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use ibvrs_tests::{Outcome, prepared};

/// Makes any error, and any block that nothing points to, fail the case that caused it.
#[cfg(feature = "lab")]
pub const VALGRIND: &str = "valgrind --quiet --read-inline-info=no --vex-guest-chase=no \
    --error-exitcode=99 --leak-check=full \
    --show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect";

/// A path in `tests/conformance`.
pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance").join(name)
}

/// The suite's binary, built the way that users build it. Its objects lie in folders beside it.
pub fn binary() -> PathBuf {
    prepared("conformance", || {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let mut run = Command::new(source("run"));
        let output = run.arg("--list").env("CARGO_TARGET_DIR", target).output().expect("bash");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        target.join("conformance/conformance")
    })
}

/// The names of the cases that these options select.
pub fn names(binary: &Path, options: &str) -> Vec<String> {
    let mut list = Command::new(binary);
    let output = list.arg("--list").args(options.split_whitespace()).output().expect("the suite");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect()
}

/// The cases that `patterns` select, each of which must find one.
#[cfg(feature = "lab")]
pub fn matching(binary: &Path, patterns: &str) -> BTreeSet<String> {
    let select = |pattern| {
        let names = names(binary, pattern);
        assert!(!names.is_empty(), "no case is {pattern}");
        names
    };
    patterns.split_whitespace().flat_map(select).collect()
}

/// The file whose code posted the requests, as the head of the table names it.
#[cfg(feature = "lab")]
#[track_caller]
pub fn provider(run: &Outcome) -> &Path {
    let line = run.stdout.lines().find_map(|line| line.strip_prefix("provider: "));
    Path::new(line.unwrap_or_else(|| panic!("no provider is named by {run}")))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Fail,
    Skip,
}

/// One line of the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub verdict: Verdict,
    pub case: String,
    pub reason: String,
}

impl Row {
    pub fn parse(line: &str) -> Option<Self> {
        let (verdict, rest) = line.split_once("  ")?;
        let (case, rest) = rest.split_once(' ')?;
        let (_time, reason) = rest.split_once(" ms")?;
        let verdict = match verdict {
            "pass" => Verdict::Pass,
            "FAIL" => Verdict::Fail,
            "skip" => Verdict::Skip,
            _ => return None,
        };
        Some(Self { verdict, case: case.to_owned(), reason: reason.trim().to_owned() })
    }
}

/// The rows of a run that reached its closing line.
#[track_caller]
pub fn rows(run: &Outcome) -> Vec<Row> {
    let rows: Vec<_> = run.stdout.lines().filter_map(Row::parse).collect();
    let count = |verdict| rows.iter().filter(|row| row.verdict == verdict).count();
    let [passed, failed, skipped] = [Verdict::Pass, Verdict::Fail, Verdict::Skip].map(count);
    let closing = format!("\n{passed} passed, {failed} failed, {skipped} skipped\n");
    assert!(passed > 0 && run.stdout.ends_with(&closing), "{run}");
    assert_eq!(run.status.success(), failed == 0, "{run}");
    rows
}
