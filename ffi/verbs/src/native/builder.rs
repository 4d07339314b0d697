//! `ibv_wr_*`: requests built by a series of calls, as ibv_wr_post(3) describes.
//!
//! Each call goes straight to the provider's [`SendBuilder`], which writes to its ring. This file keeps
//! the calls in the order that the trait requires, and keeps the first failure for `wr_complete`, which
//! then posts nothing.
//!
//! # Safety
//!
//! C calls these through the table of a QP of `P`, between `wr_start` and `wr_complete` or
//! `wr_abort`. That thread then holds the provider's builder, whose lock guards the [`Series`].

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, Extended, SendBuilder, SendRequest, Target, WorkError};

use super::{
    object::Qp,
    post::{address_handle, window},
    refuse_as,
};
use crate::args::array;

/// The state of an extended QP.
pub struct Builder<P: Extended>(UnsafeCell<Series<P>>);

struct Series<P: Extended> {
    /// It is there unless the state is `ENDED`. Its `'static` stands for "until the series ends".
    builder: MaybeUninit<P::Builder<'static>>,
    state: State,
    /// The state after an operation, on this kind of QP.
    opened: State,
    /// Why the state is `FAILED`.
    error: WorkError,
}

bitflags::bitflags! {
    /// What stands in the way of some call. Each call tests for all that concerns it at once.
    #[derive(Clone, Copy)]
    struct State: u8 {
        const ENDED = 1;
        const FAILED = 2;
        const NO_REQUEST = 4;
        const NEEDS_DESTINATION = 8;
        const NEEDS_BUFFER = 16;

        /// No setter may be called.
        const CLOSED = Self::ENDED.bits() | Self::FAILED.bits() | Self::NO_REQUEST.bits();
        /// There can be no further request, and no commit.
        const UNFINISHED = !Self::NO_REQUEST.bits();
    }
}

impl<P: Extended> Builder<P> {
    pub fn new(kind: ibv_qp_type) -> Self {
        let opened = if P::is_datagram(kind) { State::NEEDS_DESTINATION } else { State::empty() };
        let (builder, state, error) = (MaybeUninit::uninit(), State::ENDED, NOT_STARTED);
        Self(UnsafeCell::new(Series { builder, state, opened, error }))
    }

    /// Every function is there, so an operation that the QP lacks is an error and not a crash.
    pub fn functions() -> ibv_qp_ex {
        ibv_qp_ex {
            wr_start: Some(start::<P>),
            wr_complete: Some(complete::<P>),
            wr_abort: Some(abort::<P>),
            wr_send: Some(send::<P>),
            wr_send_imm: Some(with_word::<P, { IBV_WR_SEND_WITH_IMM.0 }>),
            wr_send_inv: Some(with_word::<P, { IBV_WR_SEND_WITH_INV.0 }>),
            wr_local_inv: Some(with_word::<P, { IBV_WR_LOCAL_INV.0 }>),
            wr_rdma_read: Some(rdma::<P, { IBV_WR_RDMA_READ.0 }>),
            wr_rdma_write: Some(rdma::<P, { IBV_WR_RDMA_WRITE.0 }>),
            wr_rdma_write_imm: Some(rdma_write_imm::<P>),
            wr_atomic_cmp_swp: Some(compare_swap::<P>),
            wr_atomic_fetch_add: Some(fetch_add::<P>),
            wr_atomic_write: Some(atomic_write::<P>),
            wr_bind_mw: Some(bind_mw::<P>),
            wr_flush: Some(flush::<P>),
            wr_send_tso: Some(send_tso::<P>),
            wr_set_ud_addr: Some(set_ud_addr::<P>),
            wr_set_xrc_srqn: Some(set_xrc_srqn::<P>),
            wr_set_sge: Some(set_sge::<P>),
            wr_set_sge_list: Some(set_sge_list::<P>),
            wr_set_inline_data: Some(set_inline_data::<P>),
            wr_set_inline_data_list: Some(set_inline_data_list::<P>),
            ..Default::default()
        }
    }
}

const NOT_STARTED: WorkError = WorkError::Invalid(&"ibv_wr_start was not called");
const NULL_DATA: WorkError = WorkError::Invalid(&"a pointer to data is NULL");

impl<P: Extended> Series<P> {
    /// Fails a call that the state stands in the way of. An earlier error stays.
    #[cold]
    #[inline(never)]
    extern "C" fn refuse(&mut self) {
        self.error = match self.state {
            state if state.contains(State::FAILED) => self.error,
            state if state.contains(State::ENDED) => NOT_STARTED,
            state if state.contains(State::NO_REQUEST) => {
                WorkError::Invalid(&"a setter came before any operation")
            }
            state if state.contains(State::NEEDS_DESTINATION) => {
                WorkError::Invalid(&"a datagram needs ibv_wr_set_ud_addr")
            }
            _ => WorkError::Invalid(&"an atomic needs a buffer for its result"),
        };
        self.state |= State::FAILED;
    }

