//! `ibv_wr_*`: requests built by a series of calls.
//!
//! An operation opens a request and the setters add to it, in any order. It joins the provider's
//! batch whole, when the next one opens or the series completes. The first failure is kept for
//! `wr_complete`, which then posts nothing. (Where posting is a kernel command, the kernel may
//! still refuse a request after it has taken those before.)
//!
//! # Safety
//!
//! C calls these through the table of a QP of `P`, between `wr_start` and `wr_complete` or
//! `wr_abort`. That thread then holds the batch, whose lock guards the builder.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Batch, Errno, Provider, SendBatch, SendRequest, Target, WorkError};

use super::{
    object::Qp,
    post::{datagram, window},
    refuse_as,
};
use crate::args::array;

/// The state of an extended QP. Its `'static` stands for "until the series ends".
pub struct Builder<P: Provider>(UnsafeCell<Series<P>>);

struct Series<P: Provider> {
    batch: Option<P::Sends<'static>>,
    /// The open request, without its data.
    open: Option<SendRequest<'static, P::Ah>>,
    /// Its data. For inline data, one SGE that describes `inline`.
    sges: Vec<ibv_sge>,
    /// Inline buffers may be reused as soon as their setter returns, so they are gathered here.
    inline: Vec<u8>,
    error: Option<WorkError>,
    kind: ibv_qp_type,
    cap: ibv_qp_cap,
}

