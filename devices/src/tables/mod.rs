//! The GID and P_Key tables of a port.

mod namespace;
mod pkey;

use std::borrow::Cow;

use ibvrs_abi::verbs::{IBV_LINK_LAYER_ETHERNET, ibv_gid_entry, ibv_port_attr};
use ibvrs_core::{Queries, Result};
use ibvrs_uverbs::Node;

pub use self::{
    namespace::interface_name,
    pkey::{PKey, PKeyTable},
};

/// The part of a port that is slow to read, and that changes only with an event.
#[derive(Debug)]
pub struct Tables {
    port: u8,
    /// `None` on InfiniBand, where the kernel changes the table without telling user space.
    gids: Option<Vec<ibv_gid_entry>>,
    pkeys: PKeyTable,
}

impl Tables {
    /// The tables of a port of `device`, which is the kernel's `node` if it has one.
    pub fn query(
        device: &dyn Queries,
        node: Option<&Node>,
        port: u8,
        attr: &ibv_port_attr,
    ) -> Result<Self> {
        let ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        let mut gids = ethernet.then(|| query_gids(device, port)).transpose()?;
        if let (Some(gids), Some(_)) = (&mut gids, node) {
            namespace::forget_foreign_interfaces(gids);
        }
        Ok(Self { port, gids, pkeys: PKeyTable::new(device, node, port, attr.pkey_tbl_len)? })
    }

    /// The GIDs that are assigned. Those of InfiniBand are asked of `device` each time.
    pub fn gids(&self, device: &dyn Queries) -> Result<Cow<'_, [ibv_gid_entry]>> {
        if let Some(cached) = &self.gids {
            return Ok(cached.into());
        }
        let mut gids = query_gids(device, self.port)?;
        // InfiniBand adapters report a GUID that is not assigned as the prefix alone.
        gids.retain(|entry| entry.gid.raw[8..] != [0; 8]);
        Ok(gids.into())
    }

    /// The P_Keys.
    pub fn pkeys(&self) -> &PKeyTable {
        &self.pkeys
    }
}

fn query_gids(device: &dyn Queries, port: u8) -> Result<Vec<ibv_gid_entry>> {
    let mut gids = device.query_gids()?;
    gids.retain(|entry| entry.port_num == port.into());
    Ok(gids)
}
