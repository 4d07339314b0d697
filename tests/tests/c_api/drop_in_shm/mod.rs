//! Debian's unmodified programs on shm0, started by an ordinary user with `ibvrs run`.

mod cluster;
mod cm;
pub mod current;
mod loading;
mod middleware;
mod sanitizers;

use ibvrs_tests::OrdinaryUser;
use rstest::rstest;

#[rstest]
fn perftest_at_every_size(
    #[values("write", "read", "send")] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    let user = OrdinaryUser::new();
    let tool = user.ibvrs_run(format!("ib_{verb}_{measure}")).options("-d shm0 -a");
    let two_bytes_to_8_mib: Vec<u64> = (1..=23).map(|power| 1 << power).collect();
    assert_eq!(ibvrs_tests::perftest(tool, 20, "127.0.0.1"), two_bytes_to_8_mib);
}

/// The count wraps every queue.
#[track_caller]
fn perftest_over(connection: &str, verb: &str, measure: &str) {
    let user = OrdinaryUser::new();
    let tool = user.ibvrs_run(format!("ib_{verb}_{measure}")).options("-d shm0 -c");
    ibvrs_tests::perftest(tool.options(connection), 1000, "127.0.0.1");
}

#[rstest]
fn perftest(
    #[values("RC", "XRC")] connection: &str,
    #[values("write", "read", "send", "atomic")] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    perftest_over(connection, verb, measure);
}

/// The other tools refuse these transports, and only the two that send take an SRQ.
#[rstest]
#[case::uc_write("UC", "write")]
#[case::uc_send("UC", "send")]
#[case::ud_send("UD", "send")]
#[case::rc_srq("RC --use-srq", "send")]
#[case::uc_srq("UC --use-srq", "send")]
#[case::ud_srq("UD --use-srq", "send")]
fn perftest_where_it_applies(
    #[case] connection: &str,
    #[case] verb: &str,
    #[values("lat", "bw")] measure: &str,
) {
    perftest_over(connection, verb, measure);
}

#[rstest]
fn pingpong(
    #[values("rc", "uc", "ud", "srq", "xsrq")] kind: &str,
    #[values("", "-e")] waiting: &str,
) {
    let user = OrdinaryUser::new();
    // To `ibv_xsrq_pingpong`, which cannot check its data, `-c` is a number of clients.
    let check = if kind == "xsrq" { "" } else { "-c" };
    let tool = user.ibvrs_run(format!("ibv_{kind}_pingpong")).options("-d shm0");
    ibvrs_tests::pingpong(tool.options(check).options(waiting), 1000);
}
