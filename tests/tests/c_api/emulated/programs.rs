//! Debian's unmodified programs, and the Rust examples.

use ibvrs_tests::Driver::{self, C, Native};
use ibvrs_tests::{
    EXAMPLES, Library, Program, examples, free_port, lab_file, rotation, sample, take_the_cores,
};
use rstest::rstest;

use super::clean;

/// Both sides must be under one emulator. Takes the port, the client's option for it, and the tool.
const PAIR: &str = r#"
    port=$1 option=$2; shift 2
    "$@" $([ $option = -P ] && echo -B || echo -p) $port >&2 &
    until ss -Hltn "sport = $port" | grep -q .; do kill -0 $!; sleep 0.02; done
    "$@" $option $port 127.0.0.1
    wait $!"#;

/// Runs `tool` as a server and as its client under `shell`, and returns the client's report.
#[track_caller]
fn pair(shell: Program, tool: &str) -> String {
    let option = if tool.starts_with("fi_") { "-P" } else { "-p" };
    let pair = shell.arg("-ec").arg(PAIR).options(&format!("sh {} {option} {tool}", free_port()));
    let _cores = take_the_cores();
    let outcome = pair.start().wait();
    assert!(!outcome.stderr.contains("invalid data"), "{outcome}");
    clean(outcome)
}

/// Our provider gets all of `tools`, and the C providers take turns.
fn share<'a>(driver: Driver, tools: &[&'a str]) -> Vec<&'a str> {
    match driver {
        Native => tools.to_vec(),
        C(release) => sample(tools.iter().copied(), rotation() + release as usize, 4),
    }
}

#[rstest]
#[case::mlx5("mlx5", &[
    "ib_send_lat", "ib_send_bw", "ib_write_lat", "ib_write_bw", "ib_read_lat", "ib_read_bw",
    "ib_atomic_lat", "ib_atomic_bw", "ib_send_bw -c UD -s 1024", "ib_send_bw -c XRC -e",
    "ib_write_bw --use_old_post_send -l 8 -I 128 -s 128",
])]
#[case::efa("efa", &[
    "ib_send_lat -c UD -x 0", "ib_send_lat -c SRD -x 0", "ib_send_bw -c SRD -x 0 -s 1024 -Q 1",
    "ib_read_lat -c SRD -x 0", "ib_read_bw -c SRD -x 0",
])]
fn perftest(
    #[case] adapter: &str,
    #[case] tools: &[&str],
    #[values(Native, C(44), C(65))] driver: Driver,
) {
    for tool in share(driver, tools) {
        let report = pair(driver.run(adapter, "sh"), &format!("{tool} -F -n 1000"));
        assert!(
            report.lines().any(|row| row.split_whitespace().nth(1) == Some("1000")),
            "{report}"
        );
    }
}

#[rstest]
fn pingpong(#[values(Native, C(44), C(65))] driver: Driver) {
    let tools = ["rc", "uc", "ud", "srq", "xsrq"].map(|kind| format!("ibv_{kind}_pingpong -n 300"));
    for (adapter, options) in [("mlx5", ""), ("mlx5-roce", "-e -g 1")] {
        for tool in share(driver, &tools.each_ref().map(String::as_str)) {
            // To `ibv_xsrq_pingpong`, which cannot check its data, `-c` is a number of clients.
            let check = if tool.contains("xsrq") { "" } else { "-c" };
            let report = pair(driver.run(adapter, "sh"), &format!("{tool} {options} {check}"));
            assert!(
                report.contains("\n300 iters in ") || report.ends_with("\nsuccess\n"),
                "{report}"
            );
        }
    }
}

/// Under `--rdma-core`, nothing of ours is loaded but the view.
#[rstest]
fn connections_by_address(#[values("", "--rdma-core")] libraries: &str) {
    const SCRIPT: &str = "rping -s -a 127.0.0.1 -C 5 -V >&2 &
        until rping -c -a 127.0.0.1 -C 5 -Vv; do kill -0 $! || exit; sleep 0.1; done; wait $!";
    let run = Program::new(ibvrs_tests::ibvrs())
        .options(&format!("run --emulate mlx5 {libraries} -- sh -c"));
    let library = if libraries.is_empty() { Library::Hosted } else { Library::RdmaCore };
    let _cores = take_the_cores();
    let outcome = run.arg(SCRIPT).on(library).start().wait();
    assert!(outcome.loaded_librdmacm(), "{outcome}");
    assert_eq!(clean(outcome).matches("ping data: ").count(), 5);
}

/// UCX writes its own WQEs, into the queues of the libmlx5 that it is linked with.
#[rstest]
fn ucx(#[values("rc_mlx5,ud_mlx5", "ud_mlx5")] transports: &str) {
    for test in ["tag_lat -s 8", "tag_bw -s 100000", "ucp_fadd -s 8"] {
        let shell = C(44).run("mlx5", "sh").env("UCX_TLS", transports);
        let report = pair(shell, &format!("ucx_perftest -t {test} -n 200 -w 10 -f -v"));
        assert!(report.lines().any(|row| row.trim_start().starts_with("200,")), "{report}");
    }
}

/// Its `efadv_*` functions are those of our `libefa.so.1`.
#[rstest]
fn libfabric(#[values(Native, C(44), C(65))] driver: Driver) {
    for endpoint in ["rdm", "dgram"] {
        let shell = driver.run("efa", "sh").env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
        let report = pair(shell, &format!("fi_pingpong -p efa -c -I 10 -e {endpoint}"));
        assert!(report.lines().filter(|row| row.contains("=10")).count() >= 3, "{report}");
    }
}

#[rstest]
fn pyverbs(#[values("mlx5", "efa")] adapter: &str, #[values(Native, C(44), C(65))] driver: Driver) {
    let list = match adapter {
        "mlx5" => include_str!("../../../pyverbs/mlx5.txt"),
        _ => include_str!("../../../pyverbs/efa.txt"),
    };
    let tests = share(driver, &Vec::from_iter(list.lines().filter(|line| !line.starts_with('#'))));
    let suite = driver.run(adapter, lab_file("pyverbs-suite")).arg(format!("{adapter}_0"));
    let outcome = suite.options(&tests.join(" ")).limit_seconds(600).start().wait();
    let ends =
        |test: &str, word| outcome.stdout.lines().any(|line| line.strip_prefix(word) == Some(test));
    // These choose their flags at random, and skip if the device lacks one.
    let passed =
        |test: &&str| ends(test, "pass ") || test.starts_with("test_qp.") && ends(test, "skip ");
    assert!(outcome.status.success() && tests.iter().all(passed), "{outcome}");
}

#[rstest]
fn the_examples(#[values(Native, C(44))] driver: Driver) {
    let _cores = take_the_cores();
    for name in EXAMPLES {
        let report = clean(driver.run("mlx5", examples().join(name)).start().wait());
        assert!(report.contains("mlx5_0"), "{name}: {report}");
    }
}
