//! Shared receive queues, work queues, and the tables that spread packets over those.

use std::ffi::c_int;

use ibvrs_abi::{kernel::write::*, private::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Result};
use ibvrs_uverbs::{Pd, SrqGrant, SrqKind, SrqRequest, Udata, WqRequest};

use super::{ask, buffers::*, host, needs, within};
use crate::args::{Handle, In, InOut, Live, Out, array};

/// Done before the command, since an event may come as soon as the kernel has the queue.
fn prepare(srq: Live<ibv_srq>, pd: Live<ibv_pd>) {
    set!(srq {
        context: get!(pd.context),
        pd: pd.as_ptr(),
        mutex: libc::PTHREAD_MUTEX_INITIALIZER,
        cond: libc::PTHREAD_COND_INITIALIZER,
    });
}

fn create(
    srq: Live<ibv_srq>,
    kind: SrqKind,
    attr: ibv_srq_attr,
    udata: Udata<'_>,
) -> Result<SrqGrant> {
    let (pd, cookie, events) =
        (Pd(handle_of!(srq.pd)), srq.as_ptr() as Cookie, host(&srq)?.events());
    let request = SrqRequest { kind, pd, attr, cookie, events };
    ask(srq, |uverbs| uverbs.create_srq(&request, udata)).inspect(|it| set!(srq.handle = it.handle))
}

pub extern "C" fn ibv_cmd_create_srq(
    pd: Handle<ibv_pd>,
    srq: Handle<ibv_srq>,
    init: InOut<'_, ibv_srq_init_attr>,
    cmd: Buffer<Classic<ib_uverbs_create_srq>>,
    size: Size<Classic<ib_uverbs_create_srq>>,
    reply: Buffer<ib_uverbs_create_srq_resp>,
    room: Size<ib_uverbs_create_srq_resp>,
) -> c_int {
    call!(ibv_cmd_create_srq(pd, init)).or_errno(|| {
        let (srq, init) = (srq.get()?, init.get()?);
        prepare(srq, pd.get()?);
        init.attr = create(srq, SrqKind::Basic, init.attr, cmd.either(size, reply, room))?.attr;
        Ok(())
    })
}

fn kind_of(init: Live<ibv_srq_init_attr_ex>, srq_type: ibv_srq_type) -> Result<SrqKind> {
    let mask = get!(init.comp_mask);
    match srq_type {
        IBV_SRQT_BASIC => Ok(SrqKind::Basic),
        IBV_SRQT_XRC => {
            needs(mask, IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ)?;
            Ok(SrqKind::Xrc { xrcd: handle_of!(init.xrcd as verbs_xrcd), cq: handle_of!(init.cq) })
        }
        IBV_SRQT_TM => {
            needs(mask, IBV_SRQ_INIT_ATTR_TM | IBV_SRQ_INIT_ATTR_CQ)?;
            match get!(init.max_num_tags) {
                0 => Err(Error::invalid("max_num_tags is 0")),
                max_tags => Ok(SrqKind::TagMatching { cq: handle_of!(init.cq), max_tags }),
            }
        }
        other => Err(Error::invalid(format!("{other:?} is no type of SRQ"))),
    }
}

