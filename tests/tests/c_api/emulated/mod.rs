//! The emulated adapters, under the C providers that judge them and under ours.

mod command;
mod conformance;
mod differential;
mod programs;

use ibvrs_tests::Outcome;

/// What starts each line in which the emulator names a broken rule.
const REPORT: &str = "ibvrs: emulated ";

/// The standard output of a program that has succeeded, and has broken no rule.
#[track_caller]
fn clean(outcome: Outcome) -> String {
    assert!(!outcome.stderr.contains(REPORT), "{outcome}");
    outcome.success()
}
