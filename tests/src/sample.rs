//! Long runs take a part of their cases, unless they are asked for all.

use std::env;

pub(crate) const EVERY_CASE_VARIABLE: &str = "EVERY_CASE";
pub(crate) const SAMPLE_VARIABLE: &str = "SAMPLE";

/// Whether `EVERY_CASE` is set, on the host.
#[must_use]
pub fn every_case() -> bool {
    env::var_os(EVERY_CASE_VARIABLE).is_some()
}

/// The turn of the samples that rotate: `SAMPLE`, which `tests/run` takes from the commit, or 0.
#[must_use]
pub fn rotation() -> usize {
    let turn =
        env::var(SAMPLE_VARIABLE).map_or(0, |turn| turn.parse().expect("SAMPLE is a number"));
    println!("{SAMPLE_VARIABLE}={turn} repeats this test's sample");
    turn
}

/// One in `nth` of `cases` and at least one, or all if [`every_case`]. Any `nth` turns in a row
/// take every case.
pub fn sample<T>(cases: impl IntoIterator<Item = T>, turn: usize, nth: usize) -> Vec<T> {
    let cases = Vec::from_iter(cases);
    let step = if every_case() { 1 } else { nth.min(cases.len()).max(1) };
    cases.into_iter().skip(turn % step).step_by(step).collect()
}
