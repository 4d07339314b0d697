//! `ibvrs doctor`.

use std::fs;

use ibvrs_tests::{RXE_ADDRESS, Release, control_fakehca, shell};

use super::in_guest;
use crate::diagnosis::{Diagnosis, doctor_after};
use crate::sandbox::{Sandbox, stdout};

/// Leaves root without what exempts it from file modes, the memlock limit and Yama.
const POWERLESS: &str = "setpriv --bounding-set -dac_override,-ipc_lock,-sys_ptrace";

#[track_caller]
fn diagnose(sandbox: &Sandbox, preamble: &str) -> Diagnosis {
    Diagnosis::of(&mut doctor_after(sandbox, preamble))
}

#[test]
fn each_fault_of_a_node_is_found() {
    in_guest(|sandbox, _| {
        shell("cd /dev/infiniband; chmod 0 uverbs0 rdma_cm");
        let diagnosis = diagnose(sandbox, POWERLESS);
        shell("chmod 666 /dev/infiniband/rdma_cm");
        diagnosis.finds(&[("error node rxe0", "`chmod 666"), ("warning rdma-cm", "`chmod 666")]);

        shell("ln -sf /dev/null /dev/infiniband/uverbs0");
        diagnose(sandbox, "").finds(&[("error node rxe0", "not the character device")]);

        let number = shell("cat /sys/class/infiniband_verbs/uverbs0/dev");
        shell(&format!("mkdir /dev/char; mknod /dev/char/{number} c {}", number.replace(':', " ")));
        let diagnosis = diagnose(sandbox, "");
        shell("rm -r /dev/char");
        diagnosis.finds(&[("warning node rxe0", "programs use /dev/char")]);

        shell("rm /dev/infiniband/uverbs0");
        shell(diagnose(sandbox, "").finds(&[("error node rxe0", "No such file")]).remedy());
        let mended = diagnose(sandbox, POWERLESS);
        // The kernel removes only the nodes that it has made.
        shell("rm /dev/infiniband/uverbs0");
        mended.finds(&[]).says("ok devices", "rxe0, and shm0 is off");
        mended.says("ok provider rxe0", "rxe, in Rust").says("ok memlock rxe0", "any amount");
        mended.says("ok gid rxe0/1", &format!("use index 1: ::ffff:{RXE_ADDRESS}"));
    });
}

#[test]
fn each_limit_on_a_job_is_found() {
    in_guest(|sandbox, _| {
        let under = |limit| diagnose(sandbox, &format!("ulimit {limit}; {POWERLESS}"));
        under("-l 64").finds(&[("error memlock rxe0", "limits.conf")]);
        under("-Sl 8192").finds(&[("warning memlock rxe0", "`ulimit -l unlimited`")]);
        diagnose(sandbox, "ulimit -l 64;").finds(&[]).says("ok memlock rxe0", "does not bind");

        let groups = sandbox.folder("cgroup", 0o755).display().to_string();
        shell(&format!("mount -t cgroup -o devices,rdma none {groups}; mkdir {groups}/{{a,b}}"));
        let within = |group: &str, file: &str, rule: &str| {
            fs::write(format!("{groups}/{group}/{file}"), rule).unwrap();
            diagnose(sandbox, &format!("echo $$ >{groups}/{group}/cgroup.procs;"))
        };
        let no_node = within("a", "devices.deny", "c 231:* rw");
        let no_context = within("b", "rdma.max", "rxe0 hca_handle=0");
        shell(&format!("umount {groups}"));
        no_node.finds(&[("error node rxe0", "this job's cgroup")]);
        no_context.finds(&[("error open rxe0", "`rdma.max`")]);
    });
}

