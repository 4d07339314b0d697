//! The layer's verbs that make, change and destroy objects.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{AsyncEvent, Errno, Error, Result, Subject, rules::merge_attributes};
use ibvrs_layers::{
    QpShape, Queue, RegionShape, objects,
    trace::{self, Kind},
};

use super::{Admission, Layer, address, builder, poll, quarantine};
use crate::{
    args::Live,
    attributes::{described_region, named_fields},
    call::already_explained,
    context::{InContext, Private},
    ops::Ops,
};

pub(super) fn wrap(ops: &mut Ops, below: &verbs_context_ops) {
    let table = &mut ops.verbs;
    wrap!(table, below: free_context alloc_pd alloc_parent_domain import_pd unimport_pd dealloc_pd alloc_mw dealloc_mw);
    wrap!(table, below: reg_mr reg_mr_ex reg_dmabuf_mr reg_dm_mr alloc_null_mr rereg_mr dereg_mr create_ah destroy_ah);
    wrap!(table, below: create_cq create_cq_ex resize_cq destroy_cq create_srq create_srq_ex modify_srq query_srq destroy_srq);
    wrap!(table, below: create_qp create_qp_ex modify_qp query_qp attach_mcast detach_mcast destroy_qp);
    (ops.create_comp_channel, ops.destroy_comp_channel) =
        (create_comp_channel, destroy_comp_channel);
    ops.get_async_event = get_async_event;
}

/// What an operation returns.
trait Returned: Copy {
    const REFUSED: Self;

    /// 0 for success.
    fn errno(self) -> c_int;
}

impl Returned for c_int {
    const REFUSED: Self = libc::EINVAL;

    fn errno(self) -> c_int {
        if self < 0 { Errno::last_raw() } else { self }
    }
}

impl<T> Returned for *mut T {
    const REFUSED: Self = ptr::null_mut();

    fn errno(self) -> c_int {
        if self.is_null() { Errno::last_raw().max(1) } else { 0 }
    }
}

/// Makes a call on `object`, unless it or one of the `others` is destroyed. `body` is told whether to record it.
fn pass<T, R: Returned>(
    name: &'static str,
    object: Live<T>,
    others: &[u64],
    body: impl FnOnce(&Layer, bool) -> R,
) -> R
where
    Live<T>: InContext,
{
    let layer = Layer::of(object);
    let are_usable =
        || [address(object)].iter().chain(others).all(|&it| objects::is_usable(name, it));
    match layer.admits(name, object.context()) {
        Admission::Pass => body(layer, false),
        Admission::Record if are_usable() => {
            trace::call(name, || body(layer, true), |it| it.errno().cast_unsigned())
        }
        _ => {
            Errno::EINVAL.set();
            R::REFUSED
        }
    }
}

/// Defines operations that make an object, each with the other objects that it uses, and what is to be recorded.
macro_rules! making {
    ($(
        $name:ident: fn $op:ident($first:ident: $first_type:ty $(, $argument:ident: $type:ty)*) -> $kind:ident
            $([$($other:expr),*])? $(|$layer:ident, $made:ident| $record:block)?
    )*) => {$(
        unsafe extern "C" fn $op($first: Live<$first_type> $(, $argument: $type)*) -> *mut $kind {
            // SAFETY: as the module requires. What the provider returns is NULL, or an object that it has just made.
            unsafe {
                pass(stringify!($name), $first, &[$($($other as u64),*)?], |layer, is_recorded| {
                    let made = below!(layer.below.verbs, $op($first $(, $argument)*) -> *mut $kind);
                    if let Some(live) = NonNull::new(made).filter(|_| is_recorded).map(|it| Live::at(it)) {
                        layer.context.made(stringify!($kind), address(live));
                        $(let ($layer, $made) = (layer, live); $record)?
                    }
                    made
                })
            }
        }
    )*};
}

