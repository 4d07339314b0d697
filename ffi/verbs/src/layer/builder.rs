//! The layer's `ibv_wr_*`. Each notes its part of a request, and `wr_complete` treats the series as one post.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, errno_of_status};
use ibvrs_layers::{Queue, Target, Work, now, trace};

use super::{Admission, Layer, address, interpose, interposed};
use crate::{
    args::{Handle, Live, array},
    context::InContext,
    entry::qp::ibv_qp_to_qp_ex,
};

const FIRST: usize = offset_of!(ibv_qp_ex, wr_atomic_cmp_swp);

/// One call on an extended QP.
struct Call<'a> {
    qp: Live<ibv_qp>,
    layer: &'a Layer,
    /// The provider's functions, or `None` if the call must not reach it.
    below: Option<usize>,
    /// `None` if it is not recorded.
    queue: Option<Queue<'a>>,
}

impl Call<'_> {
    /// A mistake is reported once for a series, by the call that has a `name`.
    #[inline(always)]
    fn on(qp: Live<ibv_qp_ex>, name: Option<&str>) -> Self {
        // SAFETY: the one struct starts with the other.
        let qp = unsafe { qp.cast::<ibv_qp>() };
        let layer = Layer::of(qp);
        let admission = name.map_or(Admission::Record, |name| layer.admits(name, qp.context()));
        // A forked child has its parent's records too, and only reads them.
        let queue = layer.context.qp(get!(qp.qp_num), Some(address(qp)));
        let live = queue.filter(|it| it.is_live() && !layer.is_closed);
        if let (Some(queue), None, Some(name), Admission::Record) = (queue, live, name, admission) {
            queue.is_usable(name);
        }
        Self {
            qp,
            layer,
            below: live.map(Queue::below),
            queue: live.filter(|_| !layer.context.is_inherited()),
        }
    }

    #[inline(always)]
    fn open(&self, opcode: ibv_wr_opcode, target: Target) {
        // SAFETY: it came as the extended struct.
        let qp = unsafe { self.qp.cast::<ibv_qp_ex>() };
        if let Some(queue) = self.queue {
            let (wr_id, flags) = (get!(qp.wr_id), get!(qp.wr_flags) - IBV_SEND_INLINE);
            queue.series().lock().push(Work {
                wr_id,
                opcode: Some(opcode),
                flags,
                target,
                ..Work::default()
            });
        }
    }

    /// Changes the request that is being built.
    #[inline(always)]
    fn set(&self, change: impl FnOnce(&mut Work)) {
        self.queue.and_then(|queue| queue.series().lock().last_mut().map(change));
    }

    /// A request that has its data already was followed by one that a vendor's function has opened.
    #[inline(always)]
    fn set_sges(&self, sges: &[ibv_sge]) {
        self.set(|work| {
            if work.num_sge == 0 {
                work.set_sges(sges.len() as i32, sges);
            }
        });
    }

    #[inline(always)]
    fn set_inline(&self, length: usize) {
        self.set(|work| (work.flags, work.length) = (work.flags | IBV_SEND_INLINE, length as u64));
    }
}

/// Calls the provider's function, unless the QP is gone.
macro_rules! forward {
    ($call:ident.$function:ident($($argument:expr),*) $(-> $output:ty)?) => {
        $call.below.map(|table| {
            let slot = interposed(table, offset_of!(ibv_qp_ex, $function) - FIRST);
            below!(slot, 0($call.qp $(, $argument)*) $(-> $output)?)
        })
    };
}

/// Defines the functions that return nothing, and `wrap`.
macro_rules! functions {
    ($(fn $function:ident($($argument:ident: $type:ty),*) |$call:ident| $note:expr;)*) => {
        $(unsafe extern "C" fn $function(qp: Live<ibv_qp_ex> $(, $argument: $type)*) {
            let $call = Call::on(qp, None);
            // SAFETY: as the module requires. A list has as many elements as its count says.
            unsafe {
                // The provider's lock on the series guards our list too, so that is not touched outside it.
                if stringify!($function) == "wr_start" {
                    forward!($call.$function($($argument),*));
                    return $note;
                }
                $note;
                forward!($call.$function($($argument),*));
            }
        })*

        /// Puts these functions over those of a QP, if it is an extended one.
        pub(super) fn wrap(qp: Live<ibv_qp>, queue: Queue<'_>) {
            let ours = [$((offset_of!(ibv_qp_ex, $function), $function as *const ()),)* (offset_of!(ibv_qp_ex, wr_complete), wr_complete as _)];
            // SAFETY: the QP is live. If it is extended, its struct has the size that its provider's release gave it.
            unsafe {
                if !ibv_qp_to_qp_ex(Handle::new(qp.as_ptr())).is_null() {
                    queue.set_below(interpose(qp.as_ptr().cast(), FIRST..qp.private().layout.qp_ex, &ours, queue.below()));
                }
            }
        }
    };
}

fn memory(rkey: u32, remote_addr: u64) -> Target {
    Target::Memory { remote_addr, rkey }
}

