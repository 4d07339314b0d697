//! rdma-core's own test suite: whatever passes on rdma-core passes on our libraries.
//!
//! `tests/pyverbs/record` writes the lists of rdma-core's passes.

use ibvrs_tests::{Guest, Kernel, Program, forky_tree, lab_file};

fn tests_in(list: &str) -> Vec<&str> {
    let tests: Vec<_> = list.lines().filter(|line| !line.starts_with('#')).collect();
    assert!(!tests.is_empty(), "the list is empty");
    tests
}

fn assert_all_pass(suite: Program, tests: &[&str]) {
    let outcome = suite.limit_seconds(900).start().wait();
    let passed: Vec<_> = outcome.stdout.lines().filter_map(|l| l.strip_prefix("pass ")).collect();
    let missing: Vec<_> = tests.iter().filter(|test| !passed.contains(test)).collect();
    let crashes: Vec<_> = outcome.stdout.lines().filter(|l| l.starts_with("crashed ")).collect();
    assert!(
        outcome.status.success() && missing.is_empty() && crashes.is_empty(),
        "{}\n{}; {crashes:?}; {} of {} did not pass: {missing:#?}",
        outcome.stderr,
        outcome.status,
        missing.len(),
        tests.len(),
    );
    // The harness has checked whose librdmacm it was, if there was one.
    let connects = tests.iter().any(|test| test.starts_with("test_rdmacm."));
    assert!(!connects || outcome.loaded_librdmacm(), "no librdmacm was loaded");
}

#[test]
fn bookworm_on_linux_6_12() {
    let tests = tests_in(include_str!("../pyverbs/bookworm.txt"));
    Guest::new(Kernel::Linux6_12).run(|| {
        let suite = Program::new(lab_file("pyverbs-suite")).arg("rxe0").options(&tests.join(" "));
        assert_all_pass(suite, &tests);
    });
}

#[test]
fn forky_on_its_own_kernel() {
    let tests = tests_in(include_str!("../pyverbs/forky.txt"));
    assert!(tests.iter().any(|test| test.starts_with("test_rdmacm.")), "librdmacm goes untested");
    let in_forky = forky_tree();
    Guest::new(Kernel::Forky).run(|| {
        // Tests start in `tests/`, and `in-forky` brings the working directory along.
        let suite =
            Program::new(in_forky).arg(format!("lab/pyverbs-suite rxe0 {}", tests.join(" ")));
        assert_all_pass(suite, &tests);
    });
}
