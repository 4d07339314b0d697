//! Ports, and their GID and P_Key tables. Where the kernel has no method, sysfs answers.

use std::{fmt::Arguments, io, net::Ipv6Addr};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Errno, convert};
use nix::net::if_::if_nametoindex;

use crate::{Udata, Uverbs, read_attribute, transport::Method};

/// The room to offer for the GID table: enough for most machines, then the most that one attribute
/// can describe.
const GID_ROOM: [usize; 2] = [32, u16::MAX as usize / size_of::<ibv_gid_entry>()];

impl Uverbs {
    /// `QUERY_PORT`.
    pub fn query_port(&self, port_num: u8) -> Result<ibv_port_attr, Errno> {
        let mut reply = ib_uverbs_query_port_resp_ex::default();
        let mut method = Method::<2>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT);
        method
            .value(UVERBS_ATTR_QUERY_PORT_PORT_NUM, u64::from(port_num))
            .output(UVERBS_ATTR_QUERY_PORT_RESP, &mut reply);
        if !self.try_method(&mut method)? {
            let request = ib_uverbs_query_port { port_num, ..Default::default() };
            reply.legacy_resp =
                self.command(IB_USER_VERBS_CMD_QUERY_PORT, &request, Udata::default())?;
        }
        let port = reply.legacy_resp;
        Ok(convert!(port => ibv_port_attr {
            gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr, pkey_tbl_len,
            lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width,
            active_speed, phys_state, flags;
            state: ibv_port_state(port.state.into()),
            max_mtu: ibv_mtu(port.max_mtu.into()),
            active_mtu: ibv_mtu(port.active_mtu.into()),
            link_layer: ibv_link_layer(port.link_layer),
            port_cap_flags2: reply.port_cap_flags2,
            active_speed_ex: reply.active_speed_ex,
        }))
    }

    /// `QUERY_PORT_SPEED`.
    pub fn query_port_speed(&self, port: u32) -> Result<u64, Errno> {
        let mut speed = 0u64;
        self.method(
            Method::<2>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT_SPEED)
                .value(UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM, u64::from(port))
                .output(UVERBS_ATTR_QUERY_PORT_SPEED_RESP, &mut speed),
        )?;
        Ok(speed)
    }

    /// `QUERY_GID_ENTRY`. A hole is `None`.
    pub fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>, Errno> {
        let mut entry = ibv_gid_entry::default();
        let mut method = Method::<4>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY);
        method
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, u64::from(port))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, u64::from(index))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0u32)
            .output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &mut entry);
        match self.try_method(&mut method) {
            Ok(true) => Ok(Some(entry)),
            Ok(false) => self.sysfs_gid(port, index),
            Err(Errno::ENODATA) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// `QUERY_GID_TABLE`, or else each entry in turn.
    pub fn query_gids(&self) -> Result<Vec<ibv_gid_entry>, Errno> {
        for room in GID_ROOM {
            let (mut entries, mut count) = (vec![ibv_gid_entry::default(); room], 0u64);
            let mut method = Method::<4>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE);
            method
                .value(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size_of::<ibv_gid_entry>() as u64)
                .value(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS, 0u32)
                .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &mut entries[..])
                .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &mut count);
            match self.try_method(&mut method) {
                Ok(true) => {
                    entries.truncate(count as usize);
                    return Ok(entries);
                }
                Ok(false) => break,
                // There are more entries than room.
                Err(Errno::EINVAL) => {}
                Err(errno) => return Err(errno),
            }
        }
        let mut entries = Vec::new();
        for port in 1..=self.query_device()?.orig_attr.phys_port_cnt {
            for index in 0..self.query_port(port)?.gid_tbl_len {
                entries.extend(self.query_gid(port.into(), index.cast_unsigned())?);
            }
        }
        Ok(entries)
    }

    fn port_attribute(&self, port: u32, file: Arguments<'_>) -> io::Result<String> {
        read_attribute(self.node.sysfs.join(format!("ports/{port}/{file}")))
    }

    fn sysfs_gid(&self, port_num: u32, gid_index: u32) -> Result<Option<ibv_gid_entry>, Errno> {
        let read =
            |folder| self.port_attribute(port_num, format_args!("{folder}/{gid_index}")).ok();
        let gid: Ipv6Addr = read("gids").and_then(|text| text.parse().ok()).ok_or(Errno::EINVAL)?;
        if gid.is_unspecified() {
            return Ok(None);
        }
        // sysfs has one name for InfiniBand and RoCE v1, and the link layer tells them apart.
        let link_layer = || self.port_attribute(port_num, format_args!("link_layer")).ok();
        let gid_type = match read("gid_attrs/types").as_deref() {
            Some("RoCE v2") => IBV_GID_TYPE_ROCE_V2,
            Some(_)
                if link_layer().as_deref() == Some("Ethernet") && self.node.kind == IBV_NODE_CA =>
            {
                IBV_GID_TYPE_ROCE_V1
            }
            _ => IBV_GID_TYPE_IB,
        };
        // The interface may be in another network namespace, and the GID is good all the same.
        let netdev = read("gid_attrs/ndevs").and_then(|name| if_nametoindex(&*name).ok());
        let (gid, ndev_ifindex) = (ibv_gid { raw: gid.octets() }, netdev.unwrap_or(0));
        Ok(Some(ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }))
    }
}
