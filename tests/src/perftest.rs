//! perftest's `ib_{write,read,send,atomic}_{lat,bw}`.

use crate::pair::{free_port, serve_and_connect};
use crate::program::Program;

/// Runs `tool` as a server and as its client at `host`, for `iterations` of each message size.
/// Returns the sizes in the client's report, each of which must show the full count.
#[track_caller]
pub fn perftest(tool: Program, iterations: u32, host: &str) -> Vec<u64> {
    let port = free_port();
    let server = tool.options(&options(iterations, port));
    let (_, report) = serve_and_connect(&server, port, &server.clone().arg(host));
    sizes_in(&report, iterations)
}

/// What both sides are told.
pub(crate) fn options(iterations: u32, port: u16) -> String {
    // -F: the clock rate of a virtual CPU wanders, which is no reason to give up.
    format!("-F -n {iterations} -p {port}")
}

/// The sizes in a client's report, each of which must show the full count.
#[track_caller]
pub(crate) fn sizes_in(report: &str, iterations: u32) -> Vec<u64> {
    // A row reads: bytes, iterations, then latencies or bandwidths. Those are not judged: when
    // perftest is descheduled while it calibrates its clock, they are all 0 or infinite.
    let rows = report.lines().skip_while(|line| !line.contains("#bytes")).filter_map(|line| {
        let row: Vec<f64> = line.split_whitespace().map_while(|word| word.parse().ok()).collect();
        (row.len() >= 5).then_some(row)
    });
    let sizes: Vec<u64> = rows
        .inspect(|row| assert_eq!(row[1], f64::from(iterations), "{report}"))
        .map(|row| row[0] as u64)
        .collect();
    assert!(!sizes.is_empty(), "no result in the report:\n{report}");
    sizes
}
