//! RDMA netlink.

use std::path::Path;

use ibvrs_abi::{
    kernel::{ioctl::rdma_driver_id, netlink::*},
    verbs::ibv_node_type,
};
use ibvrs_uverbs::Node;
use netlink_packet_core::NLM_F_DUMP;
use nix::sys::socket::SockProtocol;

use super::{Unusable, sysfs};
use crate::netlink::{Attributes, Netlink};

fn message(command: u16) -> u16 {
    RDMA_NL_NLDEV << 10 | command
}

/// The kernel's devices, or `None` if netlink does not tell them.
pub(super) fn list(root: &Path) -> Option<Vec<Result<Node, Unusable>>> {
    let mut netlink = Netlink::open(SockProtocol::NetlinkRDMA).ok()?;
    let devices = netlink.ask(message(RDMA_NLDEV_CMD_GET), NLM_F_DUMP, &[], &[]).ok()?;
    let describe = |device: &Vec<u8>| {
        let name = Attributes(device).text(RDMA_NLDEV_ATTR_DEV_NAME)?;
        // A kernel before 5.3 lists its devices here, and their character devices in sysfs only.
        let node = node(&mut netlink, root, &name, Attributes(device))
            .map(Ok)
            .or_else(|| sysfs::find(root, &name));
        let reason = "it has no uverbs character device; is ib_uverbs loaded?";
        Some(node.unwrap_or_else(|| Err(Unusable { name, reason: reason.to_owned() })))
    };
    Some(devices.iter().filter_map(describe).collect())
}

fn node(netlink: &mut Netlink, root: &Path, name: &str, device: Attributes<'_>) -> Option<Node> {
    let index = device.bytes(RDMA_NLDEV_ATTR_DEV_INDEX)?;
    let question =
        [(RDMA_NLDEV_ATTR_DEV_INDEX, index), (RDMA_NLDEV_ATTR_CHARDEV_TYPE, b"uverbs\0")];
    let answers = netlink.ask(message(RDMA_NLDEV_CMD_GET_CHARDEV), 0, &[], &question).ok()?;
    let file = Attributes(answers.first()?);
    Some(Node {
        name: name.to_owned(),
        file_name: file.text(RDMA_NLDEV_ATTR_CHARDEV_NAME)?,
        // The kernel's encoding is that of `st_rdev`.
        number: file.get(RDMA_NLDEV_ATTR_CHARDEV)?,
        index: device.get(RDMA_NLDEV_ATTR_DEV_INDEX),
        created: None,
        driver: rdma_driver_id(file.get(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID).unwrap_or(0)),
        abi: file.get(RDMA_NLDEV_ATTR_CHARDEV_ABI)?,
        guid: device.get(RDMA_NLDEV_ATTR_NODE_GUID)?,
        kind: ibv_node_type(device.get::<u8>(RDMA_NLDEV_ATTR_DEV_NODE_TYPE)?.into()),
        ports: device.get(RDMA_NLDEV_ATTR_PORT_INDEX),
        sysfs: sysfs::device_folder(root, name),
    })
}

/// Whether the kernel says that `fork` copies pinned pages, so that they need no protection.
pub fn copies_on_fork() -> bool {
    let ask = || {
        let mut netlink = Netlink::open(SockProtocol::NetlinkRDMA).ok()?;
        let answers = netlink.ask(message(RDMA_NLDEV_CMD_SYS_GET), 0, &[], &[]).ok()?;
        Attributes(answers.first()?).get::<u8>(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK)
    };
    ask().is_some_and(|copies| copies != 0)
}
