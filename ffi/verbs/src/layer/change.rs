//! The layer's verbs that query and change objects, and the events that tell of a change.

use std::{ffi::c_int, ptr::NonNull};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{AsyncEvent, Error, Result, Subject, rules::merge_attributes};
use ibvrs_layers::{
    RegionShape,
    trace::{self, Kind},
};

use super::{Admission, Layer, address, builder, call::pass};
use crate::{args::Live, context::InContext, ops::Ops};

pub(super) fn wrap(ops: &mut Ops, below: &verbs_context_ops) {
    let table = &mut ops.verbs;
    wrap!(table, below: rereg_mr resize_cq modify_srq query_srq);
    wrap!(table, below: modify_qp query_qp attach_mcast detach_mcast);
    ops.get_async_event = get_async_event;
}

/// Defines operations that use an object, each with what is to be recorded if it succeeds.
macro_rules! using {
    ($(
        $name:ident: fn $op:ident($first:ident: $first_type:ty $(, $argument:ident: $type:ty)*) $(|$layer:ident| $record:block)?
    )*) => {$(
        unsafe extern "C" fn $op($first: Live<$first_type> $(, $argument: $type)*) -> c_int {
            // SAFETY: as the module requires.
            unsafe {
                pass(stringify!($name), $first, &[], |layer, _is_recorded| {
                    let status = below!(layer.below.verbs, $op($first $(, $argument)*) -> c_int);
                    $(if status == 0 && _is_recorded { let $layer = layer; $record })?
                    status
                })
            }
        }
    )*};
}

using! {
    ibv_resize_cq: fn resize_cq(cq: ibv_cq, cqe: u32)
        |layer| { layer.context.cq(address(cq)).inspect(|it| it.resized(get!(cq.cqe).cast_unsigned())); }
    ibv_query_srq: fn query_srq(srq: ibv_srq, attr: *mut ibv_srq_attr)
    ibv_modify_srq: fn modify_srq(srq: ibv_srq, attr: *mut ibv_srq_attr, mask: ibv_srq_attr_mask) |layer| {
        layer.context.srq(address(srq)).filter(|_| mask.contains(IBV_SRQ_MAX_WR)).inspect(|it| it.resized((*attr).max_wr));
    }
    ibv_query_qp: fn query_qp(qp: ibv_qp, attr: *mut ibv_qp_attr, mask: ibv_qp_attr_mask, init: *mut ibv_qp_init_attr)
    ibv_attach_mcast: fn attach_mcast(qp: ibv_qp, gid: *const ibv_gid, lid: u16)
    ibv_detach_mcast: fn detach_mcast(qp: ibv_qp, gid: *const ibv_gid, lid: u16)
    ibv_modify_qp: fn modify_qp(qp: ibv_qp, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) |layer| {
        let attr = merge_attributes(ibv_qp_attr::default(), attr, mask);
        if let Some(queue) = layer.qp(qp).or_else(|| layer.adopt_qp(qp)) {
            // libmlx5 changes some of a QP's functions with its state.
            builder::wrap(qp, queue);
            queue.modified(&attr, mask, |port| Layer::port(qp.context(), port));
        }
    }
}

unsafe extern "C" fn rereg_mr(
    mr: Live<ibv_mr>,
    change: ibv_rereg_mr_flags,
    pd: *mut ibv_pd,
    start: u64,
    length: u64,
    access: ibv_access_flags,
) -> c_int {
    // SAFETY: as the module requires. The PD is live if the flags name it.
    pass("ibv_rereg_mr", mr, &[], |layer, is_recorded| unsafe {
        let keys = [get!(mr.lkey), get!(mr.rkey)];
        let before = is_recorded.then(|| {
            (
                layer.context.region(keys[0]),
                layer.context.removing_region("ibv_rereg_mr", address(mr), keys),
            )
        });
        let status =
            below!(layer.below.verbs, rereg_mr(mr, change, pd, start, length, access) -> c_int);
        if let Some((Some(mut shape), remove)) = before.filter(|_| status == 0) {
            if change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
                (shape.start, shape.iova, shape.length) = (Some(start), start, length);
            }
            shape.pd =
                if change.contains(IBV_REREG_MR_CHANGE_PD) { (*pd).handle } else { shape.pd };
            shape.access =
                if change.contains(IBV_REREG_MR_CHANGE_ACCESS) { access } else { shape.access };
            remove();
            layer.context.add_region(&RegionShape {
                lkey: get!(mr.lkey),
                rkey: get!(mr.rkey),
                ..shape
            });
        }
        status
    })
}

fn get_async_event(context: Live<ibv_context>) -> Result<AsyncEvent> {
    let layer = Layer::of(context);
    let admission = layer.admits("ibv_get_async_event", context);
    if admission == Admission::Refuse {
        return Err(Error::invalid("the context has been closed"));
    }
    (layer.below.get_async_event)(context).inspect(|&AsyncEvent { kind, element }| {
        if admission != Admission::Record {
            return;
        }
        let qp = NonNull::new(element as *mut ibv_qp).filter(|_| Subject::of(kind) == Subject::Qp);
        // SAFETY: an event's object waits for its acknowledgement.
        let qp = qp.map(|it| unsafe { Live::at(it) });
        trace::instant(
            Kind::Connection,
            &format!("{kind:?}"),
            qp.map_or(0, |qp| get!(qp.qp_num)),
            0,
        );
        match kind {
            IBV_EVENT_CQ_ERR => {
                layer.context.cq(element).into_iter().for_each(|cq| cq.failed(true))
            }
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => {
                qp.and_then(|qp| layer.qp(qp)).into_iter().for_each(|qp| qp.enter(IBV_QPS_ERR))
            }
            _ => {}
        }
    })
}
