//! `ibvrs doctor` on shm0 and on a made-up sysfs. `kernel_devices` has it on a real kernel.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use ibvrs_tests::Refusal;

use crate::diagnosis::{Diagnosis, doctor_after};
use crate::sandbox::{Sandbox, assert_fails, output, stdout};
use crate::subject::Subject;

/// Whatever the host has, the doctor sees only the devices that a test puts in the folder `sys`.
struct Machine(Sandbox);

impl Machine {
    fn new() -> Self {
        Refusal::Netlink.impose();
        Self(Sandbox::new())
    }

    fn confine(&self, mut command: Command) -> Command {
        command.env("SYSFS_PATH", self.0.path("sys"));
        command
    }

    fn doctor(&self, preamble: &str) -> Command {
        self.confine(doctor_after(&self.0, preamble))
    }

    #[track_caller]
    fn diagnose(&self, preamble: &str) -> Diagnosis {
        Diagnosis::of(&mut self.doctor(preamble))
    }

    fn add_pci(&self, slot: &str, [class, vendor, device]: [&str; 3], driver: Option<&str>) {
        let folder = self.0.folder(&format!("sys/bus/pci/devices/{slot}"), 0o755);
        for (name, text) in [("class", class), ("vendor", vendor), ("device", device)] {
            fs::write(folder.join(name), format!("0x{text}\n")).unwrap();
        }
        fs::write(folder.join("modalias"), format!("pci:v{vendor}\n")).unwrap();
        if let Some(driver) = driver {
            symlink(format!("../../drivers/{driver}"), folder.join("driver")).unwrap();
        }
    }
}

/// A machine on which processes may reach each other's memory, as far as Yama lets them.
#[track_caller]
fn assert_shm0_works(diagnosis: &Diagnosis, other_problems: &[(&str, &str)]) {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_confined = match yama.trim() {
        "" | "0" => false,
        "1" | "2" => !nix::unistd::geteuid().is_root(),
        _ => true,
    };
    if is_confined {
        diagnosis.finds(&[other_problems, &[("warning shm-transport shm0", "EPERM")]].concat());
    } else {
        diagnosis.finds(other_problems).says("ok shm-transport shm0", "wrote and read");
    }
}

#[test]
fn a_machine_without_an_adapter_is_healthy_and_is_left_as_it_was() {
    let machine = Machine::new();
    let (diagnosis, fabric) = (machine.diagnose(""), machine.0.path("fabric"));
    assert_shm0_works(&diagnosis, &[]);
    diagnosis.says("ok devices", "shm0 is on").says("ok gid shm0/1", "use index 0");
    diagnosis.says("ok shm-fabric shm0", fabric.to_str().unwrap());
    assert!(!fabric.exists());
}

#[test]
fn people_get_a_table_with_each_fix_and_a_verdict() {
    let machine = Machine::new();
    let mut doctor = machine.confine(machine.0.ibvrs("doctor"));
    assert!(stdout(&mut doctor).ends_with("\n\nRDMA works here."));

    assert_fails(doctor.env("IBVRS_SHM", "0"), 1, "RDMA does not work here");
    let table = String::from_utf8(output(&mut doctor).stdout).unwrap();
    let [.., finding, fix] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert!(finding.starts_with("error") && finding.ends_with("turns shm0 off"), "{table}");
    assert!(fix.trim_start().starts_with("fix: unset IBVRS_SHM"), "{table}");
}

#[test]
fn each_wrong_setting_is_found() {
    let machine = Machine::new();
    machine.0.folder("open", 0o777);
    let too_long = format!("IBVRS_FABRIC=/{}", "x".repeat(100));
    for (setting, title, words) in [
        ("HOME=$PWD/open TMPDIR=$PWD/open", "error libraries", "others can write"),
        ("IBVRS_PROVIDERS=both", "error devices", "IBVRS_PROVIDERS is \"both\""),
        ("IBVRS_SHM=0", "error devices", "IBVRS_SHM turns shm0 off"),
        ("IBVRS_FABRIC=a/b", "error shm-fabric shm0", "unset IBVRS_FABRIC"),
        (&too_long, "error shm-fabric shm0", "unset IBVRS_FABRIC"),
        ("IBVRS_FABRIC=$PWD/absent/fabric", "error shm-fabric shm0", "mount a tmpfs"),
        ("IBVRS_FABRIC=$PWD/open", "error shm-fabric shm0", "mode 0700"),
        ("ulimit -f 8;", "error shm-memory shm0", "raise `ulimit -f`"),
    ] {
        machine.diagnose(setting).finds(&[(title, words)]);
    }
}

