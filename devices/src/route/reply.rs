//! The address that answers a received datagram.

use std::net::{Ipv4Addr, Ipv6Addr};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Queries, Result};
use zerocopy::IntoBytes;

/// The "next header" of InfiniBand's own transport, as opposed to RoCE v2's UDP.
const NEXT_HEADER_IBA: u8 = 0x1b;

/// What the 40 bytes before a datagram say, whichever header they hold.
#[derive(Debug, PartialEq)]
struct Header {
    source: Ipv6Addr,
    destination: Ipv6Addr,
    roce_v2: bool,
    flow_label: u32,
    hop_limit: u8,
    traffic_class: u8,
}

impl Header {
    /// They hold a GRH, an IPv6 header, or 20 undefined bytes and then an IPv4 header.
    fn parse(grh: &ibv_grh) -> Result<Self> {
        let (first, ipv4) = (u32::from_be(grh.version_tclass_flow), &grh.as_bytes()[20..]);
        let looks_ipv6 = first >> 28 == 6;
        // The undefined bytes may start with a 6 too. Then the checksum decides.
        if (ipv4[0] >> 4 == 4 && !looks_ipv6) || (ipv4[0] == 0x45 && checksum(ipv4) == 0xffff) {
            let address =
                |at: usize| Ipv4Addr::new(ipv4[at], ipv4[at + 1], ipv4[at + 2], ipv4[at + 3]);
            return Ok(Self {
                source: address(12).to_ipv6_mapped(),
                destination: address(16).to_ipv6_mapped(),
                roce_v2: true,
                flow_label: 0,
                hop_limit: ipv4[8],
                traffic_class: ipv4[1],
            });
        }
        let roce_v2 = i32::from(grh.next_hdr) == libc::IPPROTO_UDP;
        if !looks_ipv6 || !(roce_v2 || grh.next_hdr == NEXT_HEADER_IBA) {
            let cause = "the 40 bytes are neither a GRH nor the IP header of RoCE v2";
            return Err(Error::new(Errno::EPROTONOSUPPORT, cause));
        }
        Ok(Self {
            source: grh.sgid.raw.into(),
            destination: grh.dgid.raw.into(),
            roce_v2,
            flow_label: first & 0xf_ffff,
            hop_limit: grh.hop_limit,
            traffic_class: (first >> 20) as u8,
        })
    }
}

/// The ones' complement sum of 16-bit words.
fn checksum(bytes: &[u8]) -> u16 {
    bytes.chunks_exact(2).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([word[0], word[1]]));
        sum + u16::from(carry)
    })
}

/// The address of the sender of the datagram that completed as `wc` on `port`.
///
/// `grh` is what came before the data; it is needed only if `wc` says that it is valid. The reply to
/// a multicast datagram needs the index of a GID to come from.
pub fn reply_address(
    device: &dyn Queries,
    port: u8,
    wc: &ibv_wc,
    grh: Option<&ibv_grh>,
    for_groups: Option<u8>,
) -> Result<ibv_ah_attr> {
    let local = ibv_ah_attr {
        dlid: wc.slid,
        sl: wc.sl,
        src_path_bits: wc.dlid_path_bits,
        port_num: port,
        ..Default::default()
    };
    if !wc.wc_flags.contains(IBV_WC_GRH) {
        return Ok(local);
    }
    let header = Header::parse(grh.ok_or(Error::invalid("the completion has a GRH: pass it"))?)?;
    let ours = header.destination;
    let is_ours = |entry: &ibv_gid_entry| {
        let roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
        (entry.port_num, entry.gid.raw, roce_v2) == (port.into(), ours.octets(), header.roce_v2)
    };
    let sgid_index = if ours.to_canonical().is_multicast() {
        for_groups.ok_or_else(|| format!("a reply cannot come from the group {ours}"))
    } else {
        let entry = device.query_gids()?.into_iter().find(is_ours);
        (entry.and_then(|entry| entry.gid_index.try_into().ok()))
            .ok_or_else(|| format!("the datagram went to {ours}, which is no GID of port {port}"))
    };
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: header.source.octets() },
        sgid_index: sgid_index.map_err(Error::invalid)?,
        flow_label: header.flow_label,
        hop_limit: header.hop_limit,
        traffic_class: header.traffic_class,
    };
    Ok(ibv_ah_attr { grh, is_global: 1, ..local })
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;

    fn parse(bytes: &[u8; 40]) -> Result<Header> {
        Header::parse(&ibv_grh::read_from_bytes(bytes).unwrap())
    }

    #[test]
    fn ipv4_is_found_whatever_precedes_it() {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..5000 {
            let mut bytes = [0u8; 40];
            random.fill(&mut bytes);
            bytes[0] = if round % 2 == 0 { 0x60 } else { bytes[0] };
            (bytes[20], bytes[30], bytes[31]) = (0x45, 0, 0);
            let sum = !checksum(&bytes[20..]);
            bytes[30..32].copy_from_slice(&sum.to_be_bytes());

            let header = parse(&bytes).unwrap();
            assert_eq!(header.source.to_ipv4_mapped().unwrap().octets(), bytes[32..36]);
            assert_eq!(header.destination.to_ipv4_mapped().unwrap().octets(), bytes[36..]);
            assert_eq!((header.hop_limit, header.traffic_class), (bytes[28], bytes[21]));
            assert_eq!(header.flow_label, 0);
        }
    }

    #[test]
    fn a_gid_that_starts_like_ipv4_is_still_a_grh() {
        let mut bytes = [0u8; 40];
        bytes[..8].copy_from_slice(&[0x6a, 0xb1, 0x23, 0x45, 0, 0, NEXT_HEADER_IBA, 9]);
        bytes[20] = 0x45;
        let header = parse(&bytes).unwrap();
        assert_eq!((header.traffic_class, header.flow_label), (0xab, 0x12345));
        assert_eq!((header.hop_limit, header.roce_v2), (9, false));
    }

    #[test]
    fn other_protocols_are_refused() {
        assert_eq!(parse(&[0; 40]).unwrap_err().errno(), Errno::EPROTONOSUPPORT);
        assert_eq!(parse(&[0x60; 40]).unwrap_err().errno(), Errno::EPROTONOSUPPORT);
    }
}
