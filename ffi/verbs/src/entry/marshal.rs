//! Conversions between the kernel's structs and the public ones, which librdmacm calls.

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::{address_from_kernel, convert, qp_attributes_from_kernel};

use crate::args::{In, InOut, Out, zero_padding};

pub extern "C" fn ibv_copy_ah_attr_from_kern(
    to: Out<'_, ibv_ah_attr>,
    from: In<'_, ib_uverbs_ah_attr>,
) {
    call!(ibv_copy_ah_attr_from_kern(from))
        .or_nothing(|| to.fill(|| from.get().map(address_from_kernel)));
}

/// Leaves `qp_state`, which is the caller's question, and `rate_limit`, which the kernel lacks.
pub extern "C" fn ibv_copy_qp_attr_from_kern(
    to: InOut<'_, ibv_qp_attr>,
    from: In<'_, ib_uverbs_qp_attr>,
) {
    call!(ibv_copy_qp_attr_from_kern(from)).or_nothing(|| {
        let (to, from) = (to.get()?, from.get()?);
        *to = ibv_qp_attr {
            qp_state: to.qp_state,
            rate_limit: to.rate_limit,
            ..qp_attributes_from_kernel(from)
        };
        zero_padding(to);
        Ok(())
    });
}

/// A path record in either form, given the three fields whose types differ.
macro_rules! path_record {
    ($from:ident => $to:ident { $($field:ident: $value:expr),* }) => {
        convert!($from => $to {
            dlid, slid, raw_traffic, flow_label, hop_limit, traffic_class, reversible, numb_path,
            pkey, sl, mtu_selector, rate_selector, rate, packet_life_time_selector,
            packet_life_time, preference;
            $($field: $value,)*
        })
    };
}

pub extern "C" fn ibv_copy_path_rec_from_kern(
    to: Out<'_, ibv_sa_path_rec>,
    from: In<'_, ib_user_path_rec>,
) {
    call!(ibv_copy_path_rec_from_kern(from)).or_nothing(|| {
        let from = from.get()?;
        let (dgid, sgid, mtu) =
            (ibv_gid { raw: from.dgid }, ibv_gid { raw: from.sgid }, from.mtu as u8);
        to.fill(|| Ok(path_record!(from => ibv_sa_path_rec { dgid: dgid, sgid: sgid, mtu: mtu })))
    });
}

pub extern "C" fn ibv_copy_path_rec_to_kern(
    to: Out<'_, ib_user_path_rec>,
    from: In<'_, ibv_sa_path_rec>,
) {
    call!(ibv_copy_path_rec_to_kern(from)).or_nothing(|| {
        let from = from.get()?;
        let (dgid, sgid, mtu) = (from.dgid.raw, from.sgid.raw, from.mtu.into());
        to.fill(|| Ok(path_record!(from => ib_user_path_rec { dgid: dgid, sgid: sgid, mtu: mtu })))
    });
}
