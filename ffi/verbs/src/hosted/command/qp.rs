//! Queue pairs, and their XRC domains.

use std::{ffi::c_int, mem::offset_of, ptr::NonNull};

use ibvrs_abi::{kernel::write::*, private::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Result, convert};
use ibvrs_uverbs::{Pd, QpOwner, QpRequest, Udata};

use super::{ask, buffers::*, host, method::Chain, needs, within};
use crate::{
    args::{Handle, In, InOut, Live, Out},
    attributes::{initial_attributes, masked},
    context::InContext,
    entry::qp::qp_tail,
};

type Request = Extended<ib_uverbs_ex_create_qp>;
type Reply = ib_uverbs_ex_create_qp_resp;

/// Reads what `attr` asks for. The struct may be an older one, which ends with what its mask names.
fn request(qp: Live<ibv_qp>, attr: Live<ibv_qp_init_attr_ex>) -> Result<QpRequest> {
    let (kind, mask, mut cap) = (get!(attr.qp_type), get!(attr.comp_mask), get!(attr.cap));
    let (mut send_cq, mut recv_cq, mut table) = (None, None, None);
    let srq = follow!(attr.srq).optional().map(|srq| get!(srq.handle));
    let owner = match kind {
        IBV_QPT_XRC_RECV => {
            needs(mask, IBV_QP_INIT_ATTR_XRCD)?;
            QpOwner::Xrcd(handle_of!(attr.xrcd as verbs_xrcd))
        }
        IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD | IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND
        | IBV_QPT_DRIVER => {
            needs(mask, IBV_QP_INIT_ATTR_PD)?;
            if mask.contains(IBV_QP_INIT_ATTR_IND_TABLE) {
                if cap.max_recv_wr | cap.max_recv_sge != 0
                    || !get!(attr.recv_cq).is_null()
                    || srq.is_some()
                {
                    return Err(Error::invalid(
                        "a QP with an indirection table has no receive queue",
                    ));
                }
                table = Some(follow!(attr.rwq_ind_tbl).get().map(|it| get!(it.ind_tbl_handle))?);
            }
            if table.is_none() || cap.max_send_wr != 0 {
                send_cq = Some(handle_of!(attr.send_cq));
            }
            if kind == IBV_QPT_XRC_SEND {
                (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
                set!(attr.cap = cap);
            } else if table.is_none() {
                recv_cq = Some(handle_of!(attr.recv_cq));
            }
            QpOwner::Pd(Pd(handle_of!(attr.pd)))
        }
        _ => return Err(Error::invalid(format!("{kind:?} is no type of QP"))),
    };
    let flags = mask.contains(IBV_QP_INIT_ATTR_CREATE_FLAGS).then(|| get!(attr.create_flags));
    within(flags.unwrap_or_default(), ibv_qp_create_flags::all(), Errno::EINVAL)?;
    let source = |flags: ibv_qp_create_flags| match flags.contains(IBV_QP_CREATE_SOURCE_QPN) {
        true => (flags, get!(attr.source_qpn)),
        false => (flags, 0),
    };
    let (signal_all, flags) = (get!(attr.sq_sig_all) != 0, flags.map(source));
    let (cookie, events) = (qp.as_ptr() as Cookie, host(&qp)?.events());
    Ok(QpRequest {
        kind,
        owner,
        send_cq,
        recv_cq,
        srq,
        table,
        cap,
        signal_all,
        flags,
        cookie,
        events,
    })
}

fn create(
    context: *mut ibv_context,
    qp: Live<ibv_qp>,
    attr: Live<ibv_qp_init_attr_ex>,
    udata: Udata<'_>,
    chain: Chain,
) -> Result<()> {
    set!(qp.context = context);
    let request = request(qp, attr)?;
    let (handle, granted) =
        ask(qp, |uverbs| chain.with(udata, |it| uverbs.create_qp(&request, it)))?;
    set!(attr.cap = granted.cap);
    let made = ibv_qp {
        qp_context: get!(attr.qp_context),
        pd: get!(attr.pd),
        send_cq: get!(attr.send_cq),
        recv_cq: get!(attr.recv_cq),
        srq: get!(attr.srq),
        qp_num: granted.number,
        state: IBV_QPS_RESET,
        qp_type: request.kind,
        ..Default::default()
    };
    fill(qp, handle, &made);
    Ok(())
}

/// Fills in all of the public struct but its context.
fn fill(qp: Live<ibv_qp>, handle: u32, from: &ibv_qp) {
    set!(qp {
        qp_context: from.qp_context,
        pd: from.pd,
        send_cq: from.send_cq,
        recv_cq: from.recv_cq,
        srq: from.srq,
        handle: handle,
        qp_num: from.qp_num,
        state: from.state,
        qp_type: from.qp_type,
        mutex: libc::PTHREAD_MUTEX_INITIALIZER,
        cond: libc::PTHREAD_COND_INITIALIZER,
        events_completed: 0,
    });
}

/// Fills in the rest of a `verbs_qp`.
unsafe fn fill_tail(qp: Live<ibv_qp>, xrcd: Option<*mut ibv_xrcd>) {
    // SAFETY: the caller has a `verbs_qp`.
    let tail = unsafe { qp_tail(qp) };
    set!(tail.comp_mask = xrcd.map_or(0, |_| VERBS_QP_XRCD));
    xrcd.inspect(|&xrcd| set!(tail.xrcd = xrcd));
}

pub unsafe extern "C" fn ibv_cmd_create_qp(
    pd: Handle<ibv_pd>,
    qp: Handle<ibv_qp>,
    attr: InOut<'_, ibv_qp_init_attr>,
    cmd: Buffer<Classic<ib_uverbs_create_qp>>,
    size: Size<Classic<ib_uverbs_create_qp>>,
    reply: Buffer<ib_uverbs_create_qp_resp>,
    room: Size<ib_uverbs_create_qp_resp>,
) -> c_int {
    call!(ibv_cmd_create_qp(pd, attr)).or_errno(|| {
        let (pd, attr, udata) = (pd.get()?, attr.get()?, cmd.either(size, reply, room));
        let mut extended = convert!(attr => ibv_qp_init_attr_ex {
            qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all;
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: pd.as_ptr(),
        });
        // SAFETY: it outlasts the call.
        let live = unsafe { Live::at(NonNull::from(&mut extended)) };
        create(get!(pd.context), qp.get()?, live, udata, Chain::default())?;
        attr.cap = extended.cap;
        Ok(())
    })
}

/// Makes a `verbs_qp`, if the mask names no more than `known`.
unsafe fn create_extended(
    context: &Handle<ibv_context>,
    qp: &Handle<ibv_qp>,
    attr: &Handle<ibv_qp_init_attr_ex>,
    known: ibv_qp_init_attr_mask,
    udata: Udata<'_>,
    chain: Chain,
) -> Result<()> {
    let (qp, attr) = (qp.get()?, attr.get()?);
    let mask = get!(attr.comp_mask);
    within(mask, known, Errno::EINVAL)?;
    create(context.get()?.as_ptr(), qp, attr, udata, chain)?;
    let owns = get!(attr.qp_type) == IBV_QPT_XRC_RECV;
    let xrcd = || if owns { get!(attr.xrcd) } else { std::ptr::null_mut() };
    // SAFETY: `driver.h` declares the QP of both extended commands as a `verbs_qp`.
    unsafe { fill_tail(qp, mask.contains(IBV_QP_INIT_ATTR_XRCD).then(xrcd)) };
    Ok(())
}

pub unsafe extern "C" fn ibv_cmd_create_qp_ex(
    context: Handle<ibv_context>,
    qp: Handle<ibv_qp>,
    attr: Handle<ibv_qp_init_attr_ex>,
    cmd: Buffer<Classic<ib_uverbs_create_qp>>,
    size: Size<Classic<ib_uverbs_create_qp>>,
    reply: Buffer<ib_uverbs_create_qp_resp>,
    room: Size<ib_uverbs_create_qp_resp>,
) -> c_int {
    let known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let udata = cmd.either(size, reply, room);
    call!(ibv_cmd_create_qp_ex(context, attr))
        // SAFETY: `driver.h` declares this command's QP as a `verbs_qp`.
        .or_errno(|| unsafe {
            create_extended(&context, &qp, &attr, known, udata, Chain::default())
        })
}

pub unsafe extern "C" fn ibv_cmd_create_qp_ex2(
    context: Handle<ibv_context>,
    qp: Handle<ibv_qp>,
    attr: Handle<ibv_qp_init_attr_ex>,
    cmd: Buffer<Request>,
    size: Size<Request>,
    reply: Buffer<Reply>,
    room: Size<Reply>,
    chain: Chain,
) -> c_int {
    let (known, udata) = (ibv_qp_init_attr_mask::all(), cmd.either(size, reply, room));
    call!(ibv_cmd_create_qp_ex2(context, attr))
        // SAFETY: `driver.h` declares this command's QP as a `verbs_qp`.
        .or_errno(|| unsafe { create_extended(&context, &qp, &attr, known, udata, chain) })
}

/// Before ABI 64 there is no chain.
pub unsafe extern "C" fn create_qp_ex2_34(
    context: Handle<ibv_context>,
    qp: Handle<ibv_qp>,
    attr: Handle<ibv_qp_init_attr_ex>,
    cmd: Buffer<Request>,
    size: Size<Request>,
    reply: Buffer<Reply>,
    room: Size<Reply>,
) -> c_int {
    // SAFETY: the arguments are those of the newer function, and an empty chain is valid.
    unsafe { ibv_cmd_create_qp_ex2(context, qp, attr, cmd, size, reply, room, Chain::default()) }
}

/// `length` is that of the provider's `verbs_xrcd`.
pub extern "C" fn ibv_cmd_open_xrcd(
    context: Handle<ibv_context>,
    xrcd: Handle<verbs_xrcd>,
    length: u32,
    attr: In<'_, ibv_xrcd_init_attr>,
    cmd: Buffer<Classic<ib_uverbs_open_xrcd>>,
    size: Size<Classic<ib_uverbs_open_xrcd>>,
    reply: Buffer<ib_uverbs_open_xrcd_resp>,
    room: Size<ib_uverbs_open_xrcd_resp>,
) -> c_int {
    call!(ibv_cmd_open_xrcd(context, attr)).or_errno(|| {
        let (context, xrcd, attr) = (context.get()?, xrcd.get()?, attr.get()?);
        within(attr.comp_mask, ibv_xrcd_init_attr_mask::all(), Errno::EOPNOTSUPP)?;
        needs(attr.comp_mask, ibv_xrcd_init_attr_mask::all())?;
        let udata = cmd.fixed(size, reply, room);
        let handle = ask(context, |uverbs| uverbs.open_xrcd(attr.fd, attr.oflags, udata))?;
        set!(xrcd { xrcd.context: context.as_ptr(), comp_mask: 0 });
        if length as usize > offset_of!(verbs_xrcd, handle) {
            set!(xrcd { comp_mask: VERBS_XRCD_HANDLE, handle: handle });
        }
        Ok(())
    })
}

/// `length` is that of the provider's `verbs_qp`.
pub unsafe extern "C" fn ibv_cmd_open_qp(
    context: Handle<ibv_context>,
    qp: Handle<ibv_qp>,
    length: u32,
    attr: Handle<ibv_qp_open_attr>,
    cmd: Buffer<Classic<ib_uverbs_open_qp>>,
    size: Size<Classic<ib_uverbs_open_qp>>,
    reply: Buffer<ib_uverbs_create_qp_resp>,
    room: Size<ib_uverbs_create_qp_resp>,
) -> c_int {
    call!(ibv_cmd_open_qp(context, attr)).or_errno(|| {
        let (context, qp, attr) = (context.get()?, qp.get()?, attr.get()?);
        let (mask, all) = (get!(attr.comp_mask), ibv_qp_open_attr_mask::all());
        within(mask, all, Errno::EOPNOTSUPP)?;
        needs(mask, all - IBV_QP_OPEN_ATTR_CONTEXT)?;
        let (qp_num, qp_type, qp_context) =
            (get!(attr.qp_num), get!(attr.qp_type), get!(attr.qp_context));
        let (xrcd, udata) = (handle_of!(attr.xrcd as verbs_xrcd), cmd.fixed(size, reply, room));
        let cookie = qp.as_ptr() as Cookie;
        let handle = ask(context, |uverbs| uverbs.open_qp(xrcd, qp_num, qp_type, cookie, udata))?;
        set!(qp.context = context.as_ptr());
        let state = IBV_QPS_UNKNOWN;
        fill(qp, handle, &ibv_qp { qp_context, qp_num, qp_type, state, ..Default::default() });
        let has_room =
            length as usize > qp.private().layout.qp_ex + offset_of!(verbs_qp_tail, xrcd);
        // SAFETY: `driver.h` declares the QP as a `verbs_qp`, and `xrcd` is written only if it fits.
        unsafe { fill_tail(qp, has_room.then(|| get!(attr.xrcd))) };
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_query_qp(
    qp: Handle<ibv_qp>,
    attr: Out<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
    mut init: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    call!(ibv_cmd_query_qp(qp, mask)).or_errno(|| {
        attr.fill(|| {
            let qp = qp.get()?;
            let (attr, signal_all) = ask(qp, |uverbs| uverbs.query_qp(get!(qp.handle), mask))?;
            init.offer(initial_attributes(qp, attr.cap, signal_all));
            Ok(attr)
        })
    })
}

pub extern "C" fn ibv_cmd_modify_qp(
    qp: Handle<ibv_qp>,
    attr: In<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
    cmd: Buffer<Classic<ib_uverbs_modify_qp>>,
    size: Size<Classic<ib_uverbs_modify_qp>>,
) -> c_int {
    call!(ibv_cmd_modify_qp(qp, mask)).or_errno(|| {
        let (qp, attr) = (qp.get()?, masked(&attr, mask)?);
        ask(qp, |uverbs| uverbs.modify_qp(get!(qp.handle), &attr, mask, cmd.alone(size)))
    })
}

pub extern "C" fn ibv_cmd_modify_qp_ex(
    qp: Handle<ibv_qp>,
    attr: In<'_, ibv_qp_attr>,
    mask: ibv_qp_attr_mask,
    cmd: Buffer<Extended<ib_uverbs_ex_modify_qp>>,
    size: Size<Extended<ib_uverbs_ex_modify_qp>>,
    reply: Buffer<ib_uverbs_ex_modify_qp_resp>,
    room: Size<ib_uverbs_ex_modify_qp_resp>,
) -> c_int {
    call!(ibv_cmd_modify_qp_ex(qp, mask)).or_errno(|| {
        let (qp, attr, udata) = (qp.get()?, masked(&attr, mask)?, cmd.fixed(size, reply, room));
        ask(qp, |uverbs| uverbs.modify_qp_ex(get!(qp.handle), &attr, mask, udata))
    })
}
