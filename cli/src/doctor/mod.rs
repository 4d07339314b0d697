//! `ibvrs doctor`: why RDMA does not work here, and what to do about it.
//!
//! A check tries the real thing wherever it can, as the user and under the limits that a program
//! would have. It is left out once something that it depends on has failed, so that each cause is
//! reported once. This file decides which checks run, and which failures are the machine's.

mod device;
mod memlock;
mod nodes;
mod pci;
mod port;
mod report;
mod shm0;
mod sysfs;
mod transfer;

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, ensure};
use libibverbs_rs::{Device, Scan, Unusable};

use self::report::{Check, Finding, Report};
pub use self::transfer::initiate;
use crate::{discovery, libdir, run, shm};

/// Prints the findings, for scripts or for people, and fails if any is an error.
pub fn run(json: bool, out: &mut impl Write) -> Result<()> {
    let mut report = Report::default();
    examine(&mut report);
    report.print(json, out)?;
    ensure!(report.is_healthy(), "RDMA does not work here until the errors are fixed");
    Ok(())
}

fn examine(report: &mut Report) {
    let libraries = Check::new("libraries");
    let libdir = match libdir::unpack() {
        Ok(libdir) => libdir,
        Err(error) => {
            let fix = "set XDG_CACHE_HOME to a folder that only you can write to";
            return report.add(libraries.error(format!("{error:#}"), fix));
        }
    };
    report.add(libraries.ok(format!("unpacked in {}", libdir.path().display())));
    report.add(emulator());

    let (devices, discovery) = (Check::new("devices"), discovery::through(&libdir).shm(false));
    let search = || anyhow::Ok((discovery.scan()?, shm::by_default()?));
    let (scan, shm0_is_on) = match search() {
        Ok(found) => found,
        Err(error) => {
            let fix = "unset IBVRS_PROVIDERS and SYSFS_PATH, and see that /sys can be read";
            return report.add(devices.error(format!("{error:#}"), fix));
        }
    };

    let names = kernel_devices(&scan);
    let found = match names.is_empty() {
        true => "the kernel has no RDMA device".to_owned(),
        false => format!("the kernel has {}", Vec::from_iter(names.iter().cloned()).join(", ")),
    };
    report.add(match shm0_is_on {
        true => devices.ok(format!("{found}, and shm0 is on")),
        false if !names.is_empty() => devices.ok(format!("{found}, and shm0 is off")),
        false if let Some(hidden) = shm::Kernel::survey().ok().and_then(|it| it.hidden_adapter) => {
            let fix = "on the host, `rdma dev set DEVICE netns NAME`; or set IBVRS_SHM=1 for shm0";
            devices.error(hidden, fix)
        }
        false => devices.error(
            format!("{found}, and IBVRS_SHM turns shm0 off"),
            "unset IBVRS_SHM, or add Soft-RoCE: `rdma link add rxe0 type rxe netdev INTERFACE`",
        ),
    });

    // An idle second port or a spare adapter is common, and stops nothing. Nor do the adapters
    // matter to someone who has asked for shm0.
    let mut adapters = Report::default();
    if examine_adapters(&scan, &names, &mut adapters) || shm::setting() == Some(true) {
        adapters.excuse_errors();
    }
    report.append(adapters);
    if shm0_is_on {
        shm0::examine(&discovery.shm(true), report);
    }
}

fn emulator() -> Finding {
    let check = Check::new("emulator");
    match run::is_emulated() {
        true => check.ok("the adapter is emulated"),
        false => match ibvrs_emulator::check() {
            Ok(()) => check.ok("`ibvrs run --emulate` can offer an mlx5 or an EFA"),
            Err(error) => check.warning(
                format!("`ibvrs run --emulate` cannot work: {error}"),
                "allow that in the sandbox, or use shm0",
            ),
        },
    }
}

/// Without netlink, a search misses the devices that have no character device.
fn kernel_devices(scan: &Scan) -> BTreeSet<String> {
    let usable = scan.devices().iter().map(Device::name);
    let found = usable.chain(scan.unusable().iter().map(Unusable::name));
    found.map(str::to_owned).chain(sysfs::names_in("class/infiniband")).collect()
}

/// Returns whether any of them has a port that works.
fn examine_adapters(scan: &Scan, names: &BTreeSet<String>, report: &mut Report) -> bool {
    if names.is_empty() {
        pci::examine(report);
        return false;
    }
    let files = nodes::VerbsNodes::read();
    let working = names.iter().filter(|name| device::examine(name, scan, &files, report)).count();
    nodes::examine_connection_manager(names, report);
    working > 0
}
