//! The character devices in `/dev/infiniband`, and the modules behind them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::errno::Errno;
use nix::sys::stat::makedev;

use super::report::{Check, Finding, Report};
use super::sysfs;

/// The file through which programs reach the device called `device`.
pub fn verbs(device: &str) -> Finding {
    const CLASS: &str = "class/infiniband_verbs";

    let is_its =
        |file: &String| sysfs::read(&format!("{CLASS}/{file}/ibdev")).as_deref() == Some(device);
    let file = sysfs::names_in(CLASS).into_iter().find(is_its);
    match file.and_then(|file| Node::of(CLASS, &file)) {
        Some(node) => node.try_open(Check::new("node").device(device)),
        None => Check::new("modules").device(device).error(
            "the kernel does not offer it to programs",
            "`modprobe ib_uverbs`, and name that in /etc/modules-load.d",
        ),
    }
}

/// Only the programs that connect through librdmacm need it, so nothing here is an error.
pub fn examine_connection_manager(report: &mut Report) {
    report.add(match Node::of("class/misc", "rdma_cm") {
        Some(node) => node.try_open(Check::new("rdma-cm")).excused(),
        None => Check::new("rdma-cm").warning(
            "the kernel does not offer its connection manager, which librdmacm needs",
            "`modprobe rdma_ucm`, and name that in /etc/modules-load.d",
        ),
    });
}

/// A character device that the kernel has, whether or not `/dev` shows it.
struct Node {
    path: String,
    major: u64,
    minor: u64,
}

impl Node {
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

        // Opening some other device could have an effect on it.
        let is_other = |found: fs::Metadata| {
            !found.file_type().is_char_device() || found.rdev() != makedev(*major, *minor)
        };
        if fs::metadata(path).is_ok_and(is_other) {
            let message = format!("{path} is not the character device {major}:{minor}");
            return check.error(message, format!("remove it, then {make}"));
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
