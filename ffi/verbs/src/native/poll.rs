//! `ibv_poll_cq`, `ibv_req_notify_cq`, and the polling of an extended CQ.
//!
//! # Safety
//!
//! C calls these through the table of the CQ or of its context, so the CQ is one of `P`'s.

use std::{cell::Cell, ffi::c_int};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cqe, Errno, Extended, WorkError};

use super::{object::Cq, refuse};

pub unsafe extern "C" fn poll_cq<P: Extended>(
    cq: *mut ibv_cq,
    most: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    if most <= 0 || wc.is_null() {
        return poll_into_nothing(most);
    }
    // SAFETY: as the module requires, and the caller has room for that many.
    let (cq, out) =
        unsafe { (Cq::<P>::of(cq), std::slice::from_raw_parts_mut(wc.cast(), most as usize)) };
    let polled = cq.provider().poll_cq(&cq.inner.0, out);
    polled.map_or_else(|error| -refuse("ibv_poll_cq", error), |count| count as c_int)
}

#[cold]
#[inline(never)]
extern "C" fn poll_into_nothing(most: c_int) -> c_int {
    match most {
        ..=0 => 0,
        _ => -refuse("ibv_poll_cq", WorkError::Invalid(&"the array of completions is NULL")),
    }
}

pub unsafe extern "C" fn req_notify_cq<P: Extended>(cq: *mut ibv_cq, solicited: c_int) -> c_int {
    // SAFETY: as the module requires.
    let cq = unsafe { Cq::<P>::of(cq) };
    let armed = cq.provider().arm_cq(&cq.inner.0, solicited != 0);
    armed.map_or_else(|error| refuse("ibv_req_notify_cq", error), |()| 0)
}

/// The fields of a completion that ask for its time.
pub const TIMES: ibv_create_cq_wc_flags =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.union(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
/// The fields that an extended CQ can be asked for.
pub const FIELDS: ibv_create_cq_wc_flags =
    ibv_create_cq_wc_flags(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.0 - 1).union(TIMES);

/// The current completion, from a successful `start_poll` until `end_poll`. Only the thread that is
/// polling touches it, and the provider keeps the others out meanwhile.
pub struct Polling<P: Extended>(Cell<Option<P::Cqe>>);

/// A function that reads a field of the current completion. Outside a poll, all are zero.
macro_rules! reader {
    ($field:ident: $type:ty) => {{
        unsafe extern "C" fn read<P: Extended>(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: ibv_create_cq_ex(3) allows this only in the thread that is polling.
            unsafe { Cq::<P>::of(cq).inner.1.0.get().map(|cqe| cqe.read().$field) }
                .unwrap_or_default()
                .into()
        }
        Some(read::<P>)
    }};
}

impl<P: Extended> Polling<P> {
    pub fn new() -> Self {
        Self(Cell::new(None))
    }

    pub fn functions() -> ibv_cq_ex {
        ibv_cq_ex {
            start_poll: Some(start_poll::<P>),
            next_poll: Some(next_poll::<P>),
            end_poll: Some(end_poll::<P>),
            read_completion_ts: Some(read_time::<P>),
            read_completion_wallclock_ns: Some(read_wall_clock::<P>),
            read_opcode: reader!(opcode: ibv_wc_opcode),
            read_vendor_err: reader!(vendor_err: u32),
            read_byte_len: reader!(byte_len: u32),
            read_imm_data: reader!(imm_data: u32),
            read_qp_num: reader!(qp_num: u32),
            read_src_qp: reader!(src_qp: u32),
            read_wc_flags: reader!(wc_flags: ibv_wc_flags),
            read_slid: reader!(slid: u32),
            read_sl: reader!(sl: u8),
            read_dlid_path_bits: reader!(dlid_path_bits: u8),
            ..Default::default()
        }
    }
}

unsafe extern "C" fn read_time<P: Extended>(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: ibv_create_cq_ex(3) allows this only in the thread that is polling.
    unsafe { Cq::<P>::of(cq).inner.1.0.get().map_or(0, |cqe| cqe.timestamp()) }
}

unsafe extern "C" fn read_wall_clock<P: Extended>(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the two functions have one contract.
    unsafe { Cq::<P>::of(cq).provider().wall_clock(read_time::<P>(cq)) }
}

/// Makes what a poll has found the current completion. Two of its fields have no function, and are
/// copied into the CQ.
///
/// # Safety
///
/// As the module requires, and this thread has just polled.
#[inline(always)]
unsafe fn show<P: Extended>(
    function: &str,
    cq: *mut ibv_cq_ex,
    found: Result<Option<P::Cqe>, WorkError>,
) -> c_int {
    match found {
        // SAFETY: the entry is the current one, and only the polling thread touches these fields.
        Ok(Some(cqe)) => unsafe {
            let ibv_wc { status, wr_id, .. } = cqe.read();
            ((*cq).status, (*cq).wr_id) = (status, wr_id);
            Cq::<P>::of(cq).inner.1.0.set(Some(cqe));
            0
        },
        Ok(None) => none(),
        Err(error) => refuse(function, error),
    }
}

/// Says that there is no completion. The compiler is not shown the result, so that it jumps here and
/// its callers need no stack frame.
#[inline(never)]
extern "C" fn none() -> c_int {
    Errno::ENOENT.set();
    std::hint::black_box(Errno::ENOENT as c_int)
}

unsafe extern "C" fn start_poll<P: Extended>(
    cq: *mut ibv_cq_ex,
    _: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: as the module requires.
    unsafe {
        let object = Cq::<P>::of(cq);
        show::<P>("ibv_start_poll", cq, object.provider().start_poll(&object.inner.0))
    }
}

unsafe extern "C" fn next_poll<P: Extended>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: ibv_create_cq_ex(3) allows this only in the thread that is polling.
    unsafe {
        let object = Cq::<P>::of(cq);
        let found = match object.inner.1.0.get() {
            Some(_) => object.provider().next_poll(&object.inner.0),
            None => Err(WorkError::Invalid(&"ibv_start_poll has not succeeded")),
        };
        show::<P>("ibv_next_poll", cq, found)
    }
}

unsafe extern "C" fn end_poll<P: Extended>(cq: *mut ibv_cq_ex) {
    // SAFETY: likewise. The completion is forgotten before another thread can start a poll.
    unsafe {
        let object = Cq::<P>::of(cq);
        if object.inner.1.0.take().is_some() {
            object.provider().end_poll(&object.inner.0);
        }
    }
}
