//! A device as the kernel lists it, before it is opened.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use ibvrs_abi::{kernel::ioctl::rdma_driver_id, verbs::ibv_node_type};
use ibvrs_core::Result;

use crate::cdev;

/// A uverbs character device, and what discovery learned about it.
#[derive(Clone, Debug)]
pub struct Node {
    /// The device's name, such as `rxe0`.
    pub name: String,
    /// The character device's name, such as `uverbs0`.
    pub file_name: String,
    /// The character device's number.
    pub number: u64,
    /// The kernel's index of the device. Only netlink tells it.
    pub index: Option<u32>,
    /// When its folder in sysfs was made, if there is no index to tell it from its predecessors.
    pub created: Option<SystemTime>,
    /// The kernel driver. Only netlink tells it; otherwise it is `RDMA_DRIVER_UNKNOWN`.
    pub driver: rdma_driver_id,
    /// The version of the driver's private data.
    pub abi: u64,
    /// The node GUID, in host byte order.
    pub guid: u64,
    /// Channel adapter, iWARP NIC and so on.
    pub kind: ibv_node_type,
    /// How many ports it has, which may be more than a query can tell. Only netlink says.
    pub ports: Option<u32>,
    /// The device's folder in sysfs.
    pub sysfs: PathBuf,
}

impl Node {
    /// Whether both describe one device, which may have been renamed in between.
    pub fn is(&self, other: &Self) -> bool {
        (&self.file_name, self.index, self.created)
            == (&other.file_name, other.index, other.created)
    }

    /// Where the character device should be.
    pub fn path(&self) -> PathBuf {
        Path::new(cdev::FOLDER).join(&self.file_name)
    }

    /// Opens the character device, and never another that has its name.
    pub fn open(&self) -> Result<File> {
        cdev::open(&self.path(), self.number)
    }

    /// Reads a P_Key, which the kernel shows in sysfs only.
    pub fn read_pkey(&self, port: u8, index: u32) -> io::Result<u16> {
        let text = read_attribute(self.sysfs.join(format!("ports/{port}/pkeys/{index}")))?;
        u16::from_str_radix(text.trim_start_matches("0x"), 16).map_err(io::Error::other)
    }
}

/// Reads a one-line sysfs file, without its newline.
pub fn read_attribute(path: impl AsRef<Path>) -> io::Result<String> {
    let mut text = fs::read_to_string(path)?;
    text.truncate(text.trim_end().len());
    Ok(text)
}
