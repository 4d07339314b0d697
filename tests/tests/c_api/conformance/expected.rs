//! The files in `tests/conformance/expected`, which list every case that does not pass.
//!
//! ```text
//! # Why.
//! fail on rdma-core: part of the reason that the table gives
//!     topic.case/variant topic.other/*
//! ```
//!
//! A group begins with `skip` or `fail`, and holds everywhere unless it says where:
//!
//! | on | our library, native provider | our library, C provider | rdma-core |
//! |---|---|---|---|
//! | `native providers` | yes | | |
//! | `ours` | yes | yes | |
//! | `C providers` | | yes | yes |
//! | `rdma-core` | | | yes |
//!
//! A listed case that passes is as much a surprise as an unlisted one that does not, except under
//! `may fail on rdma-core`, which is for its races and its reads of stray memory.

use std::fs;

use ibvrs_tests::Library::{self, Hosted, Ours, RdmaCore};
use ibvrs_tests::Outcome;

use super::suite::{self, Row, Verdict};

#[derive(Debug)]
struct Group {
    verdict: Verdict,
    may_pass: bool,
    libraries: &'static [Library],
    reason: String,
    patterns: Vec<String>,
}

impl Group {
    fn new(heading: &str) -> Option<Self> {
        let (kind, reason) = heading.split_once(": ")?;
        let (verdict, libraries): (_, &[_]) = match kind.split_once(" on ") {
            None => (kind, &[Ours, Hosted, RdmaCore]),
            Some((verdict, "native providers")) => (verdict, &[Ours]),
            Some((verdict, "ours")) => (verdict, &[Ours, Hosted]),
            Some((verdict, "C providers")) => (verdict, &[Hosted, RdmaCore]),
            Some((verdict, "rdma-core")) => (verdict, &[RdmaCore]),
            Some(_) => return None,
        };
        let (verdict, may_pass) = match verdict {
            "skip" => (Verdict::Skip, false),
            "fail" => (Verdict::Fail, false),
            "may fail" if libraries == [RdmaCore] => (Verdict::Fail, true),
            _ => return None,
        };
        Some(Self { verdict, may_pass, libraries, reason: reason.to_owned(), patterns: Vec::new() })
    }

    fn lists(&self, case: &str) -> bool {
        self.patterns.iter().any(|pattern| matches(pattern, case))
    }

    fn explains(&self, row: &Row) -> bool {
        self.lists(&row.case) && self.verdict == row.verdict && row.reason.contains(&self.reason)
    }
}

/// Whether `name` matches a pattern in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == name;
    };
    name.strip_prefix(head)
        .is_some_and(|rest| (0..=rest.len()).any(|at| matches(tail, &rest[at..])))
}

/// What one library does on one device.
#[derive(Debug)]
pub struct Expected(Vec<Group>);

impl Expected {
    pub fn load(device: &str, library: Library) -> Self {
        let path = suite::source(&format!("expected/{device}.txt"));
        Self::parse(&fs::read_to_string(path).expect("the device has a file"), library)
    }

