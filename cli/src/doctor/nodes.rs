//! The character devices in `/dev/infiniband`, and the modules behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use ibvrs_abi::verbs::{IBV_NODE_UNSPECIFIED, IBV_NODE_USNIC, IBV_NODE_USNIC_UDP};
use ibvrs_devices::{read_node_type, sysfs_root};
use ibvrs_uverbs::cdev;
use nix::errno::Errno;
use nix::sys::stat::makedev;

use super::report::{Check, Finding, Report};
use super::sysfs;

/// The kernel's uverbs devices, by the names of the RDMA devices that they lead to.
pub struct VerbsNodes(BTreeMap<String, DeviceFile>);

impl VerbsNodes {
    pub fn read() -> Self {
        const CLASS: &str = "class/infiniband_verbs";

        let nodes = sysfs::names_in(CLASS).into_iter().filter_map(|file| {
            Some((sysfs::read(&format!("{CLASS}/{file}/ibdev"))?, DeviceFile::of(CLASS, &file)?))
        });
        Self(nodes.collect())
    }
}

/// The file through which programs reach the device called `device`.
pub fn verbs(device: &str, nodes: &VerbsNodes) -> Finding {
    match nodes.0.get(device) {
        Some(node) => node.try_open(Check::new("node").device(device)),
        None => Check::new("modules").device(device).error(
            "the kernel does not offer it to programs",
            "`modprobe ib_uverbs`, and name that in /etc/modules-load.d",
        ),
    }
}

/// Only the programs that connect through librdmacm need it, so nothing here is an error.
pub fn examine_connection_manager(devices: &BTreeSet<String>, report: &mut Report) {
    // The emulator brings its own, of which the kernel knows nothing.
    if crate::run::is_emulated() || devices.iter().all(|device| has_no_connection_manager(device)) {
        return;
    }
    // A program's first channel would have the module loaded in the same way.
    cdev::request_rdma_cm();
    report.add(match DeviceFile::of("class/misc", "rdma_cm") {
        Some(node) => node.try_open(Check::new("rdma-cm")).excused(),
        None => Check::new("rdma-cm").warning(
            "the kernel does not offer its connection manager, which librdmacm needs",
            "`modprobe rdma_ucm`, and name that in /etc/modules-load.d",
        ),
    });
}

/// The manager serves InfiniBand, RoCE and iWARP, and not the transports of EFA and usNIC.
fn has_no_connection_manager(device: &str) -> bool {
    let kind = read_node_type(&sysfs_root().join("class/infiniband").join(device));
    matches!(kind, IBV_NODE_USNIC | IBV_NODE_USNIC_UDP | IBV_NODE_UNSPECIFIED)
}

/// A character device that the kernel has, whether or not `/dev` shows it.
struct DeviceFile {
    path: String,
    major: u64,
    minor: u64,
}

impl DeviceFile {
    fn of(class: &str, file: &str) -> Option<Self> {
        let number = sysfs::read(&format!("{class}/{file}/dev"))?;
        let (major, minor) = number.split_once(':')?;
        let path = format!("/dev/infiniband/{file}");
        Some(Self { path, major: major.parse().ok()?, minor: minor.parse().ok()? })
    }

    fn try_open(&self, check: Check) -> Finding {
        let Self { path, major, minor } = self;
        let pass_in = "start the container with `--device /dev/infiniband`";
        let make = format!("`mknod -m 666 {path} c {major} {minor}`, or {pass_in}");

        let number = makedev(*major, *minor);
        // Opening some other device could have an effect on it.
        let is_other =
            |found: fs::Metadata| !found.file_type().is_char_device() || found.rdev() != number;
        if fs::metadata(path).is_ok_and(is_other) {
            let message = format!("{path} is not the character device {major}:{minor}");
            let (fix, link) = (format!("remove it, then {make}"), cdev::udev_link(number));
            if fs::metadata(&link).is_ok_and(|found| !is_other(found)) {
                return check
                    .warning(format!("{message}, so programs use {}", link.display()), fix);
            }
            return check.error(message, fix);
        }
        let Err(error) = File::options().read(true).write(true).open(path) else {
            return check.ok(format!("{path} can be opened"));
        };
        let fix = if error.kind() == ErrorKind::NotFound {
            make
        } else if error.raw_os_error() == Some(Errno::EACCES as i32) {
            format!("`chmod 666 {path}`, or join its group; see which udev rule restricts it")
        } else {
            format!("allow the device {major}:{minor} in this job's cgroup, or {pass_in}")
        };
        check.error(format!("cannot open {path}: {error}"), fix)
    }
}