making! {
    ibv_alloc_pd: fn alloc_pd(context: ibv_context) -> ibv_pd
    ibv_alloc_parent_domain: fn alloc_parent_domain(context: ibv_context, attr: *mut c_void) -> ibv_pd
    ibv_import_pd: fn import_pd(context: ibv_context, handle: u32) -> ibv_pd |layer, _pd| { layer.context.imported() }
    ibv_alloc_mw: fn alloc_mw(pd: ibv_pd, kind: ibv_mw_type) -> ibv_mw

    ibv_reg_mr: fn reg_mr(pd: ibv_pd, start: u64, length: u64, iova: u64, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, Some(start), (iova, length), access) }
    ibv_reg_dmabuf_mr: fn reg_dmabuf_mr(pd: ibv_pd, offset: u64, length: u64, iova: u64, fd: c_int, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (iova, length), access) }
    ibv_reg_dm_mr: fn reg_dm_mr(pd: ibv_pd, dm: *mut ibv_dm, offset: u64, length: u64, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (0, length), access) }
    ibv_alloc_null_mr: fn alloc_null_mr(pd: ibv_pd) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (0, u64::MAX), IBV_ACCESS_LOCAL_WRITE) }
    ibv_reg_mr_ex: fn reg_mr_ex(pd: ibv_pd, attr: Live<ibv_mr_init_attr>) -> ibv_mr |layer, mr| {
        let (dmabuf, it) = described_region(&named_fields(attr));
        layer.add_region(mr, pd, dmabuf.is_none().then_some(it.start), (it.iova, it.length), it.access);
    }

    ibv_create_ah: fn create_ah(pd: ibv_pd, attr: &ibv_ah_attr) -> ibv_ah
        |layer, ah| { layer.context.add_ah(address(ah), attr, |port| Layer::port(pd.context(), port)) }
    ibv_create_cq: fn create_cq(context: ibv_context, cqe: u32, channel: *mut ibv_comp_channel, vector: u32) -> ibv_cq
        [channel] |layer, cq| { layer.add_cq(cq, channel, true); }
    ibv_create_srq: fn create_srq(pd: ibv_pd, init: *mut ibv_srq_init_attr) -> ibv_srq
        |layer, srq| { layer.add_srq(srq, pd.as_ptr(), &(*init).attr) }
    ibv_create_srq_ex: fn create_srq_ex(context: ibv_context, init: *mut ibv_srq_init_attr_ex) -> ibv_srq |layer, srq| {
        // A tag-matching SRQ's completions are not those of its receives.
        if (*init).comp_mask.contains(IBV_SRQ_INIT_ATTR_PD) && !(*init).comp_mask.contains(IBV_SRQ_INIT_ATTR_TM) {
            layer.add_srq(srq, (*init).pd, &(*init).attr);
        }
    }
    ibv_create_qp: fn create_qp(pd: ibv_pd, init: *mut ibv_qp_init_attr) -> ibv_qp
        [(*init).send_cq, (*init).recv_cq, (*init).srq] |layer, qp| { layer.add_qp(qp, pd.as_ptr(), &*init); }
    ibv_create_qp_ex: fn create_qp_ex(context: ibv_context, init: *mut ibv_qp_init_attr_ex) -> ibv_qp
        [(*init).send_cq, (*init).recv_cq, (*init).srq] |layer, qp| {
        let pd = if (*init).comp_mask.contains(IBV_QP_INIT_ATTR_PD) { (*init).pd } else { ptr::null_mut() };
        layer.add_qp(qp, pd, &*init.cast());
    }
}

impl Layer {
    fn add_region(
        &self,
        mr: Live<ibv_mr>,
        pd: Live<ibv_pd>,
        start: Option<u64>,
        (iova, length): (u64, u64),
        access: ibv_access_flags,
    ) {
        let (address, pd, lkey, rkey) =
            (address(mr), get!(pd.handle), get!(mr.lkey), get!(mr.rkey));
        self.context.add_region(&RegionShape {
            address,
            pd,
            lkey,
            rkey,
            start,
            iova,
            length,
            access,
        });
    }

