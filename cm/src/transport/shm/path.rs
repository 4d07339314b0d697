//! The path between two ports.

use std::net::Ipv6Addr;

use ibvrs_abi::{kernel::write::ib_uverbs_ah_attr, rdmacm::*, verbs::*};
use ibvrs_shm::Port;

use crate::Address;

pub const PORT: u8 = 1;
pub const PKEY: u16 = 0xffff;
/// The flags of a general, primary path that is good in both directions.
pub const PRIMARY: u32 = 0b10_1011;
/// A packet's lifetime, as 4.096 µs times this power of two.
const LIFETIME: u8 = 16;
/// A QP waits for a packet to go and another to come back.
pub const DEFAULT_TIMEOUT: u8 = LIFETIME + 1;
/// Linux's default for IP.
const HOP_LIMIT: u8 = 64;

/// Each pair has this end first. Both ends work out the same path from the same addresses.
#[derive(Clone, Copy, Default)]
pub struct Path {
    /// The [numbers](Port::number) of the ports.
    pub ports: [u16; 2],
    lids: [u16; 2],
    pub gids: [ibv_gid; 2],
    /// On RoCE, that of our GID.
    pub sgid_index: Option<u8>,
}

impl Path {
    pub fn between(ends: [(&Port, &Address); 2]) -> Self {
        let is_ethernet = ends[0].0.is_ethernet();
        let (kind, default) =
            if is_ethernet { (IBV_GID_TYPE_ROCE_V2, 1) } else { (IBV_GID_TYPE_IB, 0) };
        // An address that is no GID, such as the loopback's, leaves both ends with their default GIDs.
        let indices =
            match ends.map(|(port, address)| port.find_gid(address.gid().raw.into(), kind)) {
                [Some(ours), Some(theirs)] => [ours, theirs],
                _ => [default; 2],
            };
        let gid = |at: usize| ends[at].0.gid(indices[at]).unwrap_or(Ipv6Addr::UNSPECIFIED).octets();
        Self {
            ports: ends.map(|(port, _)| port.number()),
            lids: ends.map(|(port, _)| port.lid()),
            gids: [0, 1].map(|at| ibv_gid { raw: gid(at) }),
            sgid_index: is_ethernet.then_some(indices[0] as u8),
        }
    }

    /// What a QP or an address handle needs.
    pub fn address(&self) -> ib_uverbs_ah_attr {
        let mut address =
            ib_uverbs_ah_attr { dlid: self.lids[1], port_num: PORT, ..Default::default() };
        if let Some(index) = self.sgid_index {
            address.is_global = 1;
            (address.grh.dgid, address.grh.sgid_index) = (self.gids[1].raw, index);
            address.grh.hop_limit = HOP_LIMIT;
        }
        address
    }

    pub fn record(&self) -> ibv_path_data {
        const EXACTLY: u8 = 2 << 6;
        let path = ibv_path_record {
            sgid: self.gids[0],
            dgid: self.gids[1],
            slid: self.lids[0].to_be(),
            dlid: self.lids[1].to_be(),
            flowlabel_hoplimit: u32::from(self.address().grh.hop_limit).to_be(),
            reversible_numpath: 0x81,
            pkey: PKEY,
            mtu: EXACTLY | IBV_MTU_4096.0 as u8,
            rate: EXACTLY | IBV_RATE_100_GBPS.0 as u8,
            packetlifetime: EXACTLY | LIFETIME,
            ..Default::default()
        };
        ibv_path_data { flags: PRIMARY, reserved: 0, path }
    }
}
