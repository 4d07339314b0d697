//! What an address, and the other values in a QP's attributes, must be on a given device.

use ibvrs_abi::verbs::*;

use super::at_most;
use crate::{Errno, Error, Queries, Result};

/// Checks that a device with `count` ports has this one.
pub fn check_port(port: u32, count: u32) -> Result<()> {
    if !(1..=count).contains(&port) {
        let cause = format!("there is no port {port}: the device's ports are 1 to {count}");
        return Err(Error::invalid(cause));
    }
    Ok(())
}

fn port(device: &dyn Queries, number: u8) -> Result<ibv_port_attr> {
    check_port(number.into(), device.query_device()?.phys_port_cnt_ex)?;
    device.query_port(number)
}

/// Checks that packets can be addressed as `address` says.
pub fn check_address(device: &dyn Queries, address: &ibv_ah_attr) -> Result<()> {
    let number = address.port_num;
    let port = port(device, number)?;
    if address.is_global == 0 {
        let kind = match port.link_layer {
            IBV_LINK_LAYER_ETHERNET => "is RoCE, so it ",
            _ if port.flags & IBV_QPF_GRH_REQUIRED != 0 => "",
            _ => return Ok(()),
        };
        return Err(Error::invalid(format!(
            "port {number} {kind}needs a GRH: set is_global, grh.dgid and grh.sgid_index"
        )));
    }
    let index = address.grh.sgid_index;
    if i32::from(index) >= port.gid_tbl_len {
        let length = port.gid_tbl_len;
        let cause = format!("GID index {index} is past the {length} entries of port {number}");
        return Err(Error::invalid(cause));
    }
    match device.query_gid(number.into(), index.into())? {
        Some(_) => Ok(()),
        None => {
            Err(Error::new(Errno::ENODATA, format!("GID index {index} of port {number} is empty")))
        }
    }
}

/// Checks the values of the attributes in `mask`, for a QP that is now on port `current_port`.
pub fn check_attributes(
    device: &dyn Queries,
    current_port: u8,
    attr: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) -> Result<()> {
    let number = if mask.contains(IBV_QP_PORT) { attr.port_num } else { current_port };
    if mask.intersects(IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_PATH_MTU) {
        let port = port(device, number)?;
        if mask.contains(IBV_QP_PKEY_INDEX) {
            at_most("pkey_index", attr.pkey_index, port.pkey_tbl_len.saturating_sub(1))?;
        }
        let (asked, most) = (attr.path_mtu, port.max_mtu);
        if mask.contains(IBV_QP_PATH_MTU) && !(IBV_MTU_256.0..=most.0).contains(&asked.0) {
            let cause = format!("path_mtu is {asked:?}, not one of IBV_MTU_256 to {most:?}");
            return Err(Error::invalid(cause));
        }
    }
    if mask.contains(IBV_QP_AV) {
        check_address(device, &attr.ah_attr)?;
        if attr.ah_attr.port_num != number {
            let other = attr.ah_attr.port_num;
            let cause = format!("ah_attr.port_num is {other}, but the QP is on port {number}");
            return Err(Error::invalid(cause));
        }
    }
    let limits = device.query_device()?.orig_attr;
    let (initiator, responder) = (limits.max_qp_init_rd_atom, limits.max_qp_rd_atom);
    [
        (IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", attr.max_rd_atomic, initiator),
        (IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", attr.max_dest_rd_atomic, responder),
        (IBV_QP_TIMEOUT, "timeout", attr.timeout, 31),
        (IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", attr.min_rnr_timer, 31),
        (IBV_QP_RETRY_CNT, "retry_cnt", attr.retry_cnt, 7),
        (IBV_QP_RNR_RETRY, "rnr_retry", attr.rnr_retry, 7),
    ]
    .into_iter()
    .filter(|(bit, ..)| mask.contains(*bit))
    .try_for_each(|(_, name, asked, limit)| at_most(name, i32::from(asked), limit))
}
