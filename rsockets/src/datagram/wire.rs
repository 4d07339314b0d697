//! The headers of datagrams.
//!
//! A datagram goes by UDP until its sender knows the receiver's QP. Each UDP datagram says which QP
//! its sender has, and one with data is answered by one without. From then on it goes by UD.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use arrayvec::ArrayVec;

const TAG: [u8; 4] = [0x55; 4];
const DATA: u8 = 0;
const ANSWER: u8 = 7;

/// Room for the longest header.
pub type Header = ArrayVec<u8, 28>;

fn octets(ip: IpAddr) -> ArrayVec<u8, 16> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into_iter().collect(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The header of a UDP datagram.
pub fn udp_header(from: IpAddr, qp_num: u32, has_data: bool) -> Header {
    let (version, length) = if from.is_ipv4() { (4, 16) } else { (6, 28) };
    let fields = [version, if has_data { DATA } else { ANSWER }, length, 0];
    [TAG, fields, qp_num.to_be_bytes()].into_iter().flatten().chain(octets(from)).collect()
}

/// The sender's QP, and the data if there is any.
pub fn parse_udp(bytes: &[u8]) -> Option<(u32, Option<&[u8]>)> {
    let [version, kind, length, _, _, a, b, c] = *bytes.strip_prefix(&TAG)?.first_chunk()?;
    let data =
        bytes.get(length.into()..).filter(|_| matches!((version, length), (4, 16) | (6, 28)))?;
    Some((u32::from_be_bytes([0, a, b, c]), (kind == DATA).then_some(data)))
}

/// The header of a UD datagram, which only says whom it is from.
pub fn ud_header(from: SocketAddr) -> Header {
    let [high, low] = from.port().to_be_bytes();
    let (start, flow) = match from {
        SocketAddr::V4(_) => ([4, 8, high, low], None),
        SocketAddr::V6(from) => ([6, 24, high, low], Some(from.flowinfo().to_be_bytes())),
    };
    start.into_iter().chain(flow.into_iter().flatten()).chain(octets(from.ip())).collect()
}

/// The sender, and the length of the header.
pub fn parse_ud(bytes: &[u8]) -> Option<(SocketAddr, usize)> {
    let (&[version, length, high, low], rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    let from = match (version, length) {
        (4, 8) => (*rest.first_chunk::<4>()?, port).into(),
        (6, 24) => {
            let (flow, rest) = rest.split_first_chunk()?;
            SocketAddrV6::new(
                (*rest.first_chunk::<16>()?).into(),
                port,
                u32::from_be_bytes(*flow),
                0,
            )
            .into()
        }
        _ => return None,
    };
    Some((from, length.into()))
}
