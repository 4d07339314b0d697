//! The suite on shm0, as an ordinary user on the bare host.

use ibvrs_tests::{Library, OrdinaryUser, Outcome};

use super::expected::Expected;
use super::suite;

/// That case runs or skips as the host's kernel has RDMA or not.
const LEFT_OUT: &str = "--exclude fork.copy_on_fork_needs_nothing";
/// These take seconds each.
const LONG: &str = "shm_!(soak.in_containers*)";
/// These take a minute together, and have a short form.
#[cfg(feature = "lab")]
const LONGEST: &str = "shm_soak.stops/1000-*";
/// These step through thousands of instructions each.
const STEPPED: &str = "stopped.requester_*";

/// Runs the suite on a fabric of its own, under the command in `wrapper`, if any.
fn run(wrapper: &str, cases: &str) -> Outcome {
    let user = OrdinaryUser::new();
    let binary = user.install(&suite::binary());
    let program = user.ibvrs_run("env").options(wrapper).arg(binary).options("--device shm0");
    program.options(cases).limit_seconds(1200).start().wait()
}

#[test]
fn conforms() {
    let run = run("", &format!("{LEFT_OUT} --exclude {LONG} --exclude {STEPPED}"));
    Expected::load("shm", Library::Ours).check(&run, &suite::names(&suite::binary(), ""));
}

/// CI takes all the cases that are about addresses, and a sample of the rest.
#[cfg(feature = "lab")]
#[test]
fn conforms_on_ethernet() {
    const ALWAYS: &str =
        "address.* gid.* *.roce_path/* cm_resolve.* cm_connect.* cm_datagram.* datagram.*";

    let (expected, binary) = (Expected::load("shm", Library::Ours), suite::binary());
    let names = suite::names(&binary, &format!("{LEFT_OUT} --exclude {LONG} --exclude {STEPPED}"));
    let mut cases = suite::matching(&binary, ALWAYS);
    cases.extend(ibvrs_tests::sample(names, ibvrs_tests::rotation(), 6));
    let run =
        run("./ibvrs run --host node --link-layer ethernet --", &Vec::from_iter(cases).join(" "));
    let mut surprises = expected.surprises(&run);
    surprises.retain(|row| row.verdict != suite::Verdict::Pass && row.reason != "needs InfiniBand");
    assert!(surprises.is_empty() && run.status.success(), "{surprises:#?}\n{}", run.stderr);
}

#[cfg(feature = "lab")]
#[test]
fn the_long_cases_pass() {
    let cases = match ibvrs_tests::every_case() {
        true => format!("--time-limit 300 {LONG}"),
        false => format!("{LONG} --exclude {LONGEST}"),
    };
    Expected::load("shm", Library::Ours).check_part(&run("", &cases));
}

#[cfg(feature = "lab")]
#[test]
fn a_stepped_requester_holds_up_nobody() {
    let names = suite::matching(&suite::binary(), STEPPED);
    let cases = ibvrs_tests::sample(names, ibvrs_tests::rotation(), 6);
    let passed = Expected::load("shm", Library::Ours).check_part(&run("", &cases.join(" ")));
    assert_eq!(passed.len(), cases.len());
}

/// The cases that move data, or take memory away from under a peer.
#[test]
fn conforms_in_direct_mode() {
    let cases = match ibvrs_tests::every_case() {
        true => &format!("{LEFT_OUT} --exclude shm_* --exclude {STEPPED}"),
        false => "atomic.* data.* death.* local_fault.* mr.* mw.* order.* remote_fault.* shm.*",
    };
    Expected::load("shm", Library::Ours).check_part(&run("IBVRS_SHM_DIRECT=1", cases));
}

#[cfg(feature = "lab")]
#[test]
fn valgrind_finds_nothing() {
    /// Only Valgrind is sure to see what goes wrong in these, so the sample has them all.
    const ALWAYS: &str = "cm_qp.destroyed_while_its_event_is_read/* cm_cycles.leave_nothing/200 \
        rsocket_peer.message_is_malformed/* direct.write_spans_shared_and_private_pages/rc";

    let (expected, binary) = (Expected::load("shm", Library::Ours), suite::binary());
    let too_slow = "--exclude cm_cycles.*/10000 --exclude shm_*";
    // Under Valgrind there is no userfaultfd, and pages are shared only if the variable says so.
    let userfaultfd =
        "--exclude direct.@(thread_loses_no_store|memory_is_shared_*) --exclude */*hot*";
    // Valgrind only imitates the limit on descriptors, and hangs up on a call beyond it.
    let file_limit = "--exclude shm.first_datagram_outlives_its_qp/*";
    // These step through a process, or change the limits and mappings that Valgrind lives in.
    let unfit = "--exclude @(aliasing|contention|?(cm_)daemon|?(cm_)limits|pinning|stopped).* \
        --exclude arrival.no_*";
    let options = format!("{LEFT_OUT} {too_slow} {userfaultfd} {file_limit} {unfit}");
    let names = suite::names(&binary, &options);
    let mut cases = suite::matching(&binary, ALWAYS);
    // This sample does not rotate: under Valgrind, a case can fail merely for being slowed down.
    cases.extend(expected.sample(&names, 0, 16));
    let cases = Vec::from_iter(cases);
    assert_eq!(expected.check_part(&run(suite::VALGRIND, &cases.join(" "))).len(), cases.len());
}
