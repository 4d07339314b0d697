//! `ibvrs run --check`, `--explain` and `--trace`, and `ibvrs top`.

mod mistakes;
mod reports;
mod top;
mod trace;
mod working;

/// The ids of the findings of this severity.
fn found<'a>(stderr: &'a str, severity: &str) -> Vec<&'a str> {
    let start = format!("ibvrs: {severity}: ");
    stderr.lines().filter_map(|line| line.split_once(&start)?.1.split(':').next()).collect()
}