    /// Runs `body` unless the state has any of `blockers`, which include `ENDED`.
    #[inline(always)]
    fn step(
        &mut self,
        blockers: State,
        body: impl FnOnce(&mut P::Builder<'static>, &mut State) -> Result<(), WorkError>,
    ) {
        if self.state.intersects(blockers | State::ENDED) {
            return self.refuse();
        }
        // SAFETY: the series has not ended, so `wr_start` has put the builder there.
        if let Err(error) = body(unsafe { self.builder.assume_init_mut() }, &mut self.state) {
            std::hint::cold_path();
            (self.state, self.error) = (self.state | State::FAILED, error);
        }
    }

    /// Ends the series. Once the result is dropped, another thread may start one.
    #[inline(always)]
    fn end(&mut self) -> Option<P::Builder<'static>> {
        let state = std::mem::replace(&mut self.state, State::ENDED);
        // SAFETY: the builder was there, and the state now says that it is not.
        (!state.contains(State::ENDED)).then(|| unsafe { self.builder.assume_init_read() })
    }
}

/// # Safety
///
/// As the module requires, and the result is not used once the series has ended.
#[inline(always)]
unsafe fn series<'a, P: Extended>(qp: *mut ibv_qp_ex) -> &'a mut Series<P> {
    // SAFETY: the QP is `P`'s, and this thread holds the lock that guards the series.
    unsafe { &mut *Qp::<P>::of(qp).inner.1.0.get() }
}

#[inline(always)]
unsafe fn open<P: Extended>(
    qp: *mut ibv_qp_ex,
    opcode: ibv_wr_opcode,
    immediate: u32,
    target: Result<Target<'static, P::Ah>, WorkError>,
) {
    // SAFETY: as the module requires. The state shows that the last request has all its parts.
    unsafe {
        let series = series::<P>(qp);
        let opened = series.opened;
        series.step(
            State::UNFINISHED,
            #[inline(always)]
            |builder, state| {
                let (id, flags, target) = ((*qp).wr_id, (*qp).wr_flags - IBV_SEND_INLINE, target?);
                *state = match target {
                    Target::Atomic { .. } => opened | State::NEEDS_BUFFER,
                    _ => opened,
                };
                builder.open(&SendRequest { id, opcode, flags, immediate, target, sges: &[] })
            },
        );
    }
}

unsafe extern "C" fn start<P: Extended>(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is `P`'s. The series is touched only once the builder has taken the lock.
    unsafe {
        let object = Qp::<P>::of(qp);
        let builder = object.provider().start_sends(&object.inner.0);
        let series = series::<P>(qp);
        series.builder.write(builder);
        series.state = State::NO_REQUEST;
    }
}

unsafe extern "C" fn complete<P: Extended>(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: as the module requires.
    let series = unsafe { series::<P>(qp) };
    if series.state.intersects(State::UNFINISHED) {
        // SAFETY: likewise.
        return unsafe { discard::<P>(qp) };
    }
    match series.end().map(Batch::commit) {
        Some(Err(rejected)) => refuse_completion::<P>(rejected.error),
        _ => 0,
    }
}

/// Ends a series that cannot be posted, and reports why.
#[cold]
#[inline(never)]
unsafe extern "C" fn discard<P: Extended>(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: as the module requires.
    let series = unsafe { series::<P>(qp) };
    series.refuse();
    let (error, builder) = (series.error, series.end());
    drop(builder);
    refuse_completion::<P>(error)
}

#[cold]
fn refuse_completion<P: Extended>(error: WorkError) -> c_int {
    refuse_as(P::builder_errno(error), "ibv_wr_complete", error)
}

unsafe extern "C" fn abort<P: Extended>(qp: *mut ibv_qp_ex) {
    // SAFETY: as the module requires.
    drop(unsafe { series::<P>(qp) }.end());
}

/// Defines the functions that open a request, from their opcode, 32-bit word and target.
macro_rules! operations {
    ($(fn $name:ident$(<$code:ident>)?($($argument:ident: $type:ty),*) =>
        $opcode:expr, $word:expr, $target:expr;)*) => {$(
        unsafe extern "C" fn $name<P: Extended $(, const $code: u32)?>(
            qp: *mut ibv_qp_ex,
            $($argument: $type),*
        ) {
            // SAFETY: as the module requires. Pointers among the arguments are NULL or valid.
            unsafe { open::<P>(qp, $opcode, $word, $target) }
        }
    )*};
}

