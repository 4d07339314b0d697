//! What two QPs need to know of each other.

use ibvrs_abi::verbs::*;
use zerocopy::{
    FromBytes, IntoBytes,
    network_endian::{U16, U32},
    transmute,
};

use crate::{Error, Gid, Result, service::is_datagram};

/// The first byte of an endpoint's bytes.
const FORMAT: u8 = 1;
const KINDS: [ibv_qp_type; 6] =
    [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_DRIVER, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV];

/// All that a peer needs to reach a QP. Two programs exchange these in any way they like, as
/// [bytes](Self::to_bytes) or with the `serde` feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(into = "[u8; 32]", try_from = "[u8; 32]"))]
pub struct Endpoint {
    pub(super) kind: ibv_qp_type,
    pub(super) mtu: ibv_mtu,
    /// How many reads and atomics it serves at once.
    pub(super) reads: u8,
    pub(super) number: u32,
    /// Its first packet sequence number or, for UD and SRD, its Q_Key.
    pub(super) psn_or_qkey: u32,
    pub(super) lid: u16,
    pub(super) gid: Gid,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire {
    format: u8,
    kind: u8,
    mtu: u8,
    reads: u8,
    number: U32,
    psn_or_qkey: U32,
    lid: U16,
    reserved: U16,
    gid: [u8; 16],
}

impl Endpoint {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 32;

    /// The QP's number.
    pub fn qp_number(&self) -> u32 {
        self.number
    }

    /// The LID of its port; 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The GID that it uses.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// A form that later versions will read too, with numbers in network byte order.
    ///
    /// | offset | bytes | field |
    /// |--:|--:|---|
    /// | 0 | 1 | the format, 1 |
    /// | 1 | 1 | `enum ibv_qp_type` |
    /// | 2 | 1 | `enum ibv_mtu` |
    /// | 3 | 1 | how many reads and atomics it serves at once |
    /// | 4 | 4 | the QP's number |
    /// | 8 | 4 | its first PSN or, for UD and SRD, its Q_Key |
    /// | 12 | 2 | the LID |
    /// | 14 | 2 | zero |
    /// | 16 | 16 | the GID |
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        transmute!(Wire {
            format: FORMAT,
            kind: self.kind.0 as u8,
            mtu: self.mtu.0 as u8,
            reads: self.reads,
            number: self.number.into(),
            psn_or_qkey: self.psn_or_qkey.into(),
            lid: self.lid.into(),
            reserved: U16::ZERO,
            gid: self.gid.into(),
        })
    }

    /// The reverse of [`to_bytes`](Self::to_bytes). It refuses bytes that are no endpoint.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Result<Self> {
        let Wire { format, kind, mtu, reads, number, psn_or_qkey, lid, gid, .. } =
            transmute!(bytes);
        let (kind, mtu) = (ibv_qp_type(kind.into()), ibv_mtu(mtu.into()));
        let (number, psn_or_qkey) = (number.get(), psn_or_qkey.get());
        let fault = if format != FORMAT {
            format!("its format is {format}, not {FORMAT}")
        } else if !KINDS.contains(&kind) {
            format!("{} is no type of QP", kind.0)
        } else if !(IBV_MTU_256.0..=IBV_MTU_4096.0).contains(&mtu.0) {
            format!("{} is no MTU", mtu.0)
        } else if number >> 24 != 0 || (!is_datagram(kind) && psn_or_qkey >> 24 != 0) {
            "its QP number or PSN has more than 24 bits".to_owned()
        } else {
            return Ok(Self {
                kind,
                mtu,
                reads,
                number,
                psn_or_qkey,
                lid: lid.get(),
                gid: gid.into(),
            });
        };
        Err(Error::invalid("read endpoint", fault))
    }
}

impl From<Endpoint> for [u8; Endpoint::BYTES] {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_bytes()
    }
}

impl TryFrom<[u8; Endpoint::BYTES]> for Endpoint {
    type Error = Error;

    fn try_from(bytes: [u8; Endpoint::BYTES]) -> Result<Self> {
        Self::from_bytes(bytes)
    }
}
