//! How findings and explanations reach the user.

use std::fs;
use std::process::Command;

use ibvrs_tests::{OrdinaryUser, Outcome, ibvrs};
use rstest::rstest;
use serde_json::Value;

use super::{found, mistakes::programs};

/// Runs a script in which `$0` is the case's mistake.
fn run(user: &OrdinaryUser, options: &str, case: &str, script: &str) -> Outcome {
    let mistake =
        format!("{} shm0 0 127.0.0.1 wrong", user.install(&programs().join(case)).display());
    user.ibvrs_run_with(options, "sh").arg("-c").arg(script).arg(mistake).start().wait()
}

#[test]
fn a_childs_error_fails_the_run_and_its_repeats_are_counted() {
    let user = OrdinaryUser::new();
    let outcome =
        run(&user, "--check --findings found.json", "send_past_region", "$0; $0; $0; true");
    assert_eq!(
        (outcome.status.code(), found(&outcome.stderr, "error")),
        (Some(1), vec!["sge-outside-region"]),
        "{outcome}"
    );
    assert!(outcome.stderr.contains("errors: 3 sge-outside-region"), "{outcome}");

    let line: Value =
        serde_json::from_str(&fs::read_to_string(user.home().join("found.json")).unwrap()).unwrap();
    assert_eq!((&line["severity"], &line["id"]), (&"error".into(), &"sge-outside-region".into()));
    let sites = line["sites"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(sites.iter().map(|it| &it["role"])),
        ["at", "the region was made at", "the QP was made at"]
    );
    // The inline function of `verbs.h` is no call of the program's.
    assert!(sites[0]["calls"][0].as_str().unwrap().starts_with("post (common.h:"), "{line:#}");
    assert!(
        sites[1]["calls"][1].as_str().unwrap().starts_with("main (send_past_region.c:"),
        "{line:#}"
    );
}

#[rstest]
#[case::own_status("--check", "$0; exit 7", 7, 1)]
#[case::suppressed("--check --suppress leak,SGE_outside_region", "$0", 0, 0)]
#[case::without_the_flag("--top", "$0", 0, 0)]
fn the_exit_status(
    #[case] options: &str,
    #[case] script: &str,
    #[case] status: i32,
    #[case] errors: usize,
) {
    let outcome = run(&OrdinaryUser::new(), options, "send_past_region", script);
    assert_eq!(
        (outcome.status.code(), found(&outcome.stderr, "error").len()),
        (Some(status), errors),
        "{outcome}"
    );
}

#[rstest]
#[case("stale_remote_key", &["with rkey 0x", "IBV_WC_REM_ACCESS_ERR: the rkey is stale", "has refused an IBV_WR_RDMA_WRITE of 64 bytes"])]
#[case("send_past_region", &["IBV_WC_LOC_PROT_ERR: sg_list[0], 101 bytes at 0x", "the region of 1000 bytes at 0x"])]
#[case("bad_receive_at_the_peer", &["IBV_WC_REM_OP_ERR", "likely causes, in order: ", "This end has qp_num="])]
#[case("cq_flooded", &["has overrun: its cqe is 3"])]
fn explain_gives_the_cause_of_a_failed_completion(#[case] case: &str, #[case] parts: &[&str]) {
    let outcome = run(&OrdinaryUser::new(), "--explain", case, "$0");
    assert!(
        parts.iter().all(|part| outcome.stderr.contains(part)) && outcome.status.success(),
        "{outcome}"
    );
    assert!(found(&outcome.stderr, "error").is_empty(), "{outcome}");
}

#[rstest]
#[case("--check --suppress sge", 2, "the ids are unknown-lkey, ")]
#[case("--check --findings /nonexistent/file", 125, "cannot write /nonexistent/file")]
#[case("--trace /nonexistent/file", 125, "cannot write /nonexistent/file")]
fn a_wrong_option_keeps_the_program_from_starting(
    #[case] options: &str,
    #[case] status: i32,
    #[case] message: &str,
) {
    let output = Command::new(ibvrs())
        .arg("run")
        .args(options.split(' '))
        .args(["--", "echo", "started"])
        .output()
        .unwrap();
    assert!(output.status.code() == Some(status) && output.stdout.is_empty(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
}