    /// # Safety
    ///
    /// The channel is NULL or live.
    unsafe fn add_cq(
        &self,
        cq: Live<ibv_cq>,
        channel: *mut ibv_comp_channel,
        can_overrun: bool,
    ) -> Option<ibvrs_layers::CompletionQueue<'_>> {
        // SAFETY: by this function's contract.
        let channel = (!channel.is_null()).then(|| (channel as u64, unsafe { (*channel).fd }));
        self.context.add_cq(
            address(cq),
            if can_overrun { get!(cq.cqe).cast_unsigned() } else { 0 },
            channel,
        )
    }

    /// # Safety
    ///
    /// The PD is live.
    unsafe fn add_srq(&self, srq: Live<ibv_srq>, pd: *mut ibv_pd, attr: &ibv_srq_attr) {
        let cap = ibv_qp_cap {
            max_recv_wr: attr.max_wr,
            max_recv_sge: attr.max_sge,
            ..Default::default()
        };
        // SAFETY: by this function's contract.
        self.context.add_queue(&QpShape {
            address: address(srq),
            pd: unsafe { (*pd).handle },
            cap,
            ..Default::default()
        });
    }

    /// # Safety
    ///
    /// The PD is NULL or live.
    unsafe fn add_qp(
        &self,
        qp: Live<ibv_qp>,
        pd: *mut ibv_pd,
        init: &ibv_qp_init_attr,
    ) -> Option<Queue<'_>> {
        let queue = self.context.add_queue(&QpShape {
            address: address(qp),
            qp: Some((get!(qp.qp_num), init.qp_type)),
            // SAFETY: by this function's contract.
            pd: if pd.is_null() { 0 } else { unsafe { (*pd).handle } },
            send_cq: init.send_cq as u64,
            recv_cq: init.recv_cq as u64,
            srq: init.srq as u64,
            cap: init.cap,
            sq_sig_all: init.sq_sig_all != 0,
        })?;
        builder::wrap(qp, queue);
        Some(queue)
    }

    /// The record of a QP, unless that is of an earlier one at its address.
    fn qp(&self, qp: Live<ibv_qp>) -> Option<Queue<'_>> {
        self.context.qp(get!(qp.qp_num), Some(address(qp))).filter(|it| it.is_live())
    }

    /// What the provider says of a QP.
    pub(super) fn query(&self, qp: Live<ibv_qp>) -> Option<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (query, (mut attr, mut init)) = (self.below.verbs.query_qp?, Default::default());
        // SAFETY: the QP is live and the provider's, and there is room for both results.
        (unsafe { query(qp.as_ptr(), &raw mut attr, IBV_QP_STATE | IBV_QP_CAP, &raw mut init) }
            == 0)
            .then_some((attr, init))
    }

    /// Records a QP that a vendor's library has made.
    fn adopt_qp(&self, qp: Live<ibv_qp>) -> Option<Queue<'_>> {
        let (attr, queried) = self.query(qp)?;
        let mut init =
            crate::attributes::initial_attributes(qp, queried.cap, queried.sq_sig_all != 0);
        init.cap.max_send_wr = queried.cap.max_send_wr.max(attr.cap.max_send_wr);
        self.context.made("ibv_qp", address(qp));
        // SAFETY: a QP's PD outlives it.
        unsafe { self.add_qp(qp, get!(qp.pd), &init) }
    }
}

/// Records an extended CQ that a vendor's library has made.
pub fn adopt_cq(cq: Live<ibv_cq>) {
    if let Some(layer) = cq.private().layer.as_ref().filter(|it| !it.context.is_inherited()) {
        layer.context.made("ibv_cq", address(cq));
        // SAFETY: a CQ's channel outlives it, and those libraries make only extended CQs.
        unsafe {
            layer
                .add_cq(cq, get!(cq.channel), false)
                .into_iter()
                .for_each(|record| poll::wrap_cq(cq.cast(), record))
        };
    }
}

