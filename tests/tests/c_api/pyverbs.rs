//! rdma-core's own test suite: whatever passes on rdma-core passes on our libraries.
//!
//! `tests/pyverbs/record` writes the lists of rdma-core's passes on rxe.

use ibvrs_tests::{Guest, Kernel, Library, OrdinaryUser, Program, forky_tree, lab_file, sample};
use rstest::rstest;

use Providers::{Hosted, Native};

#[derive(Clone, Copy)]
enum Providers {
    Native,
    Hosted,
}

impl Providers {
    fn library(self) -> Library {
        match self {
            Native => Library::under_test(),
            Hosted => Library::Hosted,
        }
    }

    /// Each takes another fifth of a list's tests, unless `EVERY_CASE` gives all to both.
    fn share_of(self, list: &str) -> Vec<&str> {
        let tests = sample(tests_in(list), self as usize + ibvrs_tests::rotation(), 5);
        assert!(!tests.is_empty(), "the list is empty");
        tests
    }
}

fn tests_in(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.starts_with('#'))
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

#[rstest]
fn bookworm_on_linux_6_12(#[values(Native, Hosted)] providers: Providers) {
    static GUEST: Guest = Guest::new(Kernel::Linux6_12);
    let tests = providers.share_of(include_str!("../../pyverbs/bookworm.txt"));
    GUEST.run(|| {
        let suite = Program::new(lab_file("pyverbs-suite")).arg("rxe0").options(&tests.join(" "));
        assert_all_pass(suite.on(providers.library()), &tests);
    });
}

#[rstest]
fn bookworm_on_shm0(#[values("infiniband", "ethernet")] link_layer: &str) {
    const NEEDS_ROCE: &str = "test_addr.AHTest.test_create_ah_roce";
    let on_rxe = tests_in(include_str!("../../pyverbs/bookworm.txt"));
    let beyond_rxe = tests_in(include_str!("../../pyverbs/shm0.txt"));
    let tests: Vec<_> = on_rxe
        .filter(|&test| link_layer == "ethernet" || test != NEEDS_ROCE)
        .chain(beyond_rxe)
        .collect();
    let user = OrdinaryUser::new();
    let suite = user.ibvrs_run_with(
        &format!("--link-layer {link_layer}"),
        user.install(&lab_file("pyverbs-suite")),
    );
    assert_all_pass(suite.arg("shm0").options(&tests.join(" ")), &tests);
}

#[rstest]
fn forky_on_its_own_kernel(#[values(Native, Hosted)] providers: Providers) {
    static GUEST: Guest = Guest::new(Kernel::Forky);
    let tests = providers.share_of(include_str!("../../pyverbs/forky.txt"));
    assert!(tests.iter().any(|test| test.starts_with("test_rdmacm.")), "librdmacm goes untested");
    let in_forky = forky_tree();
    GUEST.run(|| {
        // Tests start in `tests/`, and `in-forky` brings the working directory along.
        let suite =
            Program::new(in_forky).arg(format!("lab/pyverbs-suite rxe0 {}", tests.join(" ")));
        assert_all_pass(suite.on(providers.library()), &tests);
    });
}
