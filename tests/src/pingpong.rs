//! rdma-core's `ibv_{rc,uc,ud,srq,xsrq}_pingpong`.

use crate::pair::{free_port, serve_and_connect};
use crate::program::Program;

/// Runs `tool` as a server and as its client on this machine, for `iterations` round trips.
#[track_caller]
pub fn pingpong(tool: Program, iterations: u32) {
    let port = free_port();
    let server = tool.options(&format!("-n {iterations} -p {port}"));
    let (server, client) = serve_and_connect(&server, port, &server.clone().arg("127.0.0.1"));
    for report in [server, client] {
        // XRC's gives no count.
        let counted = report.contains(&format!("\n{iterations} iters in "));
        assert!(counted || report.ends_with("\nsuccess\n"), "{report}");
        // With -c the server says so, but exits with 0.
        assert!(!report.contains("invalid data"), "{report}");
    }
}
