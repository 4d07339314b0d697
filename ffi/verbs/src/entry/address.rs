//! Address handles, and finding the address of a peer.

use std::ffi::c_int;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Queries, Result};
use libibverbs_rs::internal::{reply_address, resolve_ethernet};

use super::destroyed;
use crate::{
    args::{Handle, In, Out},
    context::InContext,
    native::AnyObject,
};

/// The header before a datagram. It is in the application's buffer, so it may be unaligned.
type Grh = [u8; size_of::<ibv_grh>()];

fn reply(
    device: &dyn Queries,
    port: u8,
    wc: &In<'_, ibv_wc>,
    grh: &In<'_, Grh>,
) -> Result<ibv_ah_attr> {
    let wc = wc.get()?;
    let grh = grh.optional().filter(|_| wc.wc_flags.contains(IBV_WC_GRH));
    reply_address(device, port, wc, grh.map(|&bytes| zerocopy::transmute!(bytes)).as_ref())
}

pub extern "C" fn ibv_create_ah(pd: Handle<ibv_pd>, attr: In<'_, ibv_ah_attr>) -> *mut ibv_ah {
    call!(ibv_create_ah(pd, attr))
        .or_null(|| pd.get().and_then(|pd| pd.backend().create_ah(pd, attr.get()?)))
}

pub extern "C" fn ibv_init_ah_from_wc(
    context: Handle<ibv_context>,
    port: u8,
    wc: In<'_, ibv_wc>,
    grh: In<'_, Grh>,
    attr: Out<'_, ibv_ah_attr>,
) -> c_int {
    call!(ibv_init_ah_from_wc(context, port, wc))
        .or_minus_one(|| attr.fill(|| reply(context.get()?.backend(), port, &wc, &grh)))
}

pub extern "C" fn ibv_create_ah_from_wc(
    pd: Handle<ibv_pd>,
    wc: In<'_, ibv_wc>,
    grh: In<'_, Grh>,
    port: u8,
) -> *mut ibv_ah {
    call!(ibv_create_ah_from_wc(pd, wc, port)).or_null(|| {
        let pd = pd.get()?;
        pd.backend().create_ah(pd, &reply(pd.backend(), port, &wc, &grh)?)
    })
}

/// # Safety
///
/// The handle is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_destroy_ah(ah: Handle<ibv_ah>) -> c_int {
    call!(ibv_destroy_ah(ah)).or_errno(|| {
        let ah = ah.get()?;
        destroyed(ah.backend().destroy_ah(ah))?;
        // SAFETY: the caller's promise.
        unsafe { ah.backend().free(AnyObject::Ah(ah)) };
        Ok(())
    })
}

/// Fails with a negative errno. Without a VLAN, `vlan` is 0xffff.
pub extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_ah_attr>,
    mac: Out<'_, [u8; 6]>,
    mut vlan: Out<'_, u16>,
) -> c_int {
    call!(ibv_resolve_eth_l2_from_gid(context, attr)).or_else(
        |errno| -(errno as c_int),
        || {
            let mac = mac.get()?;
            let found = resolve_ethernet(context.get()?.backend(), attr.get()?)?;
            mac.write(found.0);
            vlan.offer(found.1.unwrap_or(u16::MAX));
            Ok(0)
        },
    )
}