functions! {
    fn wr_start() |call| call.queue.into_iter().for_each(|it| it.series().lock().clear());
    fn wr_abort() |call| call.queue.into_iter().for_each(|it| it.series().lock().clear());
    fn wr_send() |call| call.open(IBV_WR_SEND, Target::None);
    fn wr_send_imm(immediate: u32) |call| call.open(IBV_WR_SEND_WITH_IMM, Target::None);
    fn wr_send_inv(rkey: u32) |call| call.open(IBV_WR_SEND_WITH_INV, Target::None);
    fn wr_send_tso(header: *mut c_void, size: u16, mss: u16) |call| call.open(IBV_WR_TSO, Target::None);
    fn wr_local_inv(rkey: u32) |call| call.open(IBV_WR_LOCAL_INV, Target::None);
    fn wr_bind_mw(mw: *mut ibv_mw, rkey: u32, info: *const c_void) |call| call.open(IBV_WR_BIND_MW, Target::None);
    fn wr_rdma_read(rkey: u32, address: u64) |call| call.open(IBV_WR_RDMA_READ, memory(rkey, address));
    fn wr_rdma_write(rkey: u32, address: u64) |call| call.open(IBV_WR_RDMA_WRITE, memory(rkey, address));
    fn wr_rdma_write_imm(rkey: u32, address: u64, immediate: u32) |call| call.open(IBV_WR_RDMA_WRITE_WITH_IMM, memory(rkey, address));
    fn wr_atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64) |call| call.open(IBV_WR_ATOMIC_CMP_AND_SWP, memory(rkey, address));
    fn wr_atomic_fetch_add(rkey: u32, address: u64, add: u64) |call| call.open(IBV_WR_ATOMIC_FETCH_AND_ADD, memory(rkey, address));
    fn wr_atomic_write(rkey: u32, address: u64, value: *const c_void) |call| {
        call.open(IBV_WR_ATOMIC_WRITE, memory(rkey, address));
        call.set_inline(size_of::<u64>())
    };
    fn wr_flush(rkey: u32, address: u64, length: usize, placement: u8, level: u8) |call| call.open(IBV_WR_FLUSH, memory(rkey, address));
    fn wr_set_sge(lkey: u32, addr: u64, length: u32) |call| call.set_sges(&[ibv_sge { addr, length, lkey }]);
    fn wr_set_sge_list(count: usize, list: *const ibv_sge) |call| {
        call.set_sges(array(list, count.min(call.queue.map_or(0, |it| it.max_sges().0 as usize))).unwrap_or_default())
    };
    fn wr_set_inline_data(start: *mut c_void, length: usize) |call| call.set_inline(length);
    fn wr_set_inline_data_list(count: usize, list: *const ibv_data_buf) |call| {
        call.set_inline(array(list, count).unwrap_or_default().iter().fold(0, |sum, it| it.length.wrapping_add(sum)))
    };
    fn wr_set_xrc_srqn(number: u32) |call| call.set(|_| ());
    fn wr_set_ud_addr(ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) |call| call.set(|work| {
        // EFA's reads and writes have an address too.
        if matches!(work.target, Target::None) {
            work.target = Target::Datagram { ah: ah as u64, remote_qpn, remote_qkey };
        }
    });
}

unsafe extern "C" fn wr_complete(qp: Live<ibv_qp_ex>) -> c_int {
    const NAME: &str = "ibv_wr_complete";

    let call = Call::on(qp, Some(NAME));
    // SAFETY: as the module requires.
    let complete = || unsafe { forward!(call.wr_complete() -> c_int) }.unwrap_or(libc::EINVAL);
    let Some(queue) = call.queue else { return complete() };
    let (mode, mut series) = (call.layer.context.mode(), queue.series().lock());
    if mode.checks
        && series.iter().any(
            |it| matches!(it.target, Target::Datagram { ah, .. } if !queue.may_use_ah(NAME, ah)),
        )
    {
        drop(series);
        // SAFETY: the series is this thread's.
        unsafe { wr_abort(qp) };
        return libc::EINVAL;
    }
    let counted =
        smallvec::SmallVec::<[_; 8]>::from_iter(series.iter().map(|it| (it.length, it.flags)));
    queue.count_sends(counted.iter().copied());
    let (start, state) = (mode.traces.then(now), || Some(call.layer.query(call.qp)?.0.qp_state));
    let posting = mode.tracks.then(|| {
        queue.post(NAME, false, series.drain(..).map(|it| move |work: &mut Work| *work = it), state)
    });
    drop(series);
    let status = complete();
    if status != 0 {
        let errno = Errno::last_raw();
        queue.uncount_sends(counted.iter().copied());
        posting
            .into_iter()
            .for_each(|it| queue.refused(NAME, it, counted.len(), errno_of_status(status)));
        Errno::set_raw(errno);
    }
    let qp = call.qp;
    start
        .into_iter()
        .for_each(|start| trace::data_call(NAME, start, get!(qp.qp_num), counted.len() as u64));
    status
}
