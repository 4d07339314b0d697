//! Address handles and multicast groups.

use std::ffi::c_int;

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::{Cookie, Result};

use super::{ask, buffers::*};
use crate::{
    args::{Handle, In},
    removal::destroyed,
};
use ibvrs_uverbs::Pd;

pub extern "C" fn ibv_cmd_create_ah(
    pd: Handle<ibv_pd>,
    ah: Handle<ibv_ah>,
    attr: In<'_, ibv_ah_attr>,
    reply: Buffer<ib_uverbs_create_ah_resp>,
    room: Size<ib_uverbs_create_ah_resp>,
) -> c_int {
    call!(ibv_cmd_create_ah(pd, attr)).or_errno(|| {
        let (pd, ah, attr) = (pd.get()?, ah.get()?, attr.get()?);
        let (domain, cookie) = (Pd(get!(pd.handle)), ah.as_ptr() as Cookie);
        let handle = ask(pd, |uverbs| uverbs.create_ah(domain, attr, cookie, reply.reply(room)))?;
        set!(ah { context: get!(pd.context), handle: handle });
        Ok(())
    })
}

fn set_multicast(
    qp: &Handle<ibv_qp>,
    gid: &In<'_, [u8; 16]>,
    lid: u16,
    member: bool,
) -> Result<()> {
    let (qp, gid) = (qp.get()?, ibv_gid { raw: *gid.get()? });
    ask(qp, |uverbs| uverbs.set_multicast(get!(qp.handle), &gid, lid, member))
}

pub extern "C" fn ibv_cmd_attach_mcast(
    qp: Handle<ibv_qp>,
    gid: In<'_, [u8; 16]>,
    lid: u16,
) -> c_int {
    call!(ibv_cmd_attach_mcast(qp, gid, lid)).or_errno(|| set_multicast(&qp, &gid, lid, true))
}

pub extern "C" fn ibv_cmd_detach_mcast(
    qp: Handle<ibv_qp>,
    gid: In<'_, [u8; 16]>,
    lid: u16,
) -> c_int {
    call!(ibv_cmd_detach_mcast(qp, gid, lid))
        .or_errno(|| destroyed(set_multicast(&qp, &gid, lid, false)))
}
