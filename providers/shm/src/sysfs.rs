//! What the files of an adapter's folder in sysfs hold. `ibvrs run` makes the folder, and its preload asks
//! here each time that one of them is opened.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use crate::{
    limits::{TABLE_LENGTH, VERSION},
    shared::Traffic,
    subnet::{Adapter, Port, Subnet},
};

/// That of the device which the folder is under. A search of the kernel's devices passes over it.
pub const MODALIAS: &str = "platform:ibvrs-shm";

type Attribute<T> = (&'static str, fn(&Port) -> T);

const ATTRIBUTES: [Attribute<String>; 17] = [
    ("board_id", |_| "ibvrs-shm".to_owned()),
    ("fw_ver", |_| format!("{VERSION}.0.0")),
    ("hca_type", |_| "shm".to_owned()),
    ("hw_rev", |_| "0x0".to_owned()),
    ("node_desc", |port| format!("{} {}", port.node_name(), port.device_name())),
    ("node_guid", |port| colons(&port.guid().to_be_bytes())),
    ("node_type", |_| "1: CA".to_owned()),
    ("sys_image_guid", |port| colons(&port.guid().to_be_bytes())),
    ("ports/1/cap_mask", |port| format!("{:#010x}", port.attributes().port_cap_flags)),
    ("ports/1/lid", |port| format!("{:#x}", port.lid())),
    ("ports/1/lid_mask_count", |port| port.attributes().lmc.to_string()),
    ("ports/1/link_layer", |port| {
        if port.is_ethernet() { "Ethernet" } else { "InfiniBand" }.into()
    }),
    ("ports/1/phys_state", |port| if port.is_up() { "5: LinkUp" } else { "2: Polling" }.into()),
    ("ports/1/rate", |_| "100 Gb/sec (4X EDR)".to_owned()),
    ("ports/1/sm_lid", |port| format!("{:#x}", port.attributes().sm_lid)),
    ("ports/1/sm_sl", |port| port.attributes().sm_sl.to_string()),
    ("ports/1/state", |port| if port.is_up() { "4: ACTIVE" } else { "1: DOWN" }.into()),
];

/// A folder with a file for each index. There is no text for a hole that the kernel refuses to read.
type Table = (&'static str, fn(&Port, u32) -> Option<String>);

const PKEYS: &str = "ports/1/pkeys";
const TABLES: [Table; 4] = [
    (PKEYS, |port, index| Some(format!("{:#06x}", port.pkey(index)?))),
    ("ports/1/gids", |port, index| {
        Some(colons(&port.gid(index).map_or([0; 16], |it| it.octets())))
    }),
    ("ports/1/gid_attrs/types", |port, index| {
        let is_v2 = port.gid_type(index) == IBV_GID_TYPE_ROCE_V2;
        port.gid(index).map(|_| if is_v2 { "RoCE v2" } else { "IB/RoCE v1" }.to_owned())
    }),
    // The kernel has none on InfiniBand. Scripts look here for the address to give rdma_cm.
    ("ports/1/gid_attrs/ndevs", |port, index| {
        Some(port.gid(index).and(port.interface_of_gid(index))?.interface_name())
    }),
];

const COUNTERS: &str = "ports/1/counters/";
type Counter = (&'static str, fn(Traffic, &Port) -> u64);

/// Data is counted in words of four bytes.
const TRAFFIC: [Counter; 5] = [
    ("port_xmit_data", |traffic, _| traffic.sent_bytes.div_ceil(4)),
    ("port_rcv_data", |traffic, _| traffic.received_bytes.div_ceil(4)),
    ("port_xmit_packets", |traffic, _| traffic.sent),
    ("port_rcv_packets", |traffic, _| traffic.received),
    ("link_downed", |_, port| port.count(crate::subnet::Change::Link).div_ceil(2).into()),
];

/// Monitors read these too. They count what cannot happen without a cable and a switch.
const PHYSICAL: [&str; 12] = [
    "VL15_dropped",
    "excessive_buffer_overrun_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_constraint_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
    "port_xmit_wait",
    "symbol_error",
];

impl Adapter {
    /// The paths of the files in its folder.
    pub fn files(&self) -> Vec<String> {
        let entries = TABLES.iter().flat_map(|&(folder, _)| {
            let length =
                if folder == PKEYS { TABLE_LENGTH as u32 } else { self.shape.gid_table_length() };
            (0..length).map(move |index| format!("{folder}/{index}"))
        });
        let counters = TRAFFIC.iter().map(|(name, _)| name).chain(&PHYSICAL);
        let attributes = ATTRIBUTES.iter().map(|(name, _)| name.to_string());
        attributes.chain(entries).chain(counters.map(|name| format!("{COUNTERS}{name}"))).collect()
    }

    /// What one of them holds now, without its newline. This opens no device and starts no thread.
    pub fn read(&self, file: &str) -> Result<String> {
        let absent = || Error::new(Errno::ENOENT, format!("{} has no file {file:?}", self.name()));
        if self.is_removed() {
            return Err(Error::new(Errno::ENODEV, "the device has been removed"));
        }
        if let Some(name) = file.strip_prefix(COUNTERS) {
            return match TRAFFIC.iter().find(|(known, _)| *known == name) {
                Some((_, count)) => Ok(self.count(*count).to_string()),
                None => PHYSICAL.contains(&name).then(|| "0".to_owned()).ok_or_else(absent),
            };
        }
        if let Some((_, text)) = ATTRIBUTES.iter().find(|(name, _)| *name == file) {
            return Ok(Subnet::preview(self, text));
        }
        let (folder, index) = file.rsplit_once('/').ok_or_else(absent)?;
        let table = TABLES.iter().find(|(name, _)| *name == folder);
        let ((_, text), index) = table.zip(index.parse().ok()).ok_or_else(absent)?;
        Subnet::preview(self, |port| text(port, index)).ok_or(Error::invalid("the entry is empty"))
    }

    /// The segments of a fabric whose last process was killed are still there to be counted.
    fn count(&self, count: fn(Traffic, &Port) -> u64) -> u64 {
        let (fabric, subnet) = (self.fabric(), self.fabric().map_subnet().ok());
        match subnet.as_ref().and_then(|subnet| Some((subnet, subnet.find(self.guid())?))) {
            Some((subnet, port)) => count(fabric.traffic(subnet, port), port),
            None => Subnet::preview(self, |port| count(port.traffic(std::iter::empty()), port)),
        }
    }
}

fn colons(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))).join(":")
}