unsafe extern "C" fn create_cq_ex(
    context: Live<ibv_context>,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    // SAFETY: as the module requires. The struct may be an older, shorter one, whose mask says so.
    unsafe {
        let given = attr.cast_const();
        let has = |bit| (*given).comp_mask.contains(bit);
        let ibv_cq_init_attr_ex {
            cqe, cq_context, channel, comp_vector, wc_flags, comp_mask, ..
        } = *given;
        let mut own = ibv_cq_init_attr_ex {
            cqe,
            cq_context,
            channel,
            comp_vector,
            wc_flags,
            comp_mask,
            ..Default::default()
        };
        own.flags = if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { (*given).flags } else { own.flags };
        own.parent_domain =
            if has(IBV_CQ_INIT_ATTR_MASK_PD) { (*given).parent_domain } else { own.parent_domain };
        // Every provider has these, and a completion cannot be placed without them.
        own.wc_flags |= IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_BYTE_LEN;
        pass("ibv_create_cq_ex", context, &[channel as u64], |layer, is_recorded| {
            let made =
                below!(layer.below.verbs, create_cq_ex(context, &raw mut own) -> *mut ibv_cq);
            if let Some(cq) = NonNull::new(made).filter(|_| is_recorded).map(|it| Live::at(it)) {
                layer.context.made("ibv_cq", address(cq));
                let can_overrun = !own.flags.contains(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
                layer
                    .add_cq(cq, channel, can_overrun)
                    .into_iter()
                    .for_each(|record| poll::wrap_cq(cq.cast(), record));
            }
            made
        })
    }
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

/// Destroys an object by `end`, and keeps its memory if uses of it are checked.
fn destroy(object: u64, end: impl FnOnce() -> c_int) -> c_int {
    let destruction = objects::destroying(object);
    let (status, block) =
        quarantine::keeping(if ibvrs_layers::mode().checks { object } else { 0 }, end);
    match status {
        0 => destruction.succeeded(block.map(|it| Box::new(it) as _)),
        _ => destruction.failed(),
    }
    status
}

/// Defines operations that destroy an object. Each finds its records first, and gives what ends those.
macro_rules! destroying {
    ($($name:ident: fn $op:ident($object:ident: $type:ty) |$layer:ident| $find:expr;)*) => {$(
        unsafe extern "C" fn $op($object: Live<$type>) -> c_int {
            pass(stringify!($name), $object, &[], |$layer, is_recorded| {
                // SAFETY: as the module requires.
                let end = || unsafe { below!($layer.below.verbs, $op($object) -> c_int) };
                let Some(forget) = is_recorded.then(|| $find) else { return end() };
                let status = destroy(address($object), end);
                if status == 0 {
                    forget();
                }
                status
            })
        }
    )*};
}

destroying! {
    ibv_dealloc_pd: fn dealloc_pd(pd: ibv_pd) |layer| || ();
    ibv_dealloc_mw: fn dealloc_mw(mw: ibv_mw) |layer| || ();
    ibv_dereg_mr: fn dereg_mr(mr: ibv_mr) |layer| layer.context.removing_region("ibv_dereg_mr", address(mr), [get!(mr.lkey), get!(mr.rkey)]);
    ibv_destroy_ah: fn destroy_ah(ah: ibv_ah) |layer| layer.context.removing_ah(address(ah));
    ibv_destroy_cq: fn destroy_cq(cq: ibv_cq) |layer| {
        let found = layer.context.cq(address(cq));
        move || found.into_iter().for_each(|it| it.destroyed())
    };
    ibv_destroy_srq: fn destroy_srq(srq: ibv_srq) |layer| {
        let found = layer.context.srq(address(srq));
        move || found.into_iter().for_each(Queue::destroyed)
    };
    ibv_destroy_qp: fn destroy_qp(qp: ibv_qp) |layer| {
        let found = layer.qp(qp);
        move || found.into_iter().for_each(Queue::destroyed)
    };
}

unsafe extern "C" fn unimport_pd(pd: Live<ibv_pd>) {
    // SAFETY: as the module requires.
    pass("ibv_unimport_pd", pd, &[], |layer, _| {
        destroy(address(pd), || (unsafe { below!(layer.below.verbs, unimport_pd(pd)) }, 0).1)
    });
}

fn create_comp_channel(context: Live<ibv_context>) -> Result<Live<ibv_comp_channel>> {
    let mut made = Err(already_explained(Errno::EINVAL));
    pass("ibv_create_comp_channel", context, &[], |layer, is_recorded| {
        made = (layer.below.create_comp_channel)(context);
        made.iter()
            .filter(|_| is_recorded)
            .for_each(|&it| layer.context.made("ibv_comp_channel", address(it)));
        0
    });
    made
}

unsafe fn destroy_comp_channel(channel: Live<ibv_comp_channel>) {
    pass("ibv_destroy_comp_channel", channel, &[], |layer, _| {
        // SAFETY: as the module requires.
        destroy(address(channel), || (unsafe { (layer.below.destroy_comp_channel)(channel) }, 0).1)
    });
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

/// A closed context in quarantine. Its slots lead to the layer, which refuses every call.
struct Closed(
    Live<ibv_context>,
    #[allow(dead_code, reason = "it is freed last")] quarantine::Block,
);

// SAFETY: it is only ever dropped, and what that drops is the device's reference and plain data.
unsafe impl Send for Closed {}

impl Drop for Closed {
    fn drop(&mut self) {
        // SAFETY: `free_context` attached it, and the memory is about to go.
        unsafe { Private::free(self.0) };
    }
}

unsafe extern "C" fn free_context(context: Live<ibv_context>) {
    let layer = Layer::of(context);
    if layer.is_closed {
        layer.turn_away("ibv_close_device", context);
        return;
    }
    // A child may close what it has inherited.
    let (below, is_recorded) = (layer.below, !layer.context.is_inherited());
    // SAFETY: as the module requires.
    let close = || unsafe { below!(below.verbs, free_context(context)) };
    let Some((destruction, layers)) = is_recorded.then(|| layer.context.close()) else {
        return close();
    };
    let Private { layout, device, .. } = context.private();
    let (layout, device) = (*layout, device.clone());
    let ((), block) =
        quarantine::keeping(if layers.mode().checks { address(context) } else { 0 }, close);
    destruction.succeeded(block.map(|block| {
        let private = Private {
            ops: below,
            layer: None,
            layout,
            pins_pages: false,
            provider: Box::new(()),
            device,
        };
        // SAFETY: the block is still there, and is ours alone.
        unsafe {
            private.attach(context);
            Layer { below, context: layers, is_closed: true }.put_over(context);
        }
        Box::new(Closed(context, block)) as _
    }));
}
