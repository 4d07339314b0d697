//! The suite on the kernel's devices, on our library and on rdma-core, against the same lists.

mod hosted;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ibvrs_tests::{
    Guest, Kernel, Library, OrdinaryUser, Outcome, Program, RXE_ADDRESS, SIW_ADDRESS, every_case,
    rotation, sample, shell,
};
use rstest::rstest;

use crate::conformance::expected::Expected;
use crate::conformance::suite::{self, Verdict};

/// Copies in the guest's own memory, which the forky tree sees too.
const BINARY: &str = "/tmp/ibvrs-conformance";
const FAKEHCA: &str = "/tmp/ibvrs-fakehca.ko";

/// Runs `body` in a guest that has rxe0, siw0 and fake0.
#[track_caller]
fn with_every_device(body: impl FnOnce()) {
    static GUEST: Guest = Guest::new(Kernel::Linux6_12);
    let (binary, modules) = (suite::binary(), ibvrs_tests::modules());
    GUEST.run(|| {
        fs::copy(binary, BINARY).expect("copying the suite");
        fs::copy(modules.join("fakehca.ko"), FAKEHCA).expect("copying the module");
        ibvrs_tests::add_siw0(&modules);
        shell(&format!("[[ -e /sys/module/fakehca ]] || insmod {FAKEHCA}"));
        shell(
            "ip address replace 2001:db8:2::1/64 dev rdma0 nodad
             ip address replace 2001:db8:3::1/64 dev iw0 nodad",
        );
        body();
    });
}

fn command(device: &str) -> String {
    let options = match device {
        "rxe" => format!("--device rxe0 --address {RXE_ADDRESS}"),
        "siw" => format!("--device siw0 --address {SIW_ADDRESS}"),
        _ => format!("--device fake0 --fakehca {FAKEHCA}"),
    };
    format!("{BINARY} --lab {options}")
}

fn command_for(device: &str, cases: &BTreeSet<String>) -> String {
    cases.iter().fold(command(device), |command, case| command + " " + case)
}

/// The topics that test what a device does rather than what its library does. They are there to
/// judge shm0, and rxe is only the evidence that they are right.
const OF_THE_DEVICE: &str =
    "@(aliasing|arrival|attribute|contention|daemon|limits|pinning|placement|refusal|stopped).*";

/// Leaves out the topics of librdmacm in which siw changes nothing, and those that need an IP
/// address, which fakehca has not.
fn left_out(device: &str) -> String {
    let of_librdmacm = match device {
        "rxe" if every_case() => return String::new(),
        "rxe" => "",
        "siw" => "-x cm_addrinfo.* -x cm_channel.* -x explain.forgotten_cm* -x rsocket_poll.*",
        _ => "-x cm_!(*/gid) -x explain.forgotten_cm* -x rsocket_*",
    };
    format!("{of_librdmacm} -x {OF_THE_DEVICE}")
}

fn finish(program: Program, library: Library) -> Outcome {
    program.on(library).limit_seconds(900).start().wait()
}

/// No native provider knows fake0, so it is removed first: the library would say that it is not listed.
fn on_ours(command: &str) -> Outcome {
    shell("[[ ! -e /sys/module/fakehca ]] || rmmod fakehca");
    finish(Program::new("env").env("IBVRS_PROVIDERS", "native").options(command), Library::Ours)
}

/// Beside the release whose ABI we implement, less the providers that would only slow each case.
fn beside_65(in_forky: &Path, library: Library, command: &str) -> Outcome {
    let trim =
        "find /etc/libibverbs.d -type f ! -name 'rxe*' ! -name 'siw*' ! -name 'ipath*' -delete";
    finish(Program::new(in_forky).arg(format!("{trim}; {command}")), library)
}

#[rstest]
fn conforms(#[values("rxe", "siw")] device: &str) {
    with_every_device(|| {
        let names = suite::names(Path::new(BINARY), &left_out(device));
        let run = on_ours(&command_for(device, &BTreeSet::from_iter(sample(names, rotation(), 3))));
        Expected::load(device, Library::Ours).check(&run, &suite::names(Path::new(BINARY), ""));
    });
}

/// The evidence that the cases are right. It changes only when they do, so a thin, fixed sample
/// serves here, in which the other devices take cases that do not pass on rxe.
#[rstest]
fn rdma_core_agrees(#[values("rxe", "siw", "fakehca")] device: &str) {
    let in_forky = ibvrs_tests::forky_tree();
    with_every_device(|| {
        let expected = Expected::load(device, Library::RdmaCore);
        let on_rxe = Expected::load("rxe", Library::RdmaCore);
        let mut names = suite::names(Path::new(BINARY), &left_out(device));
        let marks = expected.marks_of_the_c_provider(&names);
        names.retain(|case| every_case() || device == "rxe" || on_rxe.lists(case));
        let mut cases = BTreeSet::from_iter(marks);
        cases.extend(expected.sample(&names, 0, 10));
        let run = beside_65(&in_forky, Library::RdmaCore, &command_for(device, &cases));
        assert_eq!(expected.check_part(&run).len(), cases.len(), "{run}");
    });
}

