//! shm0 in `/sys` and `/dev`, under `ibvrs run`.

use crate::sandbox::{Sandbox, assert_fails, stdout};
use crate::subject::Subject;

const PORT: &str = "/sys/class/infiniband/shm0/ports/1";

fn read(sandbox: &Sandbox, files: &str) -> String {
    stdout(&mut sandbox.shell("--shm", &format!("cd {PORT} && cat {files}"))).replace('\n', "|")
}

#[test]
fn each_device_is_where_an_adapter_would_be() {
    let script = "for device in /sys/class/infiniband/shm*; do
        verbs=$(ls $device/device/infiniband_verbs)
        test -c /dev/infiniband/$verbs && cat /sys/class/infiniband_verbs/$verbs/ibdev $device/ports/1/link_layer
        cat $(readlink -f $device)/../../numa_node
    done";
    let found = stdout(&mut Sandbox::new().shell("--devices 2 --link-layer ethernet", script));
    assert_eq!(found, "shm0\nEthernet\n-1\nshm1\nEthernet\n-1");
}

#[test]
fn a_file_is_live_by_whichever_way_it_is_opened() {
    let sandbox = Sandbox::new();
    let _subject = Subject::start(&sandbox);
    assert_eq!(
        read(&sandbox, "state lid gid_attrs/types/0 pkeys/0"),
        "4: ACTIVE|0x1|IB/RoCE v1|0xffff"
    );
    for fault in ["port-down", "gid 1 fe80::7"] {
        stdout(&mut sandbox.ibvrs(&format!("fault {fault}")));
    }
    assert_eq!(
        read(&sandbox, "gids/1 counters/link_downed"),
        "fe80:0000:0000:0000:0000:0000:0000:0007|1"
    );
    for script in [
        format!("cat {PORT}/state"),
        format!("read line <{PORT}/state; echo $line"),
        format!("cat $(realpath {PORT})/state"),
        format!("grep -rhs DOWN {PORT}/ || true"),
        format!("sed -n p {PORT}/state"),
        format!(
            "python3 -c 'import pathlib; print(next(pathlib.Path(\"{PORT}\").glob(\"sta*\")).read_text())'"
        ),
    ] {
        assert_eq!(stdout(&mut sandbox.shell("--shm", &script)), "1: DOWN", "{script}");
    }
}

#[test]
fn holes_and_writes_fail_as_the_kernels_do() {
    let sandbox = Sandbox::new();
    assert_fails(
        &mut sandbox.shell("--shm", &format!("cat {PORT}/gid_attrs/types/1")),
        1,
        "Invalid argument",
    );
    assert_fails(
        &mut sandbox.shell("--shm", &format!("echo 1 | tee {PORT}/state")),
        1,
        "Permission denied",
    );
    assert_eq!(read(&sandbox, "state"), "4: ACTIVE");
}

#[test]
fn counters_outlive_their_processes_however_those_end() {
    let (sandbox, counters) = (
        Sandbox::new(),
        "counters/port_xmit_data counters/port_rcv_data counters/port_rcv_packets",
    );
    assert_eq!(read(&sandbox, counters), "0|0|0");
    for (round, ending) in [(1, "close"), (2, "destroy 0"), (3, "receive 0"), (4, "close")] {
        let mut subject = Subject::start(&sandbox);
        subject.says(&[("write 0", "success"), ("write 1", "success")]);
        let expected = format!("{0}|{0}|{1}", 50 * round, 2 * round);
        assert_eq!(read(&sandbox, counters), expected);
        subject.says(&[(ending, "ok")]);
        drop(subject);
        assert_eq!(read(&sandbox, counters), expected, "after {ending}");
    }
    assert!(!sandbox.path("fabric").exists());
}

#[test]
fn the_view_is_not_taken_for_the_kernels_devices() {
    let sandbox = Sandbox::new();
    let under_run = |command| {
        stdout(&mut sandbox.shell("--shm", &format!("{} {command}", crate::sandbox::IBVRS)))
    };
    for command in ["devices", "doctor"] {
        assert_eq!(under_run(command), stdout(sandbox.ibvrs(command).env("IBVRS_SHM", "1")));
    }
    assert_eq!(
        under_run("run --no-shm -- sh -c 'ls /sys/class/infiniband 2>&1 | grep -c shm0; true'"),
        "0"
    );
}