    fn parse(text: &str, library: Library) -> Self {
        let mut groups = Vec::<Group>::new();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if line.starts_with(' ') {
                let group = groups.last_mut().expect("a heading comes before its cases");
                group.patterns.extend(line.split_whitespace().map(str::to_owned));
            } else {
                groups.push(Group::new(line).unwrap_or_else(|| panic!("bad heading: {line}")));
            }
        }
        groups.retain(|group| group.libraries.contains(&library));
        Self(groups)
    }

    fn allows(&self, row: &Row) -> bool {
        match row.verdict {
            Verdict::Pass => !self.0.iter().any(|group| group.lists(&row.case) && !group.may_pass),
            _ => self.0.iter().any(|group| group.explains(row)),
        }
    }

    #[cfg(feature = "lab")]
    pub fn lists(&self, case: &str) -> bool {
        self.0.iter().any(|group| group.lists(case))
    }

    /// For each fault of the C provider and each feature that only it lacks, the first case.
    #[cfg(feature = "lab")]
    pub fn marks_of_the_c_provider(&self, names: &[String]) -> Vec<String> {
        let groups = self.0.iter().filter(|group| group.libraries == [Hosted, RdmaCore]);
        groups.filter_map(|group| names.iter().find(|name| group.lists(name)).cloned()).collect()
    }

    /// One variant that should pass of every `nth` case, and a different one from case to case.
    /// `turn` chooses both the cases and their variants. With `EVERY_CASE`, all of `names`.
    #[cfg(feature = "lab")]
    pub fn sample(&self, names: &[String], turn: usize, nth: usize) -> Vec<String> {
        if ibvrs_tests::every_case() {
            return names.to_vec();
        }
        let passing: Vec<_> = names.iter().filter(|name| !self.lists(name)).collect();
        let cases = passing.chunk_by(|a, b| a.split('/').next() == b.split('/').next());
        let cases = ibvrs_tests::sample(cases, turn, nth).into_iter().zip(turn / nth..);
        cases.map(|(variants, choice)| variants[choice % variants.len()].clone()).collect()
    }

    /// The rows of `run` that are not as listed.
    #[track_caller]
    pub fn surprises(&self, run: &Outcome) -> Vec<Row> {
        suite::rows(run).into_iter().filter(|row| !self.allows(row)).collect()
    }

    /// Asserts that each case that ran ended as listed, and that nothing was printed beside.
    #[track_caller]
    pub fn check_part(&self, run: &Outcome) -> Vec<Row> {
        let surprises: Vec<_> = (self.surprises(run).iter())
            .map(|row| format!("{:?}  {}  {}", row.verdict, row.case, row.reason))
            .collect();
        assert!(
            surprises.is_empty() && run.stderr.is_empty(),
            "not as tests/conformance/expected says:\n{}\n{}",
            surprises.join("\n"),
            run.stderr
        );
        suite::rows(run)
    }

    /// The same for a run of all that suits the device. Every pattern must find one of `names`.
    #[track_caller]
    pub fn check(&self, run: &Outcome, names: &[String]) {
        self.check_part(run);
        for pattern in self.0.iter().flat_map(|group| &group.patterns) {
            assert!(names.iter().any(|name| matches(pattern, name)), "no case is {pattern}");
        }
    }
}

#[test]
fn only_the_listed_outcome_is_allowed() {
    let text = "# Why.\nskip: no SRQs\n    a.*-srq\nfail on rdma-core: Segmentation\n    b.busy\n\
        may fail on rdma-core: Aborted\n    c.race\n\
        fail on C providers: -22\n    d.post\nskip on ours: no\n    e.iova\n";
    for (library, line, allowed) in [
        (Ours, "pass  a.send/rc 1 ms", true),
        (Ours, "skip  a.send/rc 1 ms  no SRQs", false),
        (Ours, "skip  a.send/rc-srq 1 ms  no SRQs", true),
        (Ours, "skip  a.send/rc-srq 1 ms  no QPs", false),
        (Ours, "FAIL  a.send/rc-srq 1 ms  no SRQs", false),
        (Ours, "pass  a.send/rc-srq 1 ms", false),
        (Ours, "FAIL  b.busy 1 ms  Segmentation fault", false),
        (RdmaCore, "FAIL  b.busy 1 ms  Segmentation fault", true),
        (RdmaCore, "pass  b.busy 1 ms", false),
        (RdmaCore, "pass  c.race 1 ms", true),
        (RdmaCore, "FAIL  c.race 1 ms  Aborted", true),
        (RdmaCore, "FAIL  c.race 1 ms  out of time", false),
        (Ours, "FAIL  c.race 1 ms  Aborted", false),
        (Hosted, "FAIL  b.busy 1 ms  Segmentation fault", false),
        (Hosted, "FAIL  d.post 1 ms  -22", true),
        (Hosted, "pass  d.post 1 ms", false),
        (RdmaCore, "FAIL  d.post 1 ms  -22", true),
        (Ours, "FAIL  d.post 1 ms  -22", false),
        (Hosted, "skip  e.iova 1 ms  no", true),
        (RdmaCore, "skip  e.iova 1 ms  no", false),
    ] {
        let row = Row::parse(line).expect("a row");
        assert_eq!(Expected::parse(text, library).allows(&row), allowed, "{library:?}: {line}");
    }
}
