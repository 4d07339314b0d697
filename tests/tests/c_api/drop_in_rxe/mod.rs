//! Debian's unmodified programs on rxe0, under real kernels. Those in this file use verbs alone.

mod cm;
mod hosts;
mod linked;
mod system_calls;

use std::fs;

use ibvrs_tests::{Guest, Kernel, Library, Program, Refusal, sample};
use rstest::rstest;

use Setting::{Linux6_1, Linux6_12, NoIoctl, NoNetlink};

/// A kernel, and what it refuses.
#[derive(Clone, Copy)]
enum Setting {
    Linux6_1,
    Linux6_12,
    NoIoctl,
    NoNetlink,
}

impl Setting {
    #[track_caller]
    fn run(self, body: impl FnOnce()) {
        static OLD: Guest = Guest::new(Kernel::Linux6_1);
        static NEW: Guest = Guest::new(Kernel::Linux6_12);
        let (guest, refusal) = match self {
            Linux6_1 => (&OLD, None),
            Linux6_12 => (&NEW, None),
            NoIoctl => (&NEW, Some(Refusal::Ioctl)),
            NoNetlink => (&NEW, Some(Refusal::Netlink)),
        };
        guest.run(|| {
            if let Some(refusal) = refusal {
                refusal.impose();
            }
            body();
        });
    }

    /// Linux 6.12 takes both forms of a tool. Linux 6.1 and the refused ioctl take one each.
    fn share_of(self, forms: [&str; 2]) -> Vec<&str> {
        match self {
            Linux6_1 => sample(forms, 0, 2),
            NoIoctl => sample(forms, 1, 2),
            Linux6_12 | NoNetlink => forms.into(),
        }
    }
}

/// More than any queue below holds, so that every ring wraps.
const ITERATIONS: u32 = 80;

fn run_perftest(tool: &str, options: &str) {
    let depth = if tool.ends_with("_bw") { "-t 16 -Q 4" } else { "" };
    let size = if tool.contains("atomic") { "" } else { "-s 2048" };
    let tool = Program::new(tool).options(&format!("-d rxe0 -x 1 {depth} {size} {options}"));
    ibvrs_tests::perftest(tool, ITERATIONS, "127.0.0.1");
}

fn run_pingpong(transport: &str, options: &str) {
    let shape = match transport {
        "ud" => "-s 512 -r 16",
        "srq" => "-s 8192 -r 16 -q 4",
        _ => "-s 8192 -r 16",
    };
    let tool = Program::new(format!("ibv_{transport}_pingpong"));
    ibvrs_tests::pingpong(tool.options(&format!("-d rxe0 -g 1 {shape} {options}")), ITERATIONS);
}

#[rstest]
fn perftest(
    #[values(Linux6_1, Linux6_12, NoIoctl)] on: Setting,
    #[values("write", "read", "send", "atomic")] verb: &str,
) {
    on.run(|| {
        for measure in on.share_of(["lat", "bw"]) {
            run_perftest(&format!("ib_{verb}_{measure}"), "");
        }
    });
}

#[rstest]
#[case::unreliable_connection("ib_write_bw", "-c UC")]
#[case::datagrams("ib_send_lat", "-c UD -s 512")]
#[case::shared_receive_queue("ib_send_bw", "--use-srq")]
#[case::inline_data("ib_send_lat", "-s 64 -I 64")]
#[case::events("ib_read_lat", "-e")]
#[case::lists_of_requests("ib_write_bw", "-l 4")]
#[case::compare_and_swap("ib_atomic_lat", "-A CMP_AND_SWAP")]
fn perftest_with(#[case] tool: &str, #[case] options: &str) {
    Linux6_12.run(|| run_perftest(tool, options));
}

#[rstest]
fn pingpong(
    #[values(Linux6_1, Linux6_12, NoIoctl)] on: Setting,
    #[values("rc", "uc", "ud", "srq")] transport: &str,
) {
    on.run(|| {
        for options in on.share_of(["", "-e -c"]) {
            run_pingpong(transport, options);
        }
    });
}

#[rstest]
fn pingpong_through_an_extended_qp(#[values(Linux6_1, Linux6_12, NoIoctl)] on: Setting) {
    on.run(|| run_pingpong("rc", "-N -e -c"));
}