#[test]
fn yama_only_slows_shm0() {
    in_guest(|sandbox, _| {
        // This scope would let the doctor into its own child, but not one peer into another.
        fs::write("/proc/sys/kernel/yama/ptrace_scope", "1").unwrap();
        let preamble = format!("IBVRS_SHM=1 {POWERLESS}");
        let diagnosis = diagnose(sandbox, &preamble);
        shell(diagnosis.finds(&[("warning shm-transport shm0", "slower")]).remedy());
        diagnose(sandbox, &preamble).finds(&[]).says("ok shm-transport shm0", "wrote and read");
    });
}

#[test]
fn a_provider_that_is_missing_or_of_an_unknown_release_is_found() {
    in_guest(|sandbox, fakehca| {
        let provider = Release::new(Release::DEBIAN).provider("rxe");
        fs::copy(&provider, sandbox.path("home").join(provider.file_name().unwrap())).unwrap();
        fs::write(sandbox.path("home/libibverbs.so.1.99.99.0"), "").unwrap();
        let alone = "IBVRS_PROVIDERS=hosted RDMAV_DRIVERS=$HOME/librxe";
        diagnose(sandbox, alone).finds(&[("error provider-release rxe0", "rdma-core 99")]);
        let named = diagnose(sandbox, &format!("{alone} IBVRS_PROVIDER_RELEASE=44"));
        named.finds(&[]).says("ok provider rxe0", "in C, from rdma-core 44");

        // It is only a warning, because rxe0 works.
        fakehca.load("driver_id=15");
        let diagnosis = diagnose(sandbox, "IBVRS_PROVIDERS=native");
        diagnosis.finds(&[("warning provider fake0", "there is no provider")]);
    });
}

#[test]
fn a_fault_of_a_port_is_an_error_once_no_other_port_works() {
    in_guest(|sandbox, fakehca| {
        fakehca.load("");
        control_fakehca("state 1 1");
        control_fakehca("state 2 2");
        shell("ip -4 address flush rdma0");
        // The kernel updates the table from a work queue.
        shell("while grep -q ffff: /sys/class/infiniband/rxe0/ports/1/gids/1; do sleep 0.1; done");
        diagnose(sandbox, "").finds(&[
            ("warning port fake0/1", "check the cable"),
            ("warning port fake0/2", "start a subnet manager"),
            ("warning gid rxe0/1", "`ip address add ADDRESS/PREFIX dev rdma0`"),
        ]);

        shell("ip link set rdma0 down");
        for command in ["state 1 4", "state 2 4", "gid 1 0 ::", "gid 1 2 ::", "gid 1 5 ::"] {
            control_fakehca(command);
        }
        (0..8).for_each(|index| control_fakehca(&format!("pkey 2 {index} 0")));
        diagnose(sandbox, "").finds(&[
            ("error gid fake0/1", "give it a GUID"),
            ("error pkey fake0/2", "add the port to a partition"),
            ("error port rxe0/1", "`ip link set rdma0 up`"),
        ]);
    });
}

#[test]
fn an_iwarp_port_needs_neither_table() {
    let modules = ibvrs_tests::modules();
    in_guest(|sandbox, _| {
        ibvrs_tests::add_siw0(&modules);
        diagnose(sandbox, "").finds(&[]).says("ok port siw0/1", "active");
    });
}

#[test]
fn rdma_ucm_is_loaded_on_demand_and_efa_needs_none() {
    in_guest(|sandbox, fakehca| {
        shell("rmmod rdma_ucm");
        diagnose(sandbox, "").finds(&[]).says("ok rdma-cm", "can be opened");

        shell("rdma link delete rxe0; rmmod rdma_ucm");
        fakehca.load("protocol=efa");
        let diagnosis = diagnose(sandbox, "");
        let info = stdout(&mut sandbox.ibvrs("info fake0"));
        shell("[[ ! -e /sys/module/rdma_ucm ]] || exit 1; modprobe rdma_ucm");
        diagnosis.finds(&[]).says("ok port fake0/1", "active");
        assert!(info.contains("fake0 port 1: active, Unspecified, MTU"), "{info}");
    });
}
