//! What the two ends of a connection tell each other.

use arrayvec::ArrayVec;
use ibvrs_abi::{kernel::ucma::*, rdmacm::*};
use ibvrs_core::{Error, Result, convert};

/// The application's own bytes in a request, a reply or a rejection.
pub type PrivateData = ArrayVec<u8, 255>;

/// The parameters that one end offers: `struct rdma_conn_param` of rdma_connect(3).
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Debug, PartialEq)]
pub struct Params {
    /// On InfiniBand and RoCE it arrives padded with zeros to the size of its message.
    pub private_data: PrivateData,
    /// How many reads and atomics this end serves at once; `RDMA_MAX_RESP_RES` for the most.
    pub responder_resources: u8,
    /// How many it starts at once; `RDMA_MAX_INIT_DEPTH` for the most.
    pub initiator_depth: u8,
    /// Whether its adapter has end-to-end flow control.
    pub flow_control: u8,
    /// How often both ends repeat a request that timed out. Only the connecting end's counts.
    pub retry_count: u8,
    /// How often the peer repeats a send that found no receive; 7 is for ever.
    pub rnr_retry_count: u8,
    /// Whether the QP has an SRQ. The id's own QP overrides this and the next.
    pub srq: u8,
    /// The QP.
    pub qp_num: u32,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            private_data: PrivateData::new(),
            responder_resources: RDMA_MAX_RESP_RES,
            initiator_depth: RDMA_MAX_INIT_DEPTH,
            flow_control: 0,
            retry_count: 7,
            rnr_retry_count: 7,
            srq: 0,
            qp_num: 0,
        }
    }
}

impl Params {
    pub(crate) fn from_kernel(from: &rdma_ucm_conn_param) -> Self {
        convert!(from => Self {
            responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq,
            qp_num;
            private_data: unpack(&from.private_data, from.private_data_len),
        })
    }

    pub(crate) fn to_kernel(&self) -> rdma_ucm_conn_param {
        convert!(self => rdma_ucm_conn_param {
            responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq,
            qp_num;
            private_data: pack(&self.private_data),
            private_data_len: self.private_data.len() as u8,
            valid: 1,
        })
    }
}

pub fn unpack(field: &[u8; 256], length: u8) -> PrivateData {
    field[..length.into()].iter().copied().collect()
}

pub fn pack(data: &PrivateData) -> [u8; 256] {
    let mut field = [0; 256];
    field[..data.len()].copy_from_slice(data);
    field
}

/// Enhanced connection establishment: a vendor, and options that only its adapters understand.
pub type Ece = rdma_ucm_ece;

/// Why a request was rejected: the Reason field of a REJ (InfiniBand specification, volume 1,
/// chapter 12). It is an event's status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reject {
    /// Nothing listens there: "invalid service ID".
    NoListener = 8,
    /// The application did not want it.
    Consumer = 28,
    /// The application could not meet its ECE options.
    VendorOption = 35,
}

/// The CM messages that carry the application's private data: REQ, REP and REJ, or for a UD service
/// SIDR_REQ and SIDR_REP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MessageKind {
    Request,
    Reply,
    Rejection,
}

impl MessageKind {
    /// How many bytes it has for the application, by the tables of message contents in the InfiniBand
    /// specification, volume 1, chapter 12. A request to an IP address spends 36 on its IP header.
    pub fn capacity(self, datagram: bool, over_ip: bool) -> usize {
        let addresses = if over_ip { 36 } else { 0 };
        match (self, datagram) {
            (Self::Request, false) => 92 - addresses,
            (Self::Reply, false) => 196,
            (Self::Rejection, false) => 148,
            (Self::Request, true) => 216 - addresses,
            (Self::Reply | Self::Rejection, true) => 136,
        }
    }

    pub fn check(self, length: usize, datagram: bool, over_ip: bool) -> Result<()> {
        let room = self.capacity(datagram, over_ip);
        let name = match self {
            Self::Request => "request",
            Self::Reply => "reply",
            Self::Rejection => "rejection",
        };
        (length <= room).then_some(()).ok_or_else(|| {
            Error::invalid(format!("{length} bytes of private data, but a {name} holds {room}"))
        })
    }
}
