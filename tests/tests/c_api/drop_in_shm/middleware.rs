//! libfabric, UCX and Open MPI, each kept to its verbs transport.

use std::collections::BTreeMap;
use std::process::Command;

use ibvrs_tests::{OrdinaryUser, free_port, serve_and_connect, take_the_cores};
use rstest::rstest;
use serde_json::Value;

/// UCX's name for `rc_verbs`, with `ud_verbs` only to set its connections up.
const RC_VERBS: &str = "rc_v";

/// Runs its arguments as a server and as its client, in a network that has an address beside
/// loopback's. A veth stands in on a kernel without the dummy driver.
const PAIR_WITH_AN_INTERFACE: &str = r#"
    ip link add name fabric0 type dummy || ip link add name fabric0 type veth peer name fabric1
    ip address add 192.0.2.1/24 dev fabric0
    for name in lo fabric0; do ip link set $name up; done
    ip link set fabric1 up || true
    "$@" >&2 &
    until ss -Hltn | grep -q .; do kill -0 $!; sleep 0.05; done
    "$@" 127.0.0.1
    wait $!"#;

/// How seldom an `rdm` endpoint looks for connection events: so seldom that a run ends between two.
///
/// It looks after an empty poll, and on a disconnection destroys its QP without polling again. A side
/// that loses the processor just there loses its peer's last message with the QP, and waits for ever.
const RXM_CM_MICROSECONDS: &str = "3000000";

#[rstest]
fn fi_pingpong(
    #[values("msg", "rdm", "dgram")] endpoint: &str,
    #[values("", "--check")] check: &str,
) {
    let user = OrdinaryUser::new();
    let pair = user
        .ibvrs_run_with(check, "unshare")
        .options("--map-current-user --keep-caps --net sh -ec");
    let pair = pair.arg(PAIR_WITH_AN_INTERFACE).options("sh fi_pingpong -p verbs -c -I 20 -e");
    let pair = pair.env("FI_OFI_RXM_CM_PROGRESS_INTERVAL", RXM_CM_MICROSECONDS);
    let _cores = take_the_cores();
    let report = pair.arg(endpoint).run();

    // A row reads: bytes, messages sent, messages answered. A datagram holds at most 4 KiB.
    let rows = report.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let sizes: Vec<_> =
        rows.filter(|row| row.get(1..3) == Some(&["20", "=20"])).map(|row| row[0]).collect();
    let all = ["64", "256", "1k", "4k", "64k", "1m"];
    assert_eq!(sizes, all[..if endpoint == "dgram" { 4 } else { 6 }], "{report}");
}

#[rstest]
#[case::short("-t tag_lat -s 8")]
#[case::eager("-t tag_bw -s 4096")]
#[case::rendezvous("-t tag_bw -s 1048576")]
#[case::put("-t ucp_put_lat")]
#[case::get("-t ucp_get -s 65536")]
#[case::atomic("-t ucp_fadd")]
#[case::sleeping("-t tag_lat -I -E sleep")]
#[case::active_message("-t ucp_am_lat")]
#[case::transport_alone("-t am_bw -x rc_verbs -d shm0:1")]
fn ucx_perftest(#[case] test: &str) {
    let (user, port) = (OrdinaryUser::new(), free_port());
    let tool = user.ibvrs_run("ucx_perftest").env("UCX_TLS", RC_VERBS);
    let server = tool.options(&format!("{test} -n 500 -w 10 -f -v -p {port}"));
    let (_, report) = serve_and_connect(&server, port, &server.clone().arg("127.0.0.1"));
    assert!(report.lines().any(|row| row.trim_start().starts_with("500,")), "{report}");
    // UCX logs to standard output.
    assert!(!report.contains("UCX  "), "{report}");
}

#[rstest]
fn open_mpi_all_reduce(#[values("", "--check")] check: &str) {
    const RANKS: u64 = 4;
    const BYTES: u64 = 8 << 20;
    let user = OrdinaryUser::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c_api/drop_in_shm/allreduce.c");
    let mut mpicc = Command::new("mpicc");
    mpicc.args(["-O2", "-Wall", "-Werror", source, "-o"]).arg(user.home().join("allreduce"));
    assert!(mpicc.status().expect("mpicc, which `tests/run install` installs").success());

    let settings = [
        "pml ucx",
        "opal_common_ucx_tls any",
        "opal_common_ucx_devices any",
        // No other way for data, and no other host.
        "btl self",
        "plm isolated",
        "oob_tcp_if_include lo",
    ];
    let mpirun = user.ibvrs_run_with(check, "mpirun").env("UCX_TLS", format!("{RC_VERBS},self"));
    let job = settings
        .iter()
        .fold(mpirun, |mpirun, setting| mpirun.arg("--mca").options(setting))
        .options(&format!("--oversubscribe -n {RANKS} ./allreduce {BYTES}"))
        .arg("./ibvrs ps --json");
    let _cores = take_the_cores();
    let outcome = job.start().wait();
    let checked = outcome.stderr.matches(&format!("of {RANKS} has the right sums")).count();
    assert_eq!(checked as u64, RANKS, "{outcome}");

    let listing: Value = serde_json::from_str(&outcome.success()).expect("the listing is JSON");
    let members = listing["members"].as_array().expect("a list of members");
    // UCX opens the device more than once in a process.
    let mut moved = BTreeMap::<_, u64>::new();
    for member in members.iter().filter(|member| member["command"] == "allreduce") {
        let bytes = member["counters"]["request_bytes"].as_u64().expect("a count");
        *moved.entry(member["pid"].as_u64()).or_default() += bytes;
    }
    assert_eq!(moved.values().filter(|&&bytes| bytes > 0).count() as u64, RANKS, "{listing:#}");
    // No algorithm moves less: all ranks but one give their terms away, and are given the sums.
    assert!(moved.values().sum::<u64>() >= 2 * (RANKS - 1) * BYTES, "{listing:#}");
}
