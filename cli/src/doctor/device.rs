//! One of the kernel's devices, from its character device to its ports.

use libibverbs_rs::{Device, Result, Scan};

use super::report::{Check, Finding, Report};
use super::{memlock, nodes, port};

/// Returns whether a program can use some port of the device called `name`.
pub fn examine(name: &str, scan: &Scan, files: &nodes::VerbsNodes, report: &mut Report) -> bool {
    if !report.passes(nodes::verbs(name, files)) {
        return false;
    }
    let Some(device) = scan.devices().iter().find(|device| device.name() == name) else {
        let unusable = scan.unusable().iter().find(|device| device.name() == name);
        report.add(undriven(name, unusable.map_or("the search missed it", |it| it.reason())));
        return false;
    };
    let (check, provider) = (Check::new("provider").device(name), device.provider());
    report.add(check.ok(match device.provider_release() {
        Some(release) => format!("{provider}, in C, from rdma-core {release}"),
        None => format!("{provider}, in Rust"),
    }));
    try_out(device, report).unwrap_or_else(|error| {
        let fix = "read `dmesg`, and see whether `rdma.max` of this job's cgroup rules it out";
        report.passes(Check::new("open").device(name).error(error, fix))
    })
}

fn undriven(name: &str, reason: &str) -> Finding {
    if reason.starts_with(ibvrs_installation::REFUSED) {
        let fix = "upgrade libibverbs-rs, or install a distribution's own rdma-core; until then, \
                   `ibvrs run` runs programs on the system's libibverbs";
        return Check::new("provider-release").device(name).error(reason, fix);
    }
    let fix = "install rdma-core's providers (ibverbs-providers on Debian, libibverbs on Red Hat) \
               or name one in RDMAV_DRIVERS, and unset IBVRS_PROVIDERS";
    Check::new("provider").device(name).error(reason, fix)
}

fn try_out(device: &Device, report: &mut Report) -> Result<bool> {
    let context = device.open()?;
    let can_register = report.passes(memlock::examine(&context.create_pd()?)?);
    let mut has_port = false;
    for number in 1..=context.port_count() {
        has_port |= port::examine(device, &context.port(number)?, report);
    }
    Ok(can_register && has_port)
}
