//! The layer's polling of a CQ, and waiting for one.

use std::{ffi::c_int, mem::offset_of};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Cookie, Errno, Result};
use ibvrs_layers::{CompletionQueue, now, objects, trace};

use super::{Admission, Layer, address, interpose, interposed};
use crate::{args::Live, call::already_explained, context::InContext, ops::Ops};

const FIRST: usize = offset_of!(ibv_cq_ex, start_poll);

pub(super) fn wrap(ops: &mut Ops, below: &verbs_context_ops) {
    let table = &mut ops.verbs;
    wrap!(table, below: poll_cq);
    if ibvrs_layers::mode().tracks {
        wrap!(table, below: req_notify_cq);
        ops.get_cq_event = get_cq_event;
    }
}

impl Layer {
    /// The record of a CQ, or `Err` if `call` must not be made on it.
    #[inline(always)]
    fn cq(&self, call: &str, cq: Live<ibv_cq>) -> Result<Option<CompletionQueue<'_>>, ()> {
        match self.admits(call, cq.context()) {
            Admission::Pass => Ok(None),
            Admission::Refuse => Err(()),
            Admission::Record => match self.context.cq(address(cq)) {
                Some(found) if !found.is_live() => {
                    objects::is_usable(call, address(cq)).then_some(None).ok_or(())
                }
                found => Ok(found),
            },
        }
    }
}

unsafe extern "C" fn poll_cq(cq: Live<ibv_cq>, most: c_int, wc: *mut ibv_wc) -> c_int {
    let layer = Layer::of(cq);
    // SAFETY: as the module requires. The provider has written as many completions as it says.
    unsafe {
        if layer.context.mode().tracks {
            return follow_poll(layer, cq, most, wc);
        }
        let count = below!(layer.below.verbs, poll_cq(cq, most, wc) -> c_int);
        if count > 0 {
            count_completions(layer, cq, std::slice::from_raw_parts(wc, count as usize));
        }
        count
    }
}

#[inline(never)]
fn count_completions(layer: &Layer, cq: Live<ibv_cq>, completions: &[ibv_wc]) {
    if !layer.context.is_inherited() {
        layer.context.completed(address(cq), completions);
    }
}

/// # Safety
///
/// As the module requires.
#[inline(never)]
unsafe fn follow_poll(layer: &Layer, cq: Live<ibv_cq>, most: c_int, wc: *mut ibv_wc) -> c_int {
    const NAME: &str = "ibv_poll_cq";

    let Ok(record) = layer.cq(NAME, cq) else { return -libc::EINVAL };
    let start = layer.context.mode().traces.then(now);
    // SAFETY: by this function's contract.
    let count = unsafe { below!(layer.below.verbs, poll_cq(cq, most, wc) -> c_int) };
    if count > 0 {
        start.into_iter().for_each(|start| trace::data_call(NAME, start, 0, count as u64));
        // SAFETY: the provider has written that many.
        count_completions(layer, cq, unsafe { std::slice::from_raw_parts(wc, count as usize) });
    }
    match record {
        Some(record) if count < 0 => record.failed(false),
        Some(record) => record.polled(count < most),
        None => {}
    }
    count
}

/// Puts the layer's functions over those of an extended CQ, if its completions say whose they are.
///
/// # Safety
///
/// No other thread has the CQ yet.
pub(super) unsafe fn wrap_cq(cq: Live<ibv_cq_ex>, record: CompletionQueue<'_>) {
    let ours =
        [(FIRST, start_poll as *const ()), (offset_of!(ibv_cq_ex, next_poll), next_poll as _)];
    if get!(cq.read_qp_num).is_some() {
        // SAFETY: every release's struct has these two.
        record.set_below(unsafe {
            interpose(cq.as_ptr().cast(), FIRST..offset_of!(ibv_cq_ex, end_poll), &ours, 0)
        });
    }
}

