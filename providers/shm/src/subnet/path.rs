//! Whether an address leads from one port to another.
//!
//! A QP's number already says which port has it. So an address is never looked up on the way, only
//! checked against that port, and two hosts may have the same GID.

use std::net::Ipv6Addr;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use super::{Port, Subnet};
use crate::fabric::digest;

fn destination(path: &ibv_ah_attr) -> Ipv6Addr {
    path.grh.dgid.raw.into()
}

impl Port {
    /// Checks that any packet gets to `to`, or says why not.
    #[inline]
    pub fn is_connected_to(&self, to: &Self) -> Result<(), &'static str> {
        match () {
            () if !self.is_up() => Err("the port is down"),
            () if !to.is_up() => Err("the peer's port is down"),
            () if self.is_ethernet() != to.is_ethernet() => Err("the peer has another link layer"),
            () if self.link_to(to).is_cut => Err("the link to the peer is cut"),
            () => Ok(()),
        }
    }

    /// The same for a packet with this address.
    #[inline]
    pub(crate) fn reaches(&self, path: &ibv_ah_attr, to: &Self) -> Result<(), &'static str> {
        self.is_connected_to(to)?;
        match self.is_ethernet() {
            false if path.dlid != to.lid() => {
                Err("dlid is not the LID of the destination QP's port")
            }
            false if path.is_global == 0 => Ok(()),
            _ => self.reaches_gid(path, to),
        }
    }

    fn reaches_gid(&self, path: &ibv_ah_attr, to: &Self) -> Result<(), &'static str> {
        let (index, gid) = (path.grh.sgid_index.into(), destination(path));
        let kind = self.gid_type(index);
        to.find_gid(gid, kind).ok_or("dgid is no GID of the destination QP's port")?;
        if kind == IBV_GID_TYPE_IB {
            return Ok(());
        }
        let source = self.gid(index).ok_or("the GID at sgid_index is gone")?;
        let is_routable = kind == IBV_GID_TYPE_ROCE_V2
            && !source.is_unicast_link_local()
            && !gid.is_unicast_link_local();
        match is_routable || self.is_beside(to) {
            true => Ok(()),
            false => Err(
                "the peer is in another IP network, which RoCE v1 and link-local GIDs do not reach",
            ),
        }
    }

    /// Whether no router is between the two, as far as their addresses tell.
    fn is_beside(&self, other: &Self) -> bool {
        let global = |port| Self::addresses(port).filter(|it| it.is_global());
        self.namespace() == other.namespace()
            || global(self).next().is_none()
            || global(other).next().is_none()
            || global(self).any(|ours| global(other).any(|theirs| ours.is_beside(theirs.ip)))
    }

    /// What a connected QP's packets show of its address, and what it expects in its peer's.
    ///
    /// An adapter drops a packet that does not come from where the QP sends to. The low half is a LID,
    /// and the high half a digest of RoCE's GIDs and their type.
    pub(crate) fn path_keys(&self, path: &ibv_ah_attr) -> [u32; 2] {
        if !self.is_ethernet() {
            return [self.lid(), path.dlid].map(u32::from);
        }
        let index = path.grh.sgid_index.into();
        let (ours, theirs) = (self.gid(index).map_or([0; 16], |it| it.octets()), path.grh.dgid.raw);
        let kind = self.gid_type(index).0 as u8;
        [[ours, theirs], [theirs, ours]]
            .map(|[from, to]| (digest(&[&from, &to, &[kind]]) as u32) << 16)
    }
}

impl Subnet {
    /// Fails as the kernel does when it looks for the MAC address of a RoCE destination.
    pub(crate) fn resolve_neighbour(&self, from: &Port, path: &ibv_ah_attr) -> Result<()> {
        let (index, gid) = (path.grh.sgid_index.into(), destination(path));
        let (kind, to) = (from.gid_type(index), gid.to_canonical());
        let Some(source) = from.gid(index).filter(|_| from.is_ethernet()) else { return Ok(()) };
        // The MAC address of these follows from the GID.
        if to.is_multicast() || kind == IBV_GID_TYPE_ROCE_V1 && gid.is_unicast_link_local() {
            return Ok(());
        }
        if gid.is_unspecified() {
            return Err(Error::invalid("dgid is zero, and RoCE goes by that alone"));
        }
        if source.to_canonical().is_ipv4() != to.is_ipv4() {
            return Err(Error::invalid(format!(
                "GID index {index} is {source} and dgid is {gid}, which are of different IP versions"
            )));
        }
        let mut ports = std::iter::once(from).chain(self.ports());
        ports.find_map(|port| port.find_gid(gid, kind)).map(drop).ok_or_else(|| {
            Error::new(
                Errno::ETIMEDOUT,
                format!("no Ethernet port of the fabric has the GID {gid}"),
            )
        })
    }
}
