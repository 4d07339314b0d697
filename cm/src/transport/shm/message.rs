//! The messages between the two ends of a connection.
//!
//! They stand for InfiniBand's REQ, REP, RTU and REJ. Its DREQ and DREP are each end's last
//! packet, which has no message. A process that dies has said both.

use ibvrs_abi::kernel::ucma::rdma_ucm_conn_param;
use ibvrs_shm::VERSION;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Address, Ece, Params, PrivateData, Reject, params::Carrier};

/// QP numbers and PSNs have 24 bits.
pub const NUMBER: u32 = 0xff_ffff;
/// Retry counts have 3.
pub const MOST_RETRIES: u8 = 7;

/// What one end offers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub params: Params,
    /// The first that it sends.
    pub psn: u32,
    pub ece: Ece,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Request { terms: Terms, datagram: bool, source: Address, destination: Address },
    Reply(Terms),
    Ready,
    Rejection(Reject, PrivateData),
}

#[derive(FromBytes, IntoBytes, Immutable, Default)]
#[repr(C)]
pub struct Wire {
    version: u64,
    kind: u8,
    datagram: u8,
    reason: u16,
    psn: u32,
    ece: Ece,
    source: [u64; 6],
    destination: [u64; 6],
    params: rdma_ucm_conn_param,
}

impl Message {
    pub fn encode(&self) -> Wire {
        let wire = |kind, Terms { params, psn, ece }: &Terms| Wire {
            version: VERSION,
            kind,
            psn: *psn,
            ece: *ece,
            params: params.to_kernel(),
            ..Default::default()
        };
        let end = |address: &Address| std::array::from_fn(|at| address.storage()[at]);
        match self {
            Self::Request { terms, datagram, source, destination } => Wire {
                datagram: (*datagram).into(),
                source: end(source),
                destination: end(destination),
                ..wire(1, terms)
            },
            Self::Reply(terms) => wire(2, terms),
            Self::Ready => wire(3, &Terms::default()),
            Self::Rejection(reason, data) => {
                let params = Params { private_data: data.clone(), ..Default::default() };
                Wire { reason: *reason as u16, ..wire(4, &Terms { params, ..Default::default() }) }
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
        if (wire.psn | params.qp_num) > NUMBER
            || (params.retry_count | params.rnr_retry_count) > MOST_RETRIES
        {
            return Err("a number in it is out of range");
        }
        let (length, terms) =
            (params.private_data.len(), Terms { params, psn: wire.psn, ece: wire.ece });
        let (message, room) = match wire.kind {
            1 => {
                let [source, destination] =
                    [wire.source, wire.destination].map(|end| Address::parse(end.as_bytes()));
                let (source, destination) =
                    source.zip(destination).ok_or("an address in it is of no known family")?;
                let datagram = wire.datagram != 0;
                let room = Carrier::Request.room(datagram, matches!(destination, Address::Ip(_)));
                (Self::Request { terms, datagram, source, destination }, room)
            }
            2 => (Self::Reply(terms), Carrier::Reply.room(to_datagram, false)),
            3 => (Self::Ready, 0),
            4 => {
                let mut reasons =
                    [Reject::NoListener, Reject::Consumer, Reject::VendorOption].into_iter();
                let reason = reasons
                    .find(|&reason| reason as u16 == wire.reason)
                    .ok_or("its reason is unknown")?;
                let room = Carrier::Rejection.room(to_datagram, false);
                (Self::Rejection(reason, terms.params.private_data), room)
            }
            _ => return Err("its kind is unknown"),
        };
        (length <= room).then_some(message).ok_or("its private data is too long")
    }
}
