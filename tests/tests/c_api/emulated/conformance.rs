//! The conformance suite.

use ibvrs_tests::Driver::{self, C, Native};
use ibvrs_tests::{Program, ibvrs, rotation, sample};
use rstest::rstest;

use super::REPORT;
use crate::conformance::suite::{self, Row, Verdict};

/// The emulator has no connections by GID, and the last of these only waits.
const LEFT_OUT: &str =
    "--exclude @(shm*|direct).* --exclude cm_*/gid --exclude rsocket_peer.close_gives_up/*";

/// A part of each reason for which a case may skip.
const REASONS: [&str; 19] = [
    "EOPNOTSUPP",
    "needs ",
    "no SRQ",
    "no atomics",
    "the kernel takes no events from programs",
    "the interface has no such address",
    "no memory windows",
    "no on-demand paging",
    "no dma-buf regions",
    "no multicast",
    "none is absent",
    "the device promises no order",
    "the kernel reports no copy-on-fork",
    "the kernel does not know of the handle",
    "the emulator ",
    "mlx5 gets its doorbells by ioctl",
    "mlx5 takes 0 for 1",
    "EFA has ",
    "EFA takes two buffers",
];

/// The faults of the C providers, which docs/conformance.md describes.
const OF_THE_C_PROVIDERS: [&str; 8] = [
    "cq.bad_arguments/empty",
    "device.closing_gives_everything_back",
    "placement.send_is_not_written_again/destroy-ud-2p",
    "arrival.no_receive_is_lost_across_a_reset/ud",
    "inline.past_the_limit_spares_the_ring/list-rc-ex-flagged",
    "posting.full_send_queue/rc-ex",
    "optional.xrc",
    "xrc.destroyed_srq_takes_its_completions_along",
];

#[rstest]
#[case::mlx5("mlx5", Native, 4)]
#[case::mlx5_44("mlx5", C(44), 16)]
#[case::mlx5_65("mlx5", C(65), 16)]
#[case::roce("mlx5-roce", Native, 16)]
#[case::efa("efa", Native, 2)]
#[case::efa_44("efa-old", C(44), 8)]
#[case::efa_65("efa", C(65), 8)]
fn conforms(#[case] adapter: &str, #[case] driver: Driver, #[case] nth: usize) {
    let binary = suite::binary();
    // Another user cannot read the folder of that release.
    let closed = if driver == C(65) {
        "--exclude *no@(root|dump)* --exclude daemon.confines_itself/*"
    } else {
        ""
    };
    let (address, lacking) = match adapter {
        "mlx5" => ("--address 127.0.0.1", ""),
        // Its GIDs are not made from IP addresses.
        "mlx5-roce" => {
            ("--address 127.0.0.1 --gid-index 0", "--exclude cm_resolve.@(address|route)/*")
        }
        _ => ("", "--exclude @(cm|rsocket)_*"),
    };
    let cases =
        sample(suite::names(&binary, &format!("{LEFT_OUT} {closed} {lacking}")), rotation(), nth);
    let run = driver
        .run(adapter, binary)
        .options(&format!("{address} {}", cases.join(" ")))
        .limit_seconds(900)
        .start()
        .wait();
    let is_expected = |row: &Row| match row.verdict {
        Verdict::Pass => true,
        Verdict::Skip => REASONS.iter().any(|reason| row.reason.contains(reason)),
        Verdict::Fail => driver != Native && OF_THE_C_PROVIDERS.contains(&row.case.as_str()),
    };
    let rows = suite::rows(&run);
    assert_eq!(Vec::from_iter(rows.iter().filter(|row| !is_expected(row))), [&rows[0]; 0]);
    let passed = rows.iter().filter(|row| row.verdict == Verdict::Pass).count();
    assert!(!adapter.starts_with("mlx5") || 2 * passed > rows.len(), "{run}");
    // Some cases overrun a CQ on purpose.
    let reports = run.stderr.lines().filter(|line| line.starts_with(REPORT));
    assert_eq!(Vec::from_iter(reports.filter(|line| !line.contains(" overruns: "))), [""; 0]);
}

#[test]
fn compare_shows_what_differs_and_the_speeds() {
    let compare = Program::new(ibvrs()).options("run --emulate mlx5 --").arg(ibvrs());
    let compare = compare.options("compare -d mlx5_0 posting.full_send_queue/*");
    let report = compare.on(ibvrs_tests::Library::Hosted).limit_seconds(600).run();
    let row = |start| {
        let row = report.lines().find(|row| row.starts_with(start));
        Vec::from_iter(row.unwrap_or_else(|| panic!("{report}")).split_whitespace())
    };
    assert!(row("C ")[1..4] == ["1", "1", "0"] && row("C ")[4].contains("libmlx5"), "{report}");
    assert!(row("native")[1..4] == ["2", "0", "0"] && row("native")[4].contains("libibverbs"));
    assert_eq!(row("posting.full_send_queue/rc-ex")[1..3], ["FAIL", "pass"]);
    for speed in ["speed.latency/rc", "speed.message_rate/ud"].map(row) {
        assert!([1, 3].iter().all(|&at| speed[at].parse::<f64>().is_ok()), "{report}");
    }
}
