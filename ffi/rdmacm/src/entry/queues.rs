//! An id's QP and SRQ, and the CQs that it makes for a caller who gives none.

use std::{
    ffi::c_int,
    ptr::{NonNull, null_mut},
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_bindings::{done, linked::*, made};
use ibvrs_boundary::args::{Handle, InOut, Live, zero_padding};
use ibvrs_core::{Error, Result, convert};

use crate::{
    id::{Id, Shared},
    verbs::Qp,
};

/// Makes a CQ with a channel of its own, whose `cq_context` is the id.
fn create_cq(id: Live<rdma_cm_id>, entries: u32) -> Result<(*mut ibv_cq, *mut ibv_comp_channel)> {
    // SAFETY: the callers have checked that the id has a device, which it keeps open.
    unsafe {
        let channel =
            made(ibv_create_comp_channel(get!(id.verbs)), "create a completion channel")?.as_ptr();
        let cq =
            ibv_create_cq(get!(id.verbs), entries.cast_signed(), id.as_ptr().cast(), channel, 0);
        let cq = made(cq, "create a CQ").inspect_err(|_| _ = ibv_destroy_comp_channel(channel))?;
        Ok((cq.as_ptr(), channel))
    }
}

/// Gives the id those of its CQs that it lacks, and for which entries are asked.
fn create_cqs(id: Live<rdma_cm_id>, sends: u32, receives: u32) -> Result<()> {
    if receives > 0 && get!(id.recv_cq).is_null() {
        let (cq, channel) = create_cq(id, receives)?;
        set!(id.recv_cq = cq);
        set!(id.recv_cq_channel = channel);
    }
    if sends > 0 && get!(id.send_cq).is_null() {
        let (cq, channel) = create_cq(id, sends)?;
        set!(id.send_cq = cq);
        set!(id.send_cq_channel = channel);
    }
    Ok(())
}

/// Destroys the id's CQs, unless its QP or an XRC SRQ still needs them.
fn destroy_cqs(id: Live<rdma_cm_id>) {
    fn each_once<T>([first, second]: [*mut T; 2]) -> impl Iterator<Item = *mut T> {
        [first]
            .into_iter()
            .chain((second != first).then_some(second))
            .filter(|object| !object.is_null())
    }
    if !get!(id.qp).is_null() || get!(id.qp_type) == IBV_QPT_XRC_RECV && !get!(id.srq).is_null() {
        return;
    }
    // SAFETY: what is in these fields is the id's, and they are cleared next.
    unsafe {
        each_once([get!(id.recv_cq), get!(id.send_cq)]).for_each(|cq| _ = ibv_destroy_cq(cq));
        let channels = each_once([get!(id.recv_cq_channel), get!(id.send_cq_channel)]);
        channels.for_each(|channel| _ = ibv_destroy_comp_channel(channel));
    }
    set!(id.recv_cq = null_mut());
    set!(id.send_cq = null_mut());
    set!(id.recv_cq_channel = null_mut());
    set!(id.send_cq_channel = null_mut());
}

/// The caller's object, or else the id's.
fn or<T>(given: *mut T, own: *mut T) -> *mut T {
    if given.is_null() { own } else { given }
}

/// `init` is the caller's, which may be shorter than ours.
fn create_qp_ex(id: &Id, init: Live<ibv_qp_init_attr_ex>) -> Result<()> {
    let (c, device, mask) = (id.public_id().c(), id.device()?, get!(init.comp_mask));
    if !get!(c.qp).is_null() {
        return Err(Error::invalid("the id has a QP already"));
    }
    let pd =
        or(if mask.contains(IBV_QP_INIT_ATTR_PD) { get!(init.pd) } else { null_mut() }, get!(c.pd));
    // SAFETY: a PD that the caller names is live.
    let domain = unsafe { Handle::new(pd) }.get()?;
    if get!(domain.context) != get!(c.verbs) {
        return Err(Error::invalid("the PD is not of the id's context, which is id->verbs"));
    }
    let (send_cq, recv_cq) = (get!(init.send_cq), get!(init.recv_cq));
    let differs = |given, own| or(given, own) != or(own, given);
    if differs(send_cq, get!(c.send_cq)) || differs(recv_cq, get!(c.recv_cq)) {
        return Err(Error::invalid("the id has CQs of its own, and others were given"));
    }
    set!(init.pd = pd);
    set!(init.comp_mask = mask | IBV_QP_INIT_ATTR_PD);
    if get!(c.qp_type) == IBV_QPT_XRC_RECV
        && (!mask.contains(IBV_QP_INIT_ATTR_XRCD) || get!(init.xrcd).is_null())
    {
        set!(init.xrcd = device.xrcd()?);
        set!(init.comp_mask = mask | IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD);
    }

    let (cap, unless) =
        (get!(init.cap), |cq: *mut ibv_cq, entries| if cq.is_null() { entries } else { 0 });
    let created = create_cqs(c, unless(send_cq, cap.max_send_wr), unless(recv_cq, cap.max_recv_wr))
        .and_then(|()| {
            set!(init.send_cq = or(send_cq, get!(c.send_cq)));
            set!(init.recv_cq = or(recv_cq, get!(c.recv_cq)));
            set!(init.srq = or(get!(init.srq), get!(c.srq)));
            // SAFETY: rdma_create_qp(3) has the caller name live objects in `init`, and the rest are
            // the id's. Nothing else has the new QP.
            unsafe {
                let qp = device.context.create_qp(init.as_ptr())?;
                id.prepare_qp(&Qp::new(qp))
                    .inspect_err(|_| _ = ibv_destroy_qp(qp.as_ptr()))
                    .map(|()| qp)
            }
        });
    let qp = created.inspect_err(|_| {
        // A caller that tries again with less must not pass CQs that are gone.
        set!(init.send_cq = send_cq);
        set!(init.recv_cq = recv_cq);
        destroy_cqs(c);
    })?;
    set!(c.pd = pd);
    id.exclusively(|_| set!(c.qp = qp.as_ptr()));
    Ok(())
}

pub fn create_plain_qp(id: &Id, pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> Result<()> {
    let mut extended = convert!(init => ibv_qp_init_attr_ex {
        qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all;
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd: pd,
    });
    // SAFETY: it outlives the call.
    let created = create_qp_ex(id, unsafe { Live::at(NonNull::from(&mut extended)) });
    *init = convert!(extended => ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all; });
    zero_padding(init);
    created
}

pub extern "C" fn rdma_create_qp(
    id: Handle<rdma_cm_id>,
    pd: *mut ibv_pd,
    init: InOut<'_, ibv_qp_init_attr>,
) -> c_int {
    call!(rdma_create_qp(id, pd, init))
        .or_minus_one(|| create_plain_qp(&*rdma_cm_id::share(&id)?, pd, init.get()?))
}

pub extern "C" fn rdma_create_qp_ex(
    id: Handle<rdma_cm_id>,
    init: Handle<ibv_qp_init_attr_ex>,
) -> c_int {
    call!(rdma_create_qp_ex(id, init))
        .or_minus_one(|| create_qp_ex(&*rdma_cm_id::share(&id)?, init.get()?))
}

pub fn destroy_qp(id: &Id) -> Result<()> {
    // A thread that is dealing with an event of the id may be moving the QP. After this, none is.
    let qp = id.exclusively(|public_id| {
        let c = public_id.c();
        let qp = get!(c.qp);
        set!(c.qp = null_mut());
        qp
    });
    let Some(qp) = NonNull::new(qp) else { return Ok(()) };
    // SAFETY: it was the id's, and nothing else has it now.
    done(unsafe { ibv_destroy_qp(qp.as_ptr()) }, "destroy the QP")
        .map(|()| destroy_cqs(id.public_id().c()))
}

pub extern "C" fn rdma_destroy_qp(id: Handle<rdma_cm_id>) {
    call!(rdma_destroy_qp(id)).or_nothing(|| destroy_qp(&*rdma_cm_id::share(&id)?));
}

/// `init` is the caller's, which may be shorter than ours.
fn create_srq_ex(id: &Id, init: Live<ibv_srq_init_attr_ex>) -> Result<()> {
    let (c, device, mask) = (id.public_id().c(), id.device()?, get!(init.comp_mask));
    if !mask.contains(IBV_SRQ_INIT_ATTR_TYPE) {
        return Err(Error::invalid("comp_mask lacks IBV_SRQ_INIT_ATTR_TYPE"));
    }
    if !mask.contains(IBV_SRQ_INIT_ATTR_PD) || get!(init.pd).is_null() {
        set!(init.pd = get!(c.pd));
    }
    set!(init.comp_mask = mask | IBV_SRQ_INIT_ATTR_PD);
    let mut own_cq = false;
    if get!(init.srq_type) == IBV_SRQT_XRC {
        if !mask.contains(IBV_SRQ_INIT_ATTR_XRCD) || get!(init.xrcd).is_null() {
            set!(init.xrcd = device.xrcd()?);
        }
        own_cq = !mask.contains(IBV_SRQ_INIT_ATTR_CQ) || get!(init.cq).is_null();
        if own_cq {
            create_cqs(c, 0, get!(init.attr).max_wr)?;
            set!(init.cq = get!(c.recv_cq));
        }
        set!(
            init.comp_mask =
                mask | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ
        );
    }
    // SAFETY: the mask has the type, and `init` names the caller's live objects or the id's.
    let srq = unsafe { device.context.create_srq(init.as_ptr()) }.inspect_err(|_| {
        if own_cq {
            set!(init.cq = null_mut());
            destroy_cqs(c);
        }
    })?;
    set!(c.srq = srq.as_ptr());
    Ok(())
}

pub extern "C" fn rdma_create_srq(
    id: Handle<rdma_cm_id>,
    pd: *mut ibv_pd,
    init: InOut<'_, ibv_srq_init_attr>,
) -> c_int {
    call!(rdma_create_srq(id, pd, init)).or_minus_one(|| {
        let (c, init) = (id.get()?, init.get()?);
        let mut extended = convert!(init => ibv_srq_init_attr_ex {
            srq_context, attr;
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
            srq_type: if get!(c.qp_type) == IBV_QPT_XRC_RECV { IBV_SRQT_XRC } else { IBV_SRQT_BASIC },
            pd: pd,
        });
        // SAFETY: it outlives the call.
        create_srq_ex(&*rdma_cm_id::share(&id)?, unsafe { Live::at(NonNull::from(&mut extended)) })?;
        init.attr = extended.attr;
        Ok(())
    })
}

pub extern "C" fn rdma_create_srq_ex(
    id: Handle<rdma_cm_id>,
    init: Handle<ibv_srq_init_attr_ex>,
) -> c_int {
    call!(rdma_create_srq_ex(id, init))
        .or_minus_one(|| create_srq_ex(&*rdma_cm_id::share(&id)?, init.get()?))
}

pub fn destroy_srq(id: Live<rdma_cm_id>) -> Result<()> {
    let Some(srq) = NonNull::new(get!(id.srq)) else { return Ok(()) };
    set!(id.srq = null_mut());
    // SAFETY: it was the id's, and nothing else has it now.
    done(unsafe { ibv_destroy_srq(srq.as_ptr()) }, "destroy the SRQ").map(|()| destroy_cqs(id))
}

pub extern "C" fn rdma_destroy_srq(id: Handle<rdma_cm_id>) {
    call!(rdma_destroy_srq(id)).or_nothing(|| destroy_srq(id.get()?));
}