operations! {
    fn send() => IBV_WR_SEND, 0, Ok(Target::None);
    fn with_word<OPCODE>(word: u32) => ibv_wr_opcode(OPCODE), word, Ok(Target::None);
    fn rdma<OPCODE>(rkey: u32, address: u64) =>
        ibv_wr_opcode(OPCODE), 0, Ok(Target::Memory { address, rkey });
    fn rdma_write_imm(rkey: u32, address: u64, immediate: u32) =>
        IBV_WR_RDMA_WRITE_WITH_IMM, immediate, Ok(Target::Memory { address, rkey });
    fn compare_swap(rkey: u32, address: u64, compare_add: u64, swap: u64) =>
        IBV_WR_ATOMIC_CMP_AND_SWP, 0, Ok(Target::Atomic { address, rkey, compare_add, swap });
    fn fetch_add(rkey: u32, address: u64, compare_add: u64) =>
        IBV_WR_ATOMIC_FETCH_AND_ADD, 0, Ok(Target::Atomic { address, rkey, compare_add, swap: 0 });
    fn atomic_write(rkey: u32, address: u64, value: *const c_void) =>
        IBV_WR_ATOMIC_WRITE, 0, value.cast::<[u8; 8]>().as_ref().ok_or(NULL_DATA)
            .map(|&value| Target::AtomicWrite { address, rkey, value });
    fn bind_mw(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) =>
        IBV_WR_BIND_MW, 0, info.as_ref().ok_or(NULL_DATA)
            .and_then(|&bind_info| window(&ibv_send_bind_mw { mw, rkey, bind_info }));
    fn flush(rkey: u32, address: u64, length: usize, placement: u8, level: u8) =>
        IBV_WR_FLUSH, 0, u32::try_from(length).map_err(|_| WorkError::MessageTooLong(u32::MAX))
            .map(|length| Target::Flush { address, rkey, length, placement, level });
    fn send_tso(_header: *mut c_void, _size: u16, _mss: u16) =>
        IBV_WR_TSO, 0, Err(WorkError::Opcode(IBV_WR_TSO));
}

unsafe extern "C" fn set_ud_addr<P: Extended>(
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    qpn: u32,
    qkey: u32,
) {
    // SAFETY: as the module requires, and the state shows that a request is open.
    unsafe {
        series::<P>(qp).step(
            State::CLOSED,
            #[inline(always)]
            |builder, state| {
                if !P::is_datagram((*qp).qp_base.qp_type) {
                    return Err(WorkError::Invalid(&"only a UD QP takes an address handle"));
                }
                builder.set_destination(address_handle::<P>((*qp).qp_base.context, ah)?, qpn, qkey);
                *state -= State::NEEDS_DESTINATION;
                Ok(())
            },
        );
    }
}

unsafe extern "C" fn set_xrc_srqn<P: Extended>(qp: *mut ibv_qp_ex, srq: u32) {
    // SAFETY: as the module requires, and the state shows that a request is open.
    unsafe {
        series::<P>(qp).step(
            State::CLOSED,
            #[inline(always)]
            |builder, _| match (*qp).qp_base.qp_type {
                IBV_QPT_XRC_SEND => {
                    builder.set_srq(srq);
                    Ok(())
                }
                _ => Err(WorkError::Invalid(&"only an XRC QP takes an SRQ number")),
            },
        );
    }
}

unsafe extern "C" fn set_sge<P: Extended>(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: as the module requires, and the state shows that a request is open.
    unsafe {
        let series = series::<P>(qp);
        if P::POSTS_ALONE && length.cast_signed() > 0 && !series.state.intersects(State::CLOSED) {
            series.state -= State::NEEDS_BUFFER;
            // A failure is met again below, so nothing here keeps it.
            if series.builder.assume_init_mut().set_sges(&[ibv_sge { addr, length, lkey }]).is_ok()
            {
                return;
            }
        }
        set_any_sge::<P>(qp, lkey, addr, length);
    }
}

#[inline(never)]
unsafe extern "C" fn set_any_sge<P: Extended>(
    qp: *mut ibv_qp_ex,
    lkey: u32,
    addr: u64,
    length: u32,
) {
    // SAFETY: as the module requires. An empty buffer is no SGE at all.
    unsafe {
        match length {
            0 => set_sge_list::<P>(qp, 0, std::ptr::null()),
            _ => set_sges::<P>(qp, Some(&[ibv_sge { addr, length, lkey }])),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn set_sge_list<P: Extended>(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_sge,
) {
    // SAFETY: as the module requires, and the list has that many elements.
    unsafe { set_sges::<P>(qp, array(list, count)) }
}

#[inline(always)]
unsafe fn set_sges<P: Extended>(qp: *mut ibv_qp_ex, sges: Option<&[ibv_sge]>) {
    // SAFETY: as the module requires, and the state shows that a request is open.
    unsafe {
        series::<P>(qp).step(
            State::CLOSED,
            #[inline(always)]
            |builder, state| {
                *state -= State::NEEDS_BUFFER;
                builder.set_sges(sges.ok_or(NULL_DATA)?)
            },
        );
    }
}

unsafe extern "C" fn set_inline_data<P: Extended>(
    qp: *mut ibv_qp_ex,
    addr: *mut c_void,
    length: usize,
) {
    // SAFETY: as the module requires.
    unsafe { set_inline_data_list::<P>(qp, 1, &ibv_data_buf { addr, length }) }
}

#[inline(always)]
unsafe extern "C" fn set_inline_data_list<P: Extended>(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_data_buf,
) {
    // SAFETY: as the module requires, a request is open, and the list and its buffers are readable.
    unsafe {
        let buffers = array(list, count).ok_or(NULL_DATA);
        series::<P>(qp).step(
            State::CLOSED,
            #[inline(always)]
            |builder, _| builder.set_inline(buffers?),
        );
    }
}