/// Makes a call that moves an extended CQ to its next completion, and records that.
///
/// # Safety
///
/// As the module requires. `advance` calls the provider's function in the table that it is given.
#[inline(always)]
unsafe fn step(name: &str, cq: Live<ibv_cq_ex>, advance: impl FnOnce(usize) -> c_int) -> c_int {
    // SAFETY: the one struct starts with the other.
    let plain = unsafe { cq.cast::<ibv_cq>() };
    let layer = Layer::of(plain);
    let Ok(record) = layer.cq(name, plain) else { return libc::EINVAL };
    // A forked child has its parent's records too, and only reads them.
    let Some(table) = record.or_else(|| layer.context.cq(address(cq))).map(CompletionQueue::below)
    else {
        return libc::EINVAL;
    };
    let status = advance(table);
    let Some(record) = record else { return status };
    if status == 0 {
        let mut wc =
            ibv_wc { wr_id: get!(cq.wr_id), status: get!(cq.status), ..Default::default() };
        // SAFETY: the CQ has a current completion, and a function only for a field that it can read.
        unsafe {
            let read = |function: CqFn<u32>| function.map_or(0, |read| read(cq.as_ptr()));
            wc.qp_num = read(get!(cq.read_qp_num));
            match get!(cq.read_opcode).filter(|_| wc.status == IBV_WC_SUCCESS) {
                Some(opcode) => wc.opcode = opcode(cq.as_ptr()),
                None => wc.vendor_err = read(get!(cq.read_vendor_err)),
            }
            wc.byte_len =
                if wc.opcode.0 & IBV_WC_RECV.0 != 0 { read(get!(cq.read_byte_len)) } else { 0 };
        }
        layer.context.completed(address(cq), &[wc]);
    }
    match status {
        _ if !layer.context.mode().tracks => {}
        0 | libc::ENOENT => record.polled(status != 0),
        _ => record.failed(false),
    }
    status
}

unsafe extern "C" fn start_poll(cq: Live<ibv_cq_ex>, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        step("ibv_start_poll", cq, |table| below!(interposed(table, 0), 0(cq, attr) -> c_int))
    }
}

unsafe extern "C" fn next_poll(cq: Live<ibv_cq_ex>) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        step(
            "ibv_next_poll",
            cq,
            |table| below!(interposed(table, size_of::<usize>()), 0(cq) -> c_int),
        )
    }
}

unsafe extern "C" fn req_notify_cq(cq: Live<ibv_cq>, solicited_only: c_int) -> c_int {
    const NAME: &str = "ibv_req_notify_cq";

    let layer = Layer::of(cq);
    let Ok(record) = layer.cq(NAME, cq) else { return libc::EINVAL };
    // Its event may be read at once.
    record.into_iter().for_each(|it| it.armed(solicited_only != 0));
    let start = layer.context.mode().traces.then(now);
    // SAFETY: as the module requires.
    let status = unsafe { below!(layer.below.verbs, req_notify_cq(cq, solicited_only) -> c_int) };
    start.into_iter().for_each(|start| trace::data_call(NAME, start, 0, 0));
    status
}

/// The thread may be cancelled in the wait, so nothing here has a destructor.
unsafe fn get_cq_event(channel: Live<ibv_comp_channel>) -> Result<Cookie> {
    const NAME: &str = "ibv_get_cq_event";

    let layer = Layer::of(channel);
    let is_recorded = match layer.admits(NAME, channel.context()) {
        Admission::Pass => false,
        Admission::Record if objects::is_usable(NAME, address(channel)) => true,
        _ => return Err(already_explained(Errno::EINVAL)),
    };
    let span = trace::begin(NAME);
    if is_recorded {
        layer.context.sleeping(address(channel), get!(channel.fd));
    }
    // SAFETY: as the module requires.
    let event = unsafe { (layer.below.get_cq_event)(channel) };
    span.end(event.as_ref().map_or_else(|error| error.errno() as u32, |_| 0));
    if is_recorded {
        layer.context.woke();
        event.iter().filter_map(|&cq| layer.context.cq(cq)).for_each(CompletionQueue::notified);
    }
    event
}
