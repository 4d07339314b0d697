//! Long runs take the same part of their cases each time, unless they are asked for all.

use std::env;

pub(crate) const EVERY_CASE_VARIABLE: &str = "EVERY_CASE";
pub(crate) const SAMPLE_VARIABLE: &str = "SAMPLE";

/// Whether `EVERY_CASE` is set, on the host.
#[must_use]
pub fn every_case() -> bool {
    env::var_os(EVERY_CASE_VARIABLE).is_some()
}

/// One in `nth` of `cases`, or all if [`every_case`]. The turns from 0 to `nth - 1` share them out.
pub fn sample<T>(cases: impl IntoIterator<Item = T>, turn: usize, nth: usize) -> Vec<T> {
    let (first, step) = if every_case() { (0, 1) } else { (turn % nth, nth) };
    cases.into_iter().skip(first).step_by(step).collect()
}
