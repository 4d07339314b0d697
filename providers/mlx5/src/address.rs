//! Address handles, each of which is the address vector that a datagram's WQE carries.

use ibvrs_abi::{kernel::mlx5::mlx5_ib_create_ah_resp, verbs::*};
use ibvrs_core::{Created, Error, Queries, Result, lock};
use ibvrs_uverbs::{Pd, Udata};

use crate::Mlx5;

const FLOW_LABEL: u32 = 0xf_ffff;
const WITH_GRH: u32 = 1 << 30;
/// RoCE v2 spreads its flows over the UDP source ports that have these bits.
const SOURCE_PORTS: u16 = 0xc000;

/// An address handle.
pub struct Ah {
    /// The Q_Key and the QP's number are left for each request.
    pub(crate) vector: [u32; 12],
    /// Only Ethernet needs the kernel for one, to learn the MAC address.
    pub(crate) handle: Option<u32>,
}

/// The adapter's code for a limit on the rate, by `enum ibv_rate`. It knows those up to 120 Gb/s, and a
/// newer one stands for the next of those.
fn rate_code(rate: u8) -> u8 {
    match rate {
        2..=10 => rate + 5,
        11 => 11,
        15 | 19 => 9,
        12 | 20 => 13,
        13 | 16 => 15,
        _ => 0,
    }
}

fn source_port(flow_label: u32) -> u16 {
    let entropy =
        if flow_label == 0 { fastrand::u16(..) } else { (flow_label ^ flow_label >> 14) as u16 };
    entropy | SOURCE_PORTS
}

impl Mlx5 {
    /// Whether the port is Ethernet, and whether it requires a GRH. Neither changes while it is open.
    fn link(&self, port: u8) -> Result<[bool; 2]> {
        const GRH_REQUIRED: u8 = 1;

        let mut ports = lock(&self.ports);
        if let Some(&(_, link)) = ports.iter().find(|it| it.0 == port) {
            return Ok(link);
        }
        let attr = self.context.query_port(port)?;
        let is_ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        let link = [is_ethernet, is_ethernet || attr.flags & GRH_REQUIRED != 0];
        ports.push((port, link));
        Ok(link)
    }

    pub(crate) fn new_ah(&self, pd: Pd, attr: &ibv_ah_attr) -> Result<Created<Ah>> {
        let ([is_ethernet, needs_grh], grh) = (self.link(attr.port_num)?, &attr.grh);
        if needs_grh && attr.is_global == 0 {
            return Err(Error::invalid(format!(
                "port {} needs a GRH, so is_global must be 1",
                attr.port_num
            )));
        }
        let (mut bytes, mut handle, flow_label) = ([0; 48], None, grh.flow_label & FLOW_LABEL);
        let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
        let rate = rate_code(attr.static_rate) << 4;
        if is_ethernet {
            let gid = self.context.query_gid(attr.port_num.into(), grh.sgid_index.into())?;
            let mut reply = mlx5_ib_create_ah_resp::default();
            let made = self.context.uverbs.create_ah(pd, attr, 0, Udata::reply(&mut reply));
            handle = Some(made.map_err(|errno| self.context.inquiry().no_address(errno, attr))?);
            put(12, &[rate | (attr.sl & 7) << 1]);
            if gid.is_some_and(|gid| gid.gid_type == IBV_GID_TYPE_ROCE_V2) {
                put(14, &source_port(flow_label).to_be_bytes());
            }
            put(20, &reply.dmac);
        } else {
            put(12, &[rate | attr.sl & 0xf, attr.src_path_bits & 0x7f]);
            put(14, &attr.dlid.to_be_bytes());
        }
        if attr.is_global != 0 {
            put(26, &[grh.traffic_class, grh.hop_limit]);
            // Ethernet always has one, and the bit is reserved there.
            let route = if is_ethernet { 0 } else { WITH_GRH }
                | u32::from(grh.sgid_index) << 20
                | flow_label;
            put(28, &route.to_be_bytes());
            put(32, &grh.dgid.raw);
        }
        let vector = std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word]));
        Ok(Created { object: Ah { vector, handle }, handle: handle.unwrap_or(0), granted: () })
    }
}
