//! Address handles, and finding the address of a peer.

use std::ffi::c_int;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Queries, Result};
use ibvrs_devices::{reply_address, resolve_ethernet};

use crate::{
    args::{Handle, In, Live, Out},
    context::InContext,
    ops::op,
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
    let grh = grh.map(|&bytes| zerocopy::transmute!(bytes));
    reply_address(device, port, wc, grh.as_ref(), None)
}

fn create(pd: Live<ibv_pd>, attr: &ibv_ah_attr) -> Result<Live<ibv_ah>> {
    let given = std::ptr::from_ref(attr).cast_mut();
    let ah = op!(pd.create_ah(given) else |why, errno| why.no_address(errno, attr))?;
    set!(ah { context: get!(pd.context), pd: pd.as_ptr() });
    Ok(ah)
}

pub extern "C" fn ibv_create_ah(pd: Handle<ibv_pd>, attr: In<'_, ibv_ah_attr>) -> *mut ibv_ah {
    call!(ibv_create_ah(pd, attr)).or_null(|| create(pd.get()?, attr.get()?))
}

pub extern "C" fn ibv_init_ah_from_wc(
    context: Handle<ibv_context>,
    port: u8,
    wc: In<'_, ibv_wc>,
    grh: In<'_, Grh>,
    attr: Out<'_, ibv_ah_attr>,
) -> c_int {
    call!(ibv_init_ah_from_wc(context, port, wc))
        .or_minus_one(|| attr.fill(|| reply(context.get()?.queries()?, port, &wc, &grh)))
}

pub extern "C" fn ibv_create_ah_from_wc(
    pd: Handle<ibv_pd>,
    wc: In<'_, ibv_wc>,
    grh: In<'_, Grh>,
    port: u8,
) -> *mut ibv_ah {
    call!(ibv_create_ah_from_wc(pd, wc, port)).or_null(|| {
        let pd = pd.get()?;
        create(pd, &reply(pd.queries()?, port, &wc, &grh)?)
    })
}

/// # Safety
///
/// The handle is not used again, if this succeeds.
pub unsafe extern "C" fn ibv_destroy_ah(ah: Handle<ibv_ah>) -> c_int {
    call!(ibv_destroy_ah(ah)).or_errno(|| ah.get().and_then(|ah| op!(ah.destroy_ah())))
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
            let found = resolve_ethernet(context.get()?.queries()?, attr.get()?)?;
            mac.write(found.0);
            vlan.offer(found.1.unwrap_or(u16::MAX));
            Ok(0)
        },
    )
}
