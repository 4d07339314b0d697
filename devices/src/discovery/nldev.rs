//! RDMA netlink.

use std::{cell::LazyCell, path::Path};

use ibvrs_abi::kernel::{ioctl::rdma_driver_id, netlink::*};
use ibvrs_uverbs::{
    Node,
    netlink::{Attributes, Nldev},
};

use super::{Unusable, node_type, sysfs};

/// The kernel's devices, or `None` if netlink does not tell them.
pub(super) fn list(root: &Path) -> Option<Vec<Result<Node, Unusable>>> {
    let mut nldev = Nldev::open()?;
    let devices = nldev.devices()?;
    // A kernel before 5.3 lists its devices here, and their character devices in sysfs only.
    let in_sysfs = LazyCell::new(|| sysfs::list(root).ok().flatten().unwrap_or_default());
    let describe = |device: &Vec<u8>| {
        let name = Attributes(device).text(RDMA_NLDEV_ATTR_DEV_NAME)?;
        let is_it = |found: &&Result<Node, Unusable>| {
            *found.as_ref().map_or_else(|unusable| &unusable.name, |node| &node.name) == name
        };
        let node = node(&mut nldev, root, &name, Attributes(device))
            .map(Ok)
            .or_else(|| in_sysfs.iter().find(is_it).cloned());
        let reason = "it has no uverbs character device; is ib_uverbs loaded?";
        Some(node.unwrap_or_else(|| Err(Unusable { name, reason: reason.to_owned() })))
    };
    Some(devices.iter().filter_map(describe).collect())
}

fn node(nldev: &mut Nldev, root: &Path, name: &str, device: Attributes<'_>) -> Option<Node> {
    let index = device.bytes(RDMA_NLDEV_ATTR_DEV_INDEX)?;
    let question =
        [(RDMA_NLDEV_ATTR_DEV_INDEX, index), (RDMA_NLDEV_ATTR_CHARDEV_TYPE, b"uverbs\0")];
    let answer = nldev.get(RDMA_NLDEV_CMD_GET_CHARDEV, &question)?;
    let file = Attributes(&answer);
    Some(Node {
        name: name.to_owned(),
        file_name: file.text(RDMA_NLDEV_ATTR_CHARDEV_NAME)?,
        // The kernel's encoding is that of `st_rdev`.
        number: file.get(RDMA_NLDEV_ATTR_CHARDEV)?,
        index: device.get(RDMA_NLDEV_ATTR_DEV_INDEX),
        created: None,
        driver: rdma_driver_id(file.get(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID).unwrap_or(0)),
        // The upper half is reserved.
        abi: file.get::<u64>(RDMA_NLDEV_ATTR_CHARDEV_ABI)? & u64::from(u32::MAX),
        guid: device.get(RDMA_NLDEV_ATTR_NODE_GUID)?,
        kind: node_type(device.get(RDMA_NLDEV_ATTR_DEV_NODE_TYPE)?),
        ports: device.get(RDMA_NLDEV_ATTR_PORT_INDEX),
        sysfs: sysfs::device_folder(root, name),
    })
}

/// Whether the kernel says that the device of this name is Omni-Path, which verbs present as
/// InfiniBand.
pub fn is_omni_path(name: &str) -> bool {
    let devices = Nldev::open().and_then(|mut nldev| nldev.devices()).unwrap_or_default();
    devices.iter().map(|device| Attributes(device)).any(|device| {
        device.text(RDMA_NLDEV_ATTR_DEV_NAME).as_deref() == Some(name)
            && device.text(RDMA_NLDEV_ATTR_DEV_PROTOCOL).as_deref() == Some("opa")
    })
}

/// Whether the kernel says that `fork` copies pinned pages, so that they need no protection.
pub fn copies_on_fork() -> bool {
    let ask = || {
        let answer = Nldev::open()?.get(RDMA_NLDEV_CMD_SYS_GET, &[])?;
        Attributes(&answer).get::<u8>(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK)
    };
    ask().is_some_and(|copies| copies != 0)
}