pub extern "C" fn ibv_cmd_create_srq_ex(
    context: Handle<ibv_context>,
    whole: Handle<verbs_srq>,
    init: Handle<ibv_srq_init_attr_ex>,
    cmd: Buffer<Classic<ib_uverbs_create_xsrq>>,
    size: Size<Classic<ib_uverbs_create_xsrq>>,
    reply: Buffer<ib_uverbs_create_srq_resp>,
    room: Size<ib_uverbs_create_srq_resp>,
) -> c_int {
    call!(ibv_cmd_create_srq_ex(context, init)).or_errno(|| {
        let (whole, init) = (whole.get()?, init.get()?);
        let mask = get!(init.comp_mask);
        within(mask, ibv_srq_init_attr_mask::all(), Errno::EOPNOTSUPP)?;
        needs(mask, IBV_SRQ_INIT_ATTR_PD)?;
        // SAFETY: it starts with the public struct.
        let srq = unsafe { whole.cast() };
        prepare(srq, follow!(init.pd).get()?);
        let srq_type = if mask.contains(IBV_SRQ_INIT_ATTR_TYPE) {
            get!(init.srq_type)
        } else {
            IBV_SRQT_BASIC
        };
        let granted =
            create(srq, kind_of(init, srq_type)?, get!(init.attr), cmd.either(size, reply, room))?;
        set!(init.attr = granted.attr);
        set!(whole.srq_type = srq_type);
        if srq_type == IBV_SRQT_XRC {
            set!(whole { xrcd: get!(init.xrcd), srq_num: granted.number });
        }
        if mask.contains(IBV_SRQ_INIT_ATTR_CQ) {
            set!(whole.cq = get!(init.cq));
        }
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_modify_srq(
    srq: Handle<ibv_srq>,
    attr: In<'_, ibv_srq_attr>,
    mask: ibv_srq_attr_mask,
    cmd: Buffer<Classic<ib_uverbs_modify_srq>>,
    size: Size<Classic<ib_uverbs_modify_srq>>,
) -> c_int {
    call!(ibv_cmd_modify_srq(srq, mask)).or_errno(|| {
        let (srq, attr) = (srq.get()?, attr.get()?);
        ask(srq, |uverbs| uverbs.modify_srq(get!(srq.handle), attr, mask, cmd.alone(size)))
    })
}

pub extern "C" fn ibv_cmd_query_srq(srq: Handle<ibv_srq>, attr: Out<'_, ibv_srq_attr>) -> c_int {
    call!(ibv_cmd_query_srq(srq)).or_errno(|| {
        let srq = srq.get()?;
        attr.fill(|| ask(srq, |uverbs| uverbs.query_srq(get!(srq.handle))))
    })
}

pub extern "C" fn ibv_cmd_create_wq(
    context: Handle<ibv_context>,
    init: Handle<ibv_wq_init_attr>,
    wq: Handle<ibv_wq>,
    cmd: Buffer<Extended<ib_uverbs_ex_create_wq>>,
    size: Size<Extended<ib_uverbs_ex_create_wq>>,
    reply: Buffer<ib_uverbs_ex_create_wq_resp>,
    room: Size<ib_uverbs_ex_create_wq_resp>,
) -> c_int {
    call!(ibv_cmd_create_wq(context, init)).or_errno(|| {
        let (context, init, wq) = (context.get()?, init.get()?, wq.get()?);
        let (mask, wq_type) = (get!(init.comp_mask), get!(init.wq_type));
        within(mask, ibv_wq_init_attr_mask::all(), Errno::EINVAL)?;
        set!(wq {
            context: context.as_ptr(),
            pd: get!(init.pd),
            cq: get!(init.cq),
            wq_type: wq_type
        });
        let has_flags = mask.contains(IBV_WQ_INIT_ATTR_FLAGS);
        let request = WqRequest {
            wq_type,
            pd: Pd(handle_of!(init.pd)),
            cq: handle_of!(init.cq),
            max_wr: get!(init.max_wr),
            max_sge: get!(init.max_sge),
            flags: if has_flags { get!(init.create_flags) } else { Default::default() },
            cookie: wq.as_ptr() as Cookie,
            events: host(&context)?.events(),
        };
        within(request.flags, ibv_wq_flags::all(), Errno::EOPNOTSUPP)?;
        let made =
            ask(context, |uverbs| uverbs.create_wq(&request, cmd.either(size, reply, room)))?;
        set!(wq { handle: made.wq_handle, wq_num: made.wqn });
        set!(init { max_wr: made.max_wr, max_sge: made.max_sge });
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_modify_wq(
    wq: Handle<ibv_wq>,
    attr: Handle<ibv_wq_attr>,
    cmd: Buffer<Extended<ib_uverbs_ex_modify_wq>>,
    size: Size<Extended<ib_uverbs_ex_modify_wq>>,
) -> c_int {
    call!(ibv_cmd_modify_wq(wq, attr)).or_errno(|| {
        let (wq, given) = (wq.get()?, attr.get()?);
        let mut attr = ibv_wq_attr {
            attr_mask: get!(given.attr_mask),
            wq_state: get!(given.wq_state),
            curr_wq_state: get!(given.curr_wq_state),
            ..Default::default()
        };
        within(attr.attr_mask, ibv_wq_attr_mask::all(), Errno::EINVAL)?;
        if attr.attr_mask.contains(IBV_WQ_ATTR_FLAGS) {
            (attr.flags, attr.flags_mask) = (get!(given.flags), get!(given.flags_mask));
        }
        within(attr.flags_mask, ibv_wq_flags::all(), Errno::EOPNOTSUPP)?;
        ask(wq, |uverbs| uverbs.modify_wq(get!(wq.handle), &attr, cmd.alone(size)))?;
        if attr.attr_mask.contains(IBV_WQ_ATTR_STATE) {
            set!(wq.state = attr.wq_state);
        }
        Ok(())
    })
}

/// The kernel's limit on a table, as a power of two.
const LARGEST_TABLE: u32 = 13;

pub unsafe extern "C" fn ibv_cmd_create_rwq_ind_table(
    context: Handle<ibv_context>,
    init: In<'_, ibv_rwq_ind_table_init_attr>,
    table: Handle<ibv_rwq_ind_table>,
    reply: Buffer<ib_uverbs_ex_create_rwq_ind_table_resp>,
    room: Size<ib_uverbs_ex_create_rwq_ind_table_resp>,
) -> c_int {
    call!(ibv_cmd_create_rwq_ind_table(context, init)).or_errno(|| {
        let (context, init, table) = (context.get()?, init.get()?, table.get()?);
        if init.comp_mask != 0 || init.log_ind_tbl_size > LARGEST_TABLE {
            let cause =
                format!("comp_mask must be 0, and log_ind_tbl_size at most {LARGEST_TABLE}");
            return Err(Error::invalid(cause));
        }
        // SAFETY: ibv_create_rwq_ind_table(3) requires a table of that many work queues.
        let queues =
            unsafe { array(init.ind_tbl.cast::<Handle<ibv_wq>>(), 1 << init.log_ind_tbl_size) };
        let queues = queues.ok_or(Error::invalid("ind_tbl is NULL"))?.iter();
        let handles: Vec<_> =
            queues.map(|wq| wq.get().map(|wq| get!(wq.handle))).collect::<Result<_>>()?;
        let made = ask(context, |uverbs| uverbs.create_table(&handles, reply.reply(room)))?;
        set!(table {
            context: context.as_ptr(),
            ind_tbl_handle: made.ind_tbl_handle,
            ind_tbl_num: made.ind_tbl_num,
        });
        Ok(())
    })
}