#[test]
fn each_fault_of_shm0_is_found_and_its_fix_works() {
    let machine = Machine::new();
    let _member = Subject::start(&machine.0);
    for (fault, title, words) in [
        ("port-down", "error port shm0/1", "down"),
        ("gid 0 ::", "error gid shm0/1", "empty"),
        ("pkey 0 0", "error pkey shm0/1", "no partition"),
        ("remove", "error shm-fabric shm0", "removed"),
    ] {
        stdout(&mut machine.0.ibvrs(&format!("fault {fault}")));
        let diagnosis = machine.diagnose("");
        let remedy = diagnosis.finds(&[(title, words)]).remedy();
        stdout(&mut machine.0.ibvrs(remedy.strip_prefix("ibvrs ").unwrap()));
        assert_shm0_works(&machine.diagnose(""), &[]);
    }
}

#[test]
fn a_sandbox_without_memfd_stops_shm0() {
    let machine = Machine::new();
    Refusal::Memfd.impose();
    machine.diagnose("").finds(&[("error shm-memory shm0", "seccomp profile")]);
}

#[test]
fn a_sandbox_without_process_vm_only_slows_shm0() {
    let machine = Machine::new();
    Refusal::ProcessVm.impose();
    machine.diagnose("").finds(&[("warning shm-transport shm0", "process_vm_readv gives EPERM")]);
}

#[test]
fn an_adapter_without_its_module_is_found_on_the_bus() {
    let machine = Machine::new();
    machine.add_pci("ena", ["020000", "1d0f", "ec20"], Some("ena"));
    machine.add_pci("lent", ["020700", "15b3", "101b"], Some("vfio-pci"));
    machine.add_pci("roce", ["020000", "15b3", "1003"], Some("mlx4_core"));
    let roce = ("warning modules roce", "`modprobe mlx4_ib`");
    assert_shm0_works(&machine.diagnose(""), &[roce]);

    machine.add_pci("cx6", ["020700", "15b3", "101b"], Some("mlx5_core"));
    machine.add_pci("efa", ["020000", "1d0f", "efa1"], None);
    machine.add_pci("qib", ["0c0600", "1077", "7322"], None);
    let problems = [
        ("error modules cx6", "`modprobe mlx5_ib`"),
        ("error modules efa", "`modprobe efa`"),
        ("error modules qib", "`modprobe pci:v1077`"),
        roce,
    ];
    assert_shm0_works(&machine.diagnose(""), &problems);
}

#[test]
fn a_device_without_uverbs_is_an_error_unless_shm0_was_asked_for() {
    let machine = Machine::new();
    machine.0.folder("sys/class/infiniband/mlx5_0", 0o755);
    let manager = ("warning rdma-cm", "`modprobe rdma_ucm`");
    for (setting, title) in
        [("", "error modules mlx5_0"), ("IBVRS_SHM=1", "warning modules mlx5_0")]
    {
        assert_shm0_works(&machine.diagnose(setting), &[(title, "`modprobe ib_uverbs`"), manager]);
    }
}

/// These take root, to mount.
#[cfg(feature = "lab")]
mod as_root {
    use super::*;

    /// A preamble that puts a tmpfs with these options over `folder`, for the doctor alone.
    fn over(folder: &str, options: &str) -> String {
        format!("unshare -m sh -ec 'mount -t tmpfs -o {options} none {folder}; exec \"$@\"' sh")
    }

    #[test]
    fn a_dev_shm_that_is_read_only_or_full_stops_shm0() {
        for (options, words) in [("ro", "Read-only"), ("size=4k", "No space")] {
            let preamble = format!("IBVRS_FABRIC= {}", over("/dev/shm", options));
            let diagnosis = Machine::new().diagnose(&preamble);
            diagnosis.finds(&[("error shm-fabric shm0", words)]);
            diagnosis.says("error shm-fabric shm0", "mount a tmpfs");
        }
    }

    #[test]
    fn shm0_needs_either_proc_or_process_vm() {
        let (machine, no_proc) = (Machine::new(), over("/proc", "ro"));
        let no_emulator = ("warning emulator", "needs /proc");
        machine.diagnose(&no_proc).finds(&[no_emulator]);
        Refusal::ProcessVm.impose();
        for setting in ["", "IBVRS_SHM_DIRECT=1"] {
            let diagnosis = machine.diagnose(&format!("{setting} {no_proc}"));
            diagnosis.finds(&[no_emulator, ("error shm-transport shm0", "mount /proc")]);
        }
    }
}