#[track_caller]
fn assert_all_passed(run: &Outcome, count: usize) {
    let passed = suite::rows(run).iter().filter(|row| row.verdict == Verdict::Pass).count();
    assert!(passed == count && run.status.success() && run.stderr.is_empty(), "{run}");
}

/// Linux 6.12 takes no events from programs, which `rdma_resolve_addrinfo` needs too.
#[test]
fn the_newest_kernel_takes_written_events() {
    const CASES: &str = "cm_addrinfo.written_events_keep_their_order \
        cm_addrinfo.resolved_by_event/channel cm_addrinfo.resolved_by_event/synchronous";
    let (binary, in_forky) = (suite::binary(), ibvrs_tests::forky_tree());
    Guest::new(Kernel::Forky).run(|| {
        fs::copy(binary, BINARY).expect("copying the suite");
        let command = format!("{} {CASES}", command("rxe"));
        assert_all_passed(&beside_65(&in_forky, Library::RdmaCore, &command), 3);
        assert_all_passed(&on_ours(&command), 3);
    });
}

/// On the host these cases have only the loopback, and may not make an interface.
#[test]
fn shm0_takes_the_hosts_addresses_and_no_other() {
    const CASES: &str = "cm_bind.one_address/ipv4 cm_bind.one_address/linklocal \
        cm_bind.port_is_taken_until_destroyed/ipv4 cm_bind.foreign_address \
        cm_resolve.address/linklocal cm_resolve.absent_neighbour \
        cm_connect.request_to_traffic/ipv4 cm_connect.request_to_traffic/ipv6 \
        cm_connect.request_to_traffic/linklocal cm_connect.request_to_traffic/ipv4-wildcard";
    with_every_device(|| {
        let options = format!("--lab --device shm0 --address {RXE_ADDRESS}");
        let run = on_ours(&format!("IBVRS_SHM=1 {BINARY} {options} {CASES}"));
        assert_all_passed(&run, CASES.split_whitespace().count());
    });
}

/// These make namespaces and change their user, which takes root.
#[test]
fn shm0_spans_containers_and_keeps_other_users_out() {
    const CASES: &str =
        "shm_soak.in_containers/* shm.another_user_cannot_join/* daemon.confines_itself/*";
    with_every_device(|| {
        let run = on_ours(&format!("IBVRS_SHM=1 {BINARY} --lab --device shm0 {CASES}"));
        assert_all_passed(&run, 5);
    });
}

/// The guest's `/tmp` is on overlayfs, as a container's is, where a mapping keeps no lock.
#[test]
fn shm0_works_with_its_fabric_on_overlayfs() {
    const CASES: &str = "data.both_directions/rc-2p shm.forked_child_cannot_use_the_context \
        shm.closing_leaves_no_thread_or_descriptor";
    with_every_device(|| {
        assert_eq!(shell("stat --file-system --format %T /tmp"), "overlayfs");
        let run =
            on_ours(&format!("IBVRS_SHM=1 IBVRS_FABRIC=/tmp/fabric {BINARY} -d shm0 {CASES}"));
        assert_all_passed(&run, 3);
        assert!(!Path::new("/tmp/fabric").exists());
    });
}

/// Valgrind takes seconds for each case on an emulated processor, so these stand for the parts of
/// the library that shm0 does not reach.
#[rstest]
#[case::rxe(
    "rxe",
    "data.lists/rc-ex datagram.reply/ud srq.resize* mw.invalidate/remote-type2 \
     cq.resize*/grow-rc gid.queries_agree/noioctl rsocket_datagram.connected"
)]
#[case::siw("siw", "data.lists/rc-srq")]
fn valgrind_finds_nothing(#[case] device: &str, #[case] cases: &str) {
    let cases = sample(cases.split_whitespace(), rotation(), 6);
    with_every_device(|| {
        let run = on_ours(&format!("{} {} {}", suite::VALGRIND, command(device), cases.join(" ")));
        let rows = Expected::load(device, Library::Ours).check_part(&run);
        assert_eq!(rows.len(), cases.len(), "{run}");
    });
}

/// Yama refuses `process_vm_*` from the second process of a case to the first.
#[test]
fn shm0_moves_data_under_yama() {
    let binary = suite::binary();
    with_every_device(|| {
        let user = OrdinaryUser::new();
        let cases = "--device shm0 random.operations/rc-2p data.both_directions/rc-2p";
        let program = user.ibvrs_run(user.install(&binary)).options(cases);
        // The C providers would otherwise be loaded for fake0.
        let program = program.env("IBVRS_PROVIDERS", "native");
        shell("echo 1 >/proc/sys/kernel/yama/ptrace_scope");
        let run = program.start().wait();
        shell("echo 0 >/proc/sys/kernel/yama/ptrace_scope");
        assert_eq!(Expected::load("shm", Library::Ours).check_part(&run).len(), 2, "{run}");
    });
}
