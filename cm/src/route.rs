//! Where an id is, and how it reaches its peer.

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_core::{Error, Result, convert};
use zerocopy::FromBytes;

use crate::Address;

/// The selector that says "exactly", and the bits beside it.
const EXACTLY: u8 = 2;
const VALUE: u8 = 0x3f;

/// What binding and resolving have found out so far.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// This end.
    pub source: Option<Address>,
    /// The other end.
    pub destination: Option<Address>,
    /// The device's port, or 0.
    pub port: u8,
    /// The partition, in network byte order.
    pub pkey: u16,
    /// This end's GID.
    pub sgid: ibv_gid,
    /// The other end's.
    pub dgid: ibv_gid,
    /// The path, and any alternative. iWARP has none.
    pub paths: Vec<ibv_path_data>,
}

impl Route {
    /// The primary path with this MTU, if its own is larger.
    pub fn narrowed(&self, mtu: ibv_mtu) -> Option<ibv_path_data> {
        let mut path = *self.paths.first().filter(|path| mtu_of(path).0 > mtu.0)?;
        path.path.mtu = EXACTLY << 6 | mtu.0 as u8;
        Some(path)
    }

    /// The paths with their fields apart.
    pub fn records(&self) -> impl Iterator<Item = ibv_sa_path_rec> {
        self.paths.iter().map(|ibv_path_data { flags, path, .. }| {
            let flow_and_hops = u32::from_be(path.flowlabel_hoplimit);
            convert!(path => ibv_sa_path_rec {
                dgid, sgid, dlid, slid, pkey;
                flow_label: (flow_and_hops >> 8).to_be(),
                hop_limit: flow_and_hops as u8,
                traffic_class: path.tclass,
                reversible: (path.reversible_numpath >> 7).into(),
                numb_path: 1,
                sl: u16::from_be(path.qosclass_sl) as u8 & 0xf,
                mtu_selector: EXACTLY,
                mtu: path.mtu & VALUE,
                rate_selector: EXACTLY,
                rate: path.rate & VALUE,
                packet_life_time_selector: EXACTLY,
                packet_life_time: path.packetlifetime & VALUE,
                preference: *flags as u8,
            })
        })
    }
}

/// A path's MTU, or the nearest that there is.
pub fn mtu_of(path: &ibv_path_data) -> ibv_mtu {
    ibv_mtu(u32::from(path.path.mtu & VALUE).clamp(IBV_MTU_256.0, IBV_MTU_4096.0))
}

/// Reads an array of `struct ibv_path_data`.
pub fn parse_paths(bytes: &[u8]) -> Result<Vec<ibv_path_data>> {
    let paths = bytes.chunks(size_of::<ibv_path_data>()).map(ibv_path_data::read_from_bytes);
    let paths: Result<_, _> = paths.collect();
    paths.map_err(|_| Error::invalid(format!("{} bytes are no array of paths", bytes.len())))
}