#[rstest]
#[case::timestamps("-t")]
#[case::on_demand_paging("-o")]
#[case::device_memory("-j")]
fn pingpong_learns_what_rxe_lacks(#[case] option: &str) {
    Linux6_12.run(|| {
        let tool = Program::new("ibv_rc_pingpong").options("-d rxe0 -g 1").arg(option);
        let ours = tool.start().wait();
        let theirs = tool.on(Library::RdmaCore).start().wait();
        assert_eq!(theirs.status.code(), Some(1), "{theirs}");
        assert_eq!((ours.status, ours.stderr), (theirs.status, theirs.stderr));
    });
}

#[rstest]
fn output_is_rdma_cores(
    #[values(Linux6_1, Linux6_12, NoIoctl, NoNetlink)] on: Setting,
    #[values(("ibv_devices", ""), ("ibv_devinfo", "-v"))] command: (&str, &str),
) {
    on.run(|| {
        let tool = Program::new(command.0).options(command.1);
        let ours = tool.run();
        assert!(ours.contains("rxe0"), "{ours}");
        pretty_assertions::assert_eq!(ours, tool.on(Library::RdmaCore).run());
    });
}

/// The chosen system calls of both sides of `ibv_rc_pingpong -c`, one a line. A buffer shows as
/// its first byte, in hexadecimal.
fn traced_pingpong(strace_filter: &str) -> String {
    let logs = tempfile::tempdir().unwrap();
    let strace = Program::new("strace").options(strace_filter).options("-ff -xx -s 1 -o");
    let tool = strace.arg(logs.path().join("log")).options("ibv_rc_pingpong -d rxe0 -g 1 -r 4 -c");
    ibvrs_tests::pingpong(tool, 10);
    let logs = fs::read_dir(logs.path()).unwrap();
    logs.map(|log| fs::read_to_string(log.unwrap().path()).unwrap()).collect()
}

const COMMANDS: &str = "-P /dev/infiniband/uverbs0 -e trace=ioctl,write";

/// `enum ib_uverbs_write_cmds`, which is the first byte of a `write()` command.
const CONTROL_COMMANDS: [(&str, u8); 11] = [
    ("GET_CONTEXT", 0),
    ("QUERY_PORT", 2),
    ("ALLOC_PD", 3),
    ("DEALLOC_PD", 4),
    ("REG_MR", 9),
    ("DEREG_MR", 13),
    ("CREATE_CQ", 18),
    ("DESTROY_CQ", 20),
    ("CREATE_QP", 24),
    ("MODIFY_QP", 26),
    ("DESTROY_QP", 27),
];

/// Those of [`CONTROL_COMMANDS`] that the kernel accepted through `write()`.
fn written(trace: &str) -> Vec<(&'static str, u8)> {
    let accepted = |number: u8| {
        let mut calls = trace.lines().filter(|call| !call.contains("= -1"));
        calls.any(|call| {
            call.starts_with("write(") && call.contains(&format!("\"\\x{number:02x}\""))
        })
    };
    CONTROL_COMMANDS.into_iter().filter(|&(_, number)| accepted(number)).collect()
}

#[rstest]
fn ioctls_carry_the_control_commands(#[values(Linux6_1, Linux6_12)] on: Setting) {
    on.run(|| {
        let trace = traced_pingpong(COMMANDS);
        assert!(trace.contains("RDMA_VERBS_IOCTL"), "{trace}");
        assert_eq!(written(&trace), [], "{trace}");
    });
}

#[test]
fn write_carries_them_when_ioctls_are_refused() {
    NoIoctl.run(|| {
        let trace = traced_pingpong(COMMANDS);
        let ioctls: Vec<_> = trace.lines().filter(|call| call.starts_with("ioctl(")).collect();
        assert!(!ioctls.is_empty() && ioctls.iter().all(|call| call.contains("ENOTTY")), "{trace}");
        assert_eq!(written(&trace), CONTROL_COMMANDS, "{trace}");
    });
}

#[rstest]
#[case::netlink(Linux6_12, false)]
#[case::sysfs(NoNetlink, true)]
fn discovery_asks_netlink_and_does_without(#[case] on: Setting, #[case] refused: bool) {
    on.run(|| {
        let trace = traced_pingpong("-e trace=socket");
        let sockets: Vec<_> = trace.lines().filter(|call| call.contains("NETLINK_RDMA")).collect();
        assert!(!sockets.is_empty(), "{trace}");
        assert!(sockets.iter().all(|call| call.contains("EPROTONOSUPPORT") == refused), "{trace}");
    });
}
