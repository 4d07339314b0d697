//! What a program meets on a real host. The cases are in `programs/hosts.c`.

use ibvrs_tests::{Library, Program, RXE_ADDRESS, compile_c_with};
use rstest::rstest;

use super::Setting::Linux6_12;

#[track_caller]
fn run(case: &str, verbs: Library) {
    let program = compile_c_with("programs/hosts.c", &["-lrdmacm", "-libverbs"]);
    Linux6_12.run(|| {
        let program = Program::new(program).on_mixed(verbs, Library::under_test());
        let outcome = program.arg(case).arg(RXE_ADDRESS).start().wait();
        assert!(outcome.status.success(), "{outcome}");
    });
}

#[rstest]
fn as_on_rdma_core(
    #[values(
        "module_is_loaded_on_demand",
        "stale_nodes_are_passed_over",
        "udev_is_waited_for",
        "only_ids_hold_a_pd",
        "padding_stays_zero",
        "alternate_path_arrives",
        "internal_errno_is_an_errno"
    )]
    case: &str,
) {
    run(case, Library::under_test());
}

#[test]
fn padding_stays_zero_on_a_c_provider() {
    run("padding_stays_zero", Library::Hosted);
}

/// That library hands the kernel's number on to our librdmacm as it is.
#[test]
fn an_internal_errno_from_rdma_cores_libibverbs_is_an_errno() {
    run("internal_errno_is_an_errno", Library::RdmaCore);
}
