//! The suite on our library over C providers, which must do there what they do on their own.

use std::collections::BTreeSet;
use std::path::Path;

use ibvrs_tests::{Library, Outcome, Program, Release, every_case, rotation, sample, shell};
use rstest::rstest;

use super::{BINARY, FAKEHCA, beside_65, command, command_for, left_out, with_every_device};
use crate::conformance::expected::Expected;
use crate::conformance::suite::{self, Verdict};

fn provider_of(device: &str) -> &str {
    if device == "fakehca" { "ipathverbs" } else { device }
}

/// The sample always has the cases in which hosting itself is the subject. The rest rotates, and
/// may meet a fault of the C provider that no list has yet. That fault shows on rdma-core too.
#[rstest]
#[case::rxe("rxe", "explain.@(missing*|roce_path*|locked_memory|capability*) device.*")]
#[case::siw("siw", "explain.capability/* mr.iova/*")]
fn conforms(#[case] device: &str, #[case] always: &str) {
    let in_forky = ibvrs_tests::forky_tree();
    with_every_device(|| {
        let expected = Expected::load(device, Library::Hosted);
        let names = suite::names(Path::new(BINARY), &left_out(device));
        let mut cases = suite::matching(Path::new(BINARY), always);
        cases.extend(expected.marks_of_the_c_provider(&names));
        cases.extend(expected.sample(&names, rotation(), 10));

        let run_on = |library| beside_65(&in_forky, library, &command_for(device, &cases));
        let run = run_on(Library::Hosted);
        let provider = format!("lib{device}-rdmav65.so");
        assert!(suite::provider(&run).ends_with(provider), "{run}");
        assert!(suite::rows(&run).len() == cases.len() && run.stderr.is_empty(), "{run}");

        let mut surprises = expected.surprises(&run);
        if !surprises.is_empty() {
            let theirs =
                Expected::load(device, Library::RdmaCore).surprises(&run_on(Library::RdmaCore));
            surprises.retain(|row| !theirs.contains(row));
        }
        assert!(surprises.is_empty(), "neither as listed nor as on rdma-core: {surprises:#?}");
    });
}

/// fakehca has no native provider, so its cases run here. It moves no data, and so skips most of them,
/// of which a sample serves.
#[test]
fn fakehca_conforms() {
    let in_forky = ibvrs_tests::forky_tree();
    with_every_device(|| {
        let expected = Expected::load("fakehca", Library::Hosted);
        let names = suite::names(Path::new(BINARY), &left_out("fakehca"));
        let (skipped, passing): (BTreeSet<_>, BTreeSet<_>) =
            names.into_iter().partition(|case| expected.lists(case));
        let mut cases = BTreeSet::from_iter(sample(passing, rotation(), 2));
        cases.extend(sample(skipped, rotation(), 24));
        let run = beside_65(&in_forky, Library::Hosted, &command_for("fakehca", &cases));
        assert!(suite::provider(&run).ends_with("libipathverbs-rdmav65.so"), "{run}");
        expected.check(&run, &suite::names(Path::new(BINARY), ""));
    });
}

/// Hides the machine's own providers, which would be loaded for the guest's other devices.
fn on_one_provider(release: &Release, provider: &str, command: &str) -> Outcome {
    let script = format!("mount -t tmpfs none /etc/libibverbs.d && exec {command}");
    let program = Program::new("unshare").options("--mount sh -fc").arg(script);
    release.hosted(provider, program).limit_seconds(900).start().wait()
}

fn passes(run: &Outcome) -> BTreeSet<String> {
    let rows = suite::rows(run).into_iter();
    rows.filter(|row| row.verdict == Verdict::Pass).map(|row| row.case).collect()
}

/// Each release has faults of its own, so its own library says what must pass.
#[rstest]
fn each_layout_passes_what_it_passes_on_its_own_library(
    #[values(44, 53, 56, 57, 59, 63, 64, 65)] number: u32,
) {
    /// These meet every struct and every slot that moves between releases and that rxe has.
    const LAYOUTS: &str = "data.lengths/rc-excq data.lists/rc-ex atomic.*/*-ex cq.*/excq* \
        srq.create/* srq.resize* datagram.reply/ud mw.invalidate/local* device.*/ioctl qp.query*";
    const VERBS: &str = "-x cm_* -x rsocket_* -x explain.*";

    let release = Release::new(number);
    with_every_device(|| {
        let cases = if every_case() { VERBS } else { LAYOUTS };
        let command = format!("{} {cases}", command("rxe"));
        let original = release.original(Program::new("env").options(&command));
        let theirs = original.limit_seconds(900).start().wait();
        let ours = on_one_provider(&release, "rxe", &command);

        assert_eq!(suite::provider(&ours), suite::provider(&theirs));
        let (wanted, got) = (passes(&theirs), passes(&ours));
        assert!(wanted.iter().any(|case| case.ends_with("-ex")), "no extended QP works: {theirs}");
        let lost: Vec<_> = wanted.difference(&got).collect();
        assert!(lost.is_empty() && ours.stderr.is_empty(), "{lost:?} did not pass: {ours}");
    });
}

#[rstest]
#[case::rxe("rxe", "data.lists/rc-ex datagram.reply/ud srq.resize* gid.queries_agree/noioctl")]
#[case::fakehca("fakehca", "removal.calls_fail*/ioctl event_count.five*/qp-noioctl")]
fn valgrind_finds_nothing(#[case] device: &str, #[case] cases: &str) {
    let release = Release::new(65);
    let cases = sample(cases.split_whitespace(), rotation(), 6).join(" ");
    with_every_device(|| {
        let known = format!("--suppressions={}", suite::source("loader.supp").display());
        let command = format!("{} {known} {} {cases}", suite::VALGRIND, command(device));
        let run = on_one_provider(&release, provider_of(device), &command);
        assert_eq!(suite::provider(&run), release.provider(provider_of(device)));
        super::assert_all_passed(&run, cases.split_whitespace().count());
    });
}

/// What the owner of an adapter does, here with a device that only a C provider can drive.
#[test]
fn compare_judges_an_adapter_on_both_libraries() {
    let ibvrs = ibvrs_tests::ibvrs();
    with_every_device(|| {
        let report = shell(&format!(
            "rmmod fakehca; trap 'rmmod fakehca' EXIT; insmod {FAKEHCA} driver_id=15
             PATH='{}':$PATH CARGO_TARGET_DIR='{}' '{}' -d fake0 'pkey.*' explain.trace",
            ibvrs.parent().expect("a folder").display(),
            env!("CARGO_TARGET_TMPDIR"),
            suite::source("compare").display(),
        ));
        assert_eq!(report.matches("/libhfi1verbs-rdmav34.so\n").count(), 2, "{report}");
        for line in [
            "system  3 passed, 0 failed, 1 skipped",
            "ibvrs   4 passed, 0 failed, 0 skipped",
            "system  skip  explain.trace",
            "ibvrs   pass  explain.trace",
            "1 differ, of which 0 pass on the system's library",
        ] {
            assert!(report.contains(line), "{report}");
        }
    });
}
