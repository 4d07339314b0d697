//! `ibvrs run --emulate` itself, as an ordinary user meets it.

use std::os::unix::process::ExitStatusExt;

use ibvrs_tests::Driver::{C, Native};
use ibvrs_tests::{OrdinaryUser, compile_c_with, free_port, take_the_cores};
use rstest::rstest;

use super::REPORT;

/// The README's command, with a port that is free.
#[test]
fn an_ordinary_user_runs_perftest() {
    let (user, port, _cores) = (OrdinaryUser::new(), free_port(), take_the_cores());
    let report = user.shell(&format!(
        "./ibvrs run --emulate mlx5 -- sh -c 'ib_write_bw -F -p {port} >/dev/null &
             until ss -Hltn sport = {port} | grep -q .; do sleep 0.1; done
             ib_write_bw -F -p {port} 127.0.0.1'"
    ));
    assert!(report.contains("mlx5_0") && report.contains(" 65536      5000 "), "{report}");
}

#[test]
fn the_status_and_the_signal_are_the_programs() {
    let end = |script| Native.run("efa", "sh").arg("-c").arg(script).start().wait().status;
    assert_eq!(end("exit 7").code(), Some(7));
    assert_eq!(end("kill -USR1 $$").signal(), Some(nix::libc::SIGUSR1));
}

#[test]
fn the_emulator_and_its_files_end_with_the_program() {
    let script =
        "cat /sys/class/infiniband/mlx5_0/board_id; echo /proc/$IBVRS_EMULATOR/fd/0 $IBVRS_VIEW";
    let report = Native.run("mlx5", "sh").arg("-c").arg(script).run();
    let paths = report.strip_prefix("ibvrs-emulator\n").expect(&report);
    ibvrs_tests::eventually("the emulator ends", || {
        paths.split_whitespace().all(|path| std::fs::symlink_metadata(path).is_err()).then_some(())
    });
}

#[test]
fn the_c_provider_is_the_default_and_ours_serves_where_there_is_none() {
    let user = OrdinaryUser::new();
    let is_hosted = |environment: &str| {
        let json = user
            .shell(&format!("{environment} ./ibvrs run --emulate mlx5 -- ./ibvrs devices --json"));
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["devices"][0]["hosted"].as_bool()
    };
    assert_eq!(["", "IBVRS_PROVIDERS=native"].map(is_hosted), [Some(true), Some(false)]);
    let hidden = "mount -t tmpfs none /etc/libibverbs.d && exec \"$@\"";
    assert_eq!(is_hosted(&format!("unshare -rm sh -c '{hidden}' sh")), Some(false));
}

#[rstest]
#[case("index", "carries another index")]
#[case("count", "wrong send doorbell count")]
#[case("silence", "no doorbell was rung")]
#[case("command", "unknown command")]
fn a_broken_rule_is_named(#[case] mistake: &str, #[case] report: &str) {
    let program = compile_c_with("tests/c_api/emulated/mistakes.c", &["-libverbs", "-lmlx5"]);
    let run = C(44).run("mlx5", program).arg(mistake).start().wait();
    let is_named = |line: &str| line.starts_with(REPORT) && line.contains(report);
    assert!(run.status.success() && run.stderr.lines().any(is_named), "{run}");
}

#[test]
fn libmlx5_refuses_a_device_of_our_provider() {
    let program = compile_c_with("tests/c_api/emulated/mistakes.c", &["-libverbs", "-lmlx5"]);
    assert_eq!(Native.run("mlx5", program).arg("index").run(), "no direct access\n");
}
