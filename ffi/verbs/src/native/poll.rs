//! `ibv_poll_cq`, `ibv_req_notify_cq`, and the polling of an extended CQ.
//!
//! # Safety
//!
//! C calls these through the table of the CQ or of its context, so the CQ is one of `P`'s.

use std::{ffi::c_int, mem::MaybeUninit};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Provider, SpinLock, WorkError};
use nix::{sys::time::TimeValLike, time::ClockId};

use super::{object::Cq, refuse};

pub unsafe extern "C" fn poll_cq<P: Provider>(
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
    let polled = cq.provider().poll_cq(&cq.inner, out);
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

pub unsafe extern "C" fn req_notify_cq<P: Provider>(cq: *mut ibv_cq, solicited: c_int) -> c_int {
    // SAFETY: as the module requires.
    let cq = unsafe { Cq::<P>::of(cq) };
    let armed = cq.provider().arm_cq(&cq.inner, solicited != 0);
    armed.map_or_else(|error| refuse("ibv_req_notify_cq", error), |()| 0)
}

/// The C part of every CQ.
///
/// An extended poll takes one completion at a time out of the queue and into `current`. The
/// provider's own lock is not held in between, so the application may post or deregister there.
#[repr(C)]
pub struct CqHead {
    c: ibv_cq_ex,
    /// Held from a successful `start_poll` until `end_poll`. It guards `current`.
    session: SpinLock<()>,
    current: [MaybeUninit<ibv_wc>; 1],
    time: u64,
}

/// A function that reads a field of the current completion.
macro_rules! reader {
    ($field:ident: $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the CQ starts a `CqHead`, whose `current` is always initialised.
            unsafe { (*cq.cast::<CqHead>()).current[0].assume_init_ref().$field.into() }
        }
        Some(read)
    }};
}

impl CqHead {
    /// The fields of a completion that ask for its time.
    pub const TIMES: ibv_create_cq_wc_flags =
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.union(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
    /// The fields that an extended CQ can be asked for.
    pub const FIELDS: ibv_create_cq_wc_flags =
        ibv_create_cq_wc_flags(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.0 - 1).union(Self::TIMES);

    pub(super) fn new<P: Provider>(timestamps: bool, c: ibv_cq_ex) -> Self {
        let c = ibv_cq_ex {
            start_poll: Some(if timestamps {
                start_poll::<P, true>
            } else {
                start_poll::<P, false>
            }),
            next_poll: Some(if timestamps { next_poll::<P, true> } else { next_poll::<P, false> }),
            read_completion_ts: Some(read_time),
            read_completion_wallclock_ns: Some(read_wall_clock),
            end_poll: Some(end_poll),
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
            ..c
        };
        Self { c, session: SpinLock::new(()), current: [MaybeUninit::zeroed()], time: 0 }
    }
}

unsafe extern "C" fn read_time(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the CQ starts a `CqHead`.
    unsafe { (*cq.cast::<CqHead>()).time }
}

unsafe extern "C" fn read_wall_clock(cq: *mut ibv_cq_ex) -> u64 {
    let [wall, device] = [ClockId::CLOCK_REALTIME, ClockId::CLOCK_MONOTONIC]
        .map(|clock| clock.now().map_or(0, |now| now.num_nanoseconds()));
    // SAFETY: as the module requires.
    unsafe { read_time(cq) }.wrapping_add_signed(wall - device)
}

unsafe extern "C" fn start_poll<P: Provider, const STAMPED: bool>(
    cq: *mut ibv_cq_ex,
    _: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the CQ starts a `CqHead`, and the session is locked for the poll.
    unsafe {
        let session = (*cq.cast::<CqHead>()).session.lock();
        let status = next_poll::<P, STAMPED>(cq);
        if status == 0 {
            std::mem::forget(session);
        }
        status
    }
}

#[inline(always)]
unsafe extern "C" fn next_poll<P: Provider, const STAMPED: bool>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: as the module requires, and this thread holds the session.
    unsafe {
        let (object, current) = (Cq::<P>::of(cq), &mut (*cq.cast::<CqHead>()).current);
        let note = |time| (*cq.cast::<CqHead>()).time = time;
        let polled = match STAMPED {
            false => object.provider().poll_cq(&object.inner, current),
            true => (object.provider().poll_stamped(&object.inner, &mut current[0]))
                .map(|time| time.map(note).is_some().into()),
        };
        match polled {
            Ok(0) => {
                Errno::ENOENT.set();
                Errno::ENOENT as c_int
            }
            Ok(_) => {
                let wc = current[0].assume_init_ref();
                ((*cq).status, (*cq).wr_id) = (wc.status, wc.wr_id);
                0
            }
            Err(error) => refuse("ibv_next_poll", error),
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the CQ starts a `CqHead`, whose session `start_poll` left locked.
    unsafe { (*cq.cast::<CqHead>()).session.force_unlock() }
}
