//! The layer's verbs that destroy objects, and close a context.

use std::ffi::c_int;

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_layers::{Queue, objects};

use super::{Layer, address, call::pass, quarantine};
use crate::{
    args::Live,
    context::{InContext, Private},
    ops::Ops,
};

pub(super) fn wrap(ops: &mut Ops, below: &verbs_context_ops) {
    let table = &mut ops.verbs;
    wrap!(table, below: free_context unimport_pd dealloc_pd dealloc_mw dereg_mr);
    wrap!(table, below: destroy_ah destroy_cq destroy_srq destroy_qp);
    ops.destroy_comp_channel = destroy_comp_channel;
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
    pass("ibv_unimport_pd", pd, &[], |layer, _| {
        // SAFETY: as the module requires.
        destroy(address(pd), || (unsafe { below!(layer.below.verbs, unimport_pd(pd)) }, 0).1)
    });
}

unsafe fn destroy_comp_channel(channel: Live<ibv_comp_channel>) {
    pass("ibv_destroy_comp_channel", channel, &[], |layer, _| {
        // SAFETY: as the module requires.
        destroy(address(channel), || (unsafe { (layer.below.destroy_comp_channel)(channel) }, 0).1)
    });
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
