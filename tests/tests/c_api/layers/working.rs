//! Programs that work draw no error from the checker.

use ibvrs_tests::{OrdinaryUser, free_port, serve_and_connect, take_the_cores};
use rstest::rstest;

use super::found;
use crate::drop_in_shm::current::install;

#[rstest]
#[case("ib_write_lat -F")]
#[case("ib_read_bw -F -n 300 -q 3")]
#[case("ib_atomic_bw -F")]
#[case("ib_send_bw -F -b -e -s 100")]
#[case("ib_send_bw -F --use-srq -q 2 -l 4")]
#[case("ib_send_lat -F -c UD")]
#[case("ib_write_bw -F -c XRC -n 300")]
#[case("ibv_rc_pingpong -N -t")]
#[case("ibv_uc_pingpong")]
#[case("ibv_ud_pingpong")]
#[case("ibv_srq_pingpong -e -q 1")]
#[case("ibv_xsrq_pingpong")]
#[case("ucx_perftest -t tag_bw -s 100000 -n 500 -w 10")]
#[case("ucx_perftest -t tag_lat -I -E sleep -n 500 -w 10")]
#[case("ucx_perftest -t ucp_put_lat -n 500 -w 10")]
#[case("ucx_perftest -t ucp_fadd -n 500 -w 10")]
fn a_pair(#[case] command: &str) {
    let ((tool, options), user, port) =
        (command.split_once(' ').unwrap_or((command, "")), OrdinaryUser::new(), free_port());
    // An error would show in the exit status.
    let server = user
        .ibvrs_run_with("--check --require-traffic", tool)
        .env("UCX_TLS", "rc_v")
        .options(&format!("{options} -p {port}"));
    let _ = serve_and_connect(&server, port, &server.clone().arg("127.0.0.1"));
}

#[rstest]
#[case("rping -s -V -C 50 -p $0", "rping -c -V -C 50 -p $0 -a 127.0.0.1")]
#[case("ucmatose -c 4 -p $0", "ucmatose -c 4 -p $0 -s 127.0.0.1")]
#[case("udaddy", "udaddy -s 127.0.0.1")]
#[case("rdma_server -p $0", "rdma_client -p $0 -s 127.0.0.1")]
#[case("rstream -T v -S 70000 -C 50 -p $0", "rstream -T v -S 70000 -C 50 -p $0 -s 127.0.0.1")]
fn through_the_connection_manager(#[case] server: &str, #[case] client: &str) {
    let user = OrdinaryUser::new();
    let script = format!(
        "{server} & until ./ibvrs ps --json | grep -q pid; do sleep 0.05; done; sleep 0.3; {client}; wait $!"
    );
    let _cores = take_the_cores();
    let outcome = user
        .ibvrs_run_with("--check --require-traffic", "sh")
        .arg("-ec")
        .arg(script)
        .arg(free_port().to_string())
        .start()
        .wait();
    assert!(outcome.status.success() && found(&outcome.stderr, "error").is_empty(), "{outcome}");
}

/// UCX finds the limits of a device by failing calls.
#[test]
fn explain_says_nothing_of_probes() {
    let user = OrdinaryUser::new();
    let tool = install(&user, &["ucx"]).join("ucx_info");
    let said = |level| user.ibvrs_run(&tool).arg("-d").env("IBVRS_LOG", level).start().wait();
    let (all, explained) = (said("trace"), said("warn"));
    assert!(
        all.stderr.lines().any(|line| line.ends_with("(EINVAL)") || line.ends_with("(EOPNOTSUPP)")),
        "{all}"
    );
    assert!(explained.stdout.contains("rc_verbs") && explained.stderr.is_empty(), "{explained}");
}
