//! The messages between the two ends of a connection.
//!
//! They stand for the REQ, REP, RTU and REJ of the InfiniBand specification (volume 1, chapter 12). Its
//! DREQ and DREP are each end's last packet, which has no message. A process that dies has sent both.

use ibvrs_abi::{kernel::ucma::rdma_ucm_conn_param, verbs::*};
use ibvrs_shm::VERSION;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Address, Ece, Params, PrivateData, Reject, params::MessageKind};

/// QP numbers and PSNs have 24 bits.
pub const MAX_24_BIT: u32 = 0xff_ffff;
/// Retry counts have 3 bits.
pub const MAX_RETRIES: u8 = 7;

/// What one end offers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConnInfo {
    pub params: Params,
    /// Its starting PSN.
    pub psn: u32,
    pub ece: Ece,
    /// That of a path which the program has given to the end that connects.
    pub mtu: Option<ibv_mtu>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Request { info: ConnInfo, datagram: bool, source: Address, destination: Address },
    Reply(ConnInfo),
    ReadyToUse,
    Rejection(Reject, PrivateData),
}

#[derive(FromBytes, IntoBytes, Immutable, Default)]
#[repr(C)]
pub struct Wire {
    version: u64,
    kind: u8,
    datagram: u8,
    reason: u8,
    mtu: u8,
    psn: u32,
    ece: Ece,
    source: [u64; 6],
    destination: [u64; 6],
    params: rdma_ucm_conn_param,
}

impl Message {
    pub fn encode(&self) -> Wire {
        let wire = |kind, ConnInfo { params, psn, ece, mtu }: &ConnInfo| Wire {
            version: VERSION,
            kind,
            mtu: mtu.map_or(0, |mtu| mtu.0 as u8),
            psn: *psn,
            ece: *ece,
            params: params.to_kernel(),
            ..Default::default()
        };
        let end = |address: &Address| std::array::from_fn(|at| address.storage()[at]);
        match self {
            Self::Request { info, datagram, source, destination } => Wire {
                datagram: (*datagram).into(),
                source: end(source),
                destination: end(destination),
                ..wire(1, info)
            },
            Self::Reply(info) => wire(2, info),
            Self::ReadyToUse => wire(3, &ConnInfo::default()),
            Self::Rejection(reason, data) => {
                let params = Params { private_data: data.clone(), ..Default::default() };
                Wire {
                    reason: *reason as u8,
                    ..wire(4, &ConnInfo { params, ..Default::default() })
                }
            }
        }
    }

    /// Reads a message to an id of this kind, or says what is wrong with it.
    pub fn parse(bytes: &[u8], to_datagram: bool) -> Result<Self, &'static str> {
        let wire = Wire::read_from_bytes(bytes).map_err(|_| "it has the wrong length")?;
        let params = Params::from_kernel(&wire.params);
        if wire.version != VERSION {
            return Err("it is from another version of shm0");
        }
        if (wire.psn | params.qp_num) > MAX_24_BIT
            || (params.retry_count | params.rnr_retry_count) > MAX_RETRIES
            || u32::from(wire.mtu) > IBV_MTU_4096.0
        {
            return Err("a number in it is out of range");
        }
        let mtu = (wire.mtu != 0).then_some(ibv_mtu(wire.mtu.into()));
        let (length, info) =
            (params.private_data.len(), ConnInfo { params, psn: wire.psn, ece: wire.ece, mtu });
        let (message, room) = match wire.kind {
            1 => {
                let [source, destination] =
                    [wire.source, wire.destination].map(|end| Address::parse(end.as_bytes()));
                let (source, destination) =
                    source.zip(destination).ok_or("an address in it is of no known family")?;
                let datagram = wire.datagram != 0;
                let room =
                    MessageKind::Request.capacity(datagram, matches!(destination, Address::Ip(_)));
                (Self::Request { info, datagram, source, destination }, room)
            }
            2 => (Self::Reply(info), MessageKind::Reply.capacity(to_datagram, false)),
            3 => (Self::ReadyToUse, 0),
            4 => {
                let mut reasons =
                    [Reject::NoListener, Reject::Consumer, Reject::VendorOption].into_iter();
                let reason = reasons
                    .find(|&reason| reason as u8 == wire.reason)
                    .ok_or("its reason is unknown")?;
                let room = MessageKind::Rejection.capacity(to_datagram, false);
                (Self::Rejection(reason, info.params.private_data), room)
            }
            _ => return Err("its kind is unknown"),
        };
        (length <= room).then_some(message).ok_or("its private data is too long")
    }
}
