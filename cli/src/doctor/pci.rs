//! On a machine without RDMA devices: the adapters whose kernel module is missing.

use super::report::{Check, Finding, Report};
use super::sysfs;

// Classes, without the byte of the programming interface.
const ETHERNET: u32 = 0x0200;
const INFINIBAND: [u32; 2] = [0x0207, 0x0c06];

const MELLANOX: u32 = 0x15b3;
const AMAZON: u32 = 0x1d0f;
const EFA: std::ops::RangeInclusive<u32> = 0xefa0..=0xefaf;

pub fn examine(report: &mut Report) {
    for finding in sysfs::names_in("bus/pci/devices").iter().filter_map(|slot| adapter(slot)) {
        report.add(finding);
    }
}

fn adapter(slot: &str) -> Option<Finding> {
    let path = |name| format!("bus/pci/devices/{slot}/{name}");
    let id = |name| u32::from_str_radix(sysfs::read(&path(name))?.strip_prefix("0x")?, 16).ok();
    let (class, vendor) = (id("class")? >> 8, id("vendor")?);
    let is_efa = vendor == AMAZON && EFA.contains(&id("device")?);
    let is_roce = vendor == MELLANOX && class == ETHERNET;
    if !(is_efa || is_roce || INFINIBAND.contains(&class)) {
        return None;
    }
    let module = match sysfs::link_name(&path("driver")).as_deref() {
        // It has been given to a virtual machine or to a driver in user space.
        Some("vfio-pci") => return None,
        Some("mlx4_core") => "mlx4_ib".to_owned(),
        _ if vendor == MELLANOX => "mlx5_ib".to_owned(),
        _ if is_efa => "efa".to_owned(),
        _ => sysfs::read(&path("modalias"))?,
    };
    let finding = Check::new("modules").device(slot).error(
        "this PCI adapter has no RDMA device here",
        format!(
            "`modprobe {module}`; if that is loaded, read `dmesg`, and see whether `rdma system` \
             keeps devices to one network namespace"
        ),
    );
    // Many machines have such a card for Ethernet alone.
    Some(if is_roce { finding.excused() } else { finding })
}