impl<P: Provider> Builder<P> {
    pub fn new(kind: ibv_qp_type, cap: &ibv_qp_cap) -> Box<Self> {
        Box::new(Self(UnsafeCell::new(Series {
            batch: None,
            open: None,
            sges: Vec::with_capacity(cap.max_send_sge.max(1) as usize),
            inline: Vec::with_capacity(cap.max_inline_data as usize),
            error: None,
            kind,
            cap: *cap,
        })))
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

impl<P: Provider> Series<P> {
    /// Moves the open request, if there is one, to the batch.
    unsafe fn close(&mut self) -> Result<(), WorkError> {
        let Some(request) = self.open.take() else { return Ok(()) };
        if self.kind == IBV_QPT_UD && !matches!(request.target, Target::Datagram { .. }) {
            return Err(WorkError::Invalid(&"a datagram needs ibv_wr_set_ud_addr"));
        }
        let batch = self.batch.as_mut().ok_or(NOT_STARTED)?;
        // SAFETY: inline data is in `self.inline`, and the rest is the caller's to keep.
        unsafe { batch.push(&SendRequest { sges: &self.sges, ..request }) }
    }

    /// Removes the data of the open request, and says whether its next data is inline.
    fn clear_data(&mut self, inline: bool) -> Result<(), WorkError> {
        self.open.as_mut().ok_or(NO_REQUEST)?.flags.set(IBV_SEND_INLINE, inline);
        self.sges.clear();
        self.inline.clear();
        Ok(())
    }
}

const NOT_STARTED: WorkError = WorkError::Invalid(&"ibv_wr_start was not called");
const NO_REQUEST: WorkError = WorkError::Invalid(&"a setter came before any operation");
const NULL_DATA: WorkError = WorkError::Invalid(&"a pointer to data is NULL");

#[inline(always)]
unsafe fn series<'a, P: Provider>(qp: *mut ibv_qp_ex) -> &'a mut Series<P> {
    // SAFETY: only a QP with a builder has these functions, and the module says who may call.
    unsafe { &mut *Qp::<P>::of(qp).inner.1.as_ref().unwrap_unchecked().0.get() }
}

/// Runs one step of the series, unless an earlier one has failed.
#[inline(always)]
unsafe fn step<P: Provider>(
    qp: *mut ibv_qp_ex,
    body: impl FnOnce(&mut Series<P>) -> Result<(), WorkError>,
) {
    // SAFETY: as the module requires.
    let series = unsafe { series::<P>(qp) };
    if series.error.is_none() {
        series.error = body(series).err();
    }
}

#[inline(always)]
unsafe fn open<P: Provider>(
    qp: *mut ibv_qp_ex,
    opcode: ibv_wr_opcode,
    immediate: u32,
    target: Result<Target<'static, P::Ah>, WorkError>,
) {
    // SAFETY: as the module requires.
    unsafe {
        step::<P>(qp, |series| {
            series.close()?;
            let (id, flags, target) = ((*qp).wr_id, (*qp).wr_flags, target?);
            series.open = Some(SendRequest { id, opcode, flags, immediate, target, sges: &[] });
            series.clear_data(false)
        });
    }
}

unsafe extern "C" fn start<P: Provider>(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is `P`'s. The builder is touched only once the batch has taken the lock.
    unsafe {
        let object = Qp::<P>::of(qp);
        let batch = object.provider().begin_sends(&object.inner.0);
        let series = series::<P>(qp);
        (series.batch, series.open, series.error) = (Some(batch), None, None);
    }
}

unsafe extern "C" fn complete<P: Provider>(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: as the module requires. The builder is let go before the batch unlocks it.
    let (error, batch) = unsafe {
        step::<P>(qp, |series| {
            series.batch.iter_mut().for_each(SendBatch::ends_with_next);
            series.close()
        });
        let series = series::<P>(qp);
        (series.error, series.batch.take())
    };
    let error = match (error, batch) {
        (None, Some(batch)) => batch.commit().err().map(|rejected| rejected.error),
        (error, _) => error.or(Some(NOT_STARTED)),
    };
    error.map_or(0, |error| {
        use WorkError::{InlineTooLong, QueueFull, TooManySges};
        // This interface has one errno for all that does not fit.
        let no_room = matches!(error, QueueFull(_) | TooManySges(_) | InlineTooLong(_));
        refuse_as(if no_room { Errno::ENOSPC } else { error.errno() }, "ibv_wr_complete", error)
    })
}

unsafe extern "C" fn abort<P: Provider>(qp: *mut ibv_qp_ex) {
    // SAFETY: as the module requires. The builder is let go before the batch unlocks it.
    let batch = unsafe { series::<P>(qp).batch.take() };
    drop(batch);
}

/// Defines the functions that open a request, from their opcode, 32-bit word and target.
macro_rules! operations {
    ($(fn $name:ident$(<$code:ident>)?($($argument:ident: $type:ty),*) =>
        $opcode:expr, $word:expr, $target:expr;)*) => {$(
        unsafe extern "C" fn $name<P: Provider $(, const $code: u32)?>(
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

unsafe extern "C" fn set_ud_addr<P: Provider>(
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    // SAFETY: as the module requires.
    unsafe {
        step::<P>(qp, |series| {
            if series.kind != IBV_QPT_UD {
                return Err(WorkError::Invalid(&"only a UD QP takes an address handle"));
            }
            let to = ibv_send_ud { ah, remote_qpn, remote_qkey };
            series.open.as_mut().ok_or(NO_REQUEST)?.target =
                datagram::<P>((*qp).qp_base.context, to)?;
            Ok(())
        });
    }
}

unsafe extern "C" fn set_xrc_srqn<P: Provider>(qp: *mut ibv_qp_ex, srq: u32) {
    // SAFETY: as the module requires.
    unsafe {
        step::<P>(qp, |series| {
            if series.kind != IBV_QPT_XRC_SEND {
                return Err(WorkError::Invalid(&"only an XRC QP takes an SRQ number"));
            }
            series.batch.as_mut().ok_or(NOT_STARTED).map(|batch| batch.aim_at_srq(srq))
        });
    }
}

unsafe extern "C" fn set_sge<P: Provider>(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: as the module requires. An empty buffer is no SGE at all.
    unsafe { set_sge_list::<P>(qp, usize::from(length != 0), &ibv_sge { addr, length, lkey }) }
}

#[inline(always)]
unsafe extern "C" fn set_sge_list<P: Provider>(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_sge,
) {
    // SAFETY: as the module requires, and the list has that many elements.
    unsafe {
        step::<P>(qp, |series| {
            if count > series.cap.max_send_sge as usize {
                return Err(WorkError::TooManySges(series.cap.max_send_sge));
            }
            series.clear_data(false)?;
            series.sges.extend_from_slice(array(list, count).ok_or(NULL_DATA)?);
            Ok(())
        });
    }
}

unsafe extern "C" fn set_inline_data<P: Provider>(
    qp: *mut ibv_qp_ex,
    addr: *mut c_void,
    length: usize,
) {
    // SAFETY: as the module requires.
    unsafe { set_inline_data_list::<P>(qp, 1, &ibv_data_buf { addr, length }) }
}

#[inline(always)]
unsafe extern "C" fn set_inline_data_list<P: Provider>(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_data_buf,
) {
    // SAFETY: as the module requires, and the list and its buffers are readable.
    unsafe {
        step::<P>(qp, |series| {
            series.clear_data(true)?;
            let limit = series.cap.max_inline_data;
            for buffer in array(list, count).ok_or(NULL_DATA)? {
                if buffer.length > limit as usize - series.inline.len() {
                    return Err(WorkError::InlineTooLong(limit));
                }
                let bytes = array(buffer.addr.cast::<u8>(), buffer.length).ok_or(NULL_DATA)?;
                series.inline.extend_from_slice(bytes);
            }
            let (addr, length) = (series.inline.as_ptr() as u64, series.inline.len() as u32);
            series.sges.push(ibv_sge { addr, length, lkey: 0 });
            Ok(())
        });
    }
}
