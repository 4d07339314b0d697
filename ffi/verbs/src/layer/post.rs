//! The layer's `ibv_post_send`, `ibv_post_recv` and `ibv_post_srq_recv`.

use std::{ffi::c_int, iter::successors, ptr};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Errno, errno_of_status};
use ibvrs_layers::{Queue, Target, Work, now, trace};

use super::{Admission, Layer, address};
use crate::{
    args::{Live, Out, array},
    context::InContext,
};

pub(super) fn wrap(table: &mut verbs_context_ops, below: &verbs_context_ops) {
    match ibvrs_layers::mode().tracks {
        true => wrap_as::<true>(table, below),
        false => wrap_as::<false>(table, below),
    }
}

/// Counting alone has functions of its own, which stay short.
fn wrap_as<const TRACKS: bool>(table: &mut verbs_context_ops, below: &verbs_context_ops) {
    let (post_send, post_recv, post_srq_recv) =
        (post_send::<TRACKS>, post_recv::<TRACKS>, post_srq_recv::<TRACKS>);
    wrap!(table, below: post_send post_recv post_srq_recv);
}

/// One of a list of work requests.
trait Request: Sized {
    const IS_RECEIVE: bool;

    fn next(&self) -> *mut Self;

    /// Counts a list, or else takes it back.
    fn count<'a>(queue: Queue<'_>, list: impl Iterator<Item = &'a Self>, is_posted: bool)
    where
        Self: 'a;

    fn describe(&self, queue: Queue<'_>, work: &mut Work);

    /// The address handle that it names on a UD QP, or 0.
    fn ah(&self) -> u64 {
        0
    }
}

/// # Safety
///
/// The list has `count` SGEs, if the queue takes so many.
#[inline(always)]
unsafe fn sges<'a>(list: *const ibv_sge, count: c_int, most: u32) -> &'a [ibv_sge] {
    // SAFETY: by this function's contract. A provider would read as many.
    unsafe { array(list, count.cast_unsigned().min(most.max(1)) as usize) }.unwrap_or_default()
}

#[inline(always)]
fn length(sges: &[ibv_sge]) -> u64 {
    match sges {
        [only] => only.length.into(),
        _ => sges.iter().map(|it| u64::from(it.length)).sum(),
    }
}

impl Request for ibv_send_wr {
    const IS_RECEIVE: bool = false;

    #[inline(always)]
    fn next(&self) -> *mut Self {
        self.next
    }

    #[inline(always)]
    fn count<'a>(queue: Queue<'_>, list: impl Iterator<Item = &'a Self>, is_posted: bool) {
        let list = list.map(|it| {
            // SAFETY: ibv_post_send(3) requires it.
            (length(unsafe { sges(it.sg_list, it.num_sge, queue.max_sges().0) }), it.send_flags)
        });
        if is_posted { queue.count_sends(list) } else { queue.uncount_sends(list) }
    }

    #[inline(always)]
    fn describe(&self, queue: Queue<'_>, work: &mut Work) {
        // SAFETY: ibv_post_send(3) requires the SGEs, and the member of the union that the opcode and the QP's type call for.
        let (sges, target) = unsafe {
            let target = match self.opcode {
                _ if queue.is_datagram() => {
                    let ibv_send_ud { ah, remote_qpn, remote_qkey } = self.wr.ud;
                    Target::Datagram { ah: ah as u64, remote_qpn, remote_qkey }
                }
                IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                    Target::Memory {
                        remote_addr: self.wr.rdma.remote_addr,
                        rkey: self.wr.rdma.rkey,
                    }
                }
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => Target::Memory {
                    remote_addr: self.wr.atomic.remote_addr,
                    rkey: self.wr.atomic.rkey,
                },
                _ => Target::None,
            };
            let has_data = !matches!(self.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW);
            (
                sges(self.sg_list, if has_data { self.num_sge } else { 0 }, queue.max_sges().0),
                target,
            )
        };
        (work.wr_id, work.opcode, work.flags, work.target) =
            (self.wr_id, Some(self.opcode), self.send_flags, target);
        work.set_sges(self.num_sge, sges);
    }

    fn ah(&self) -> u64 {
        // SAFETY: a UD QP's requests have that member of the union.
        unsafe { self.wr.ud.ah as u64 }
    }
}

impl Request for ibv_recv_wr {
    const IS_RECEIVE: bool = true;

    #[inline(always)]
    fn next(&self) -> *mut Self {
        self.next
    }

    #[inline(always)]
    fn count<'a>(queue: Queue<'_>, list: impl Iterator<Item = &'a Self>, is_posted: bool) {
        queue.count_receives(list.count() as i64 * if is_posted { 1 } else { -1 });
    }

    #[inline(always)]
    fn describe(&self, queue: Queue<'_>, work: &mut Work) {
        work.wr_id = self.wr_id;
        // SAFETY: ibv_post_recv(3) requires it.
        work.set_sges(self.num_sge, unsafe { sges(self.sg_list, self.num_sge, queue.max_sges().1) })
    }
}

/// # Safety
///
/// `first` is NULL or starts a list, which stays unchanged for `'a`.
#[inline(always)]
unsafe fn list<'a, R: Request + 'a>(first: *mut R) -> impl Iterator<Item = &'a R> {
    // SAFETY: by this function's contract.
    unsafe { successors(first.as_ref(), |it| it.next().as_ref()) }
}

/// One call of a post verb.
struct Post<'a, R, B> {
    name: &'static str,
    layer: &'a Layer,
    /// `None` for an SRQ.
    qp: Option<Live<ibv_qp>>,
    first: *mut R,
    bad: Out<'a, *mut R>,
    /// Calls the provider, with the place for the first request that it refuses.
    below: B,
}

impl<'a, R: Request, B: FnOnce(*mut *mut R) -> c_int> Post<'a, R, B> {
    /// # Safety
    ///
    /// As the module requires.
    #[inline(always)]
    unsafe fn run<const TRACKS: bool>(
        self,
        context: Live<ibv_context>,
        find: impl FnOnce() -> Option<Queue<'a>>,
    ) -> c_int {
        let admission = self.layer.admits(self.name, context);
        let queue = (admission == Admission::Record).then(find).flatten();
        // SAFETY: the list is the program's, and it leaves that alone during the call.
        unsafe {
            match queue {
                _ if TRACKS => self.follow(admission, queue),
                Some(queue) if queue.is_live() => {
                    R::count(queue, list(self.first), true);
                    self.forward(|_, refused| R::count(queue, list(refused), false))
                }
                _ => self.forward(|_, _| ()),
            }
        }
    }

    /// Calls the provider. If that fails, `take_back` gets the errno and the first request that was not posted.
    #[inline(always)]
    fn forward(mut self, take_back: impl FnOnce(Errno, *mut R)) -> c_int {
        let mut refused = ptr::null_mut();
        let status = (self.below)(&raw mut refused);
        if status != 0 {
            std::hint::cold_path();
            let (errno, refused) =
                (Errno::last_raw(), if refused.is_null() { self.first } else { refused });
            take_back(errno_of_status(status), refused);
            self.bad.offer(refused);
            Errno::set_raw(errno);
        }
        status
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn follow(mut self, admission: Admission, queue: Option<Queue<'a>>) -> c_int {
        let Self { name, layer, qp, first, .. } = self;
        // SAFETY: the list is the program's, and it leaves that alone during the call.
        let from = |first| unsafe { list::<R>(first) };
        let is_usable = |queue: Queue<'_>| match queue.is_live() {
            true => {
                R::IS_RECEIVE
                    || !queue.is_datagram()
                    || from(first).all(|it| queue.may_use_ah(name, it.ah()))
            }
            false => queue.is_usable(name),
        };
        if admission == Admission::Refuse || !queue.is_none_or(is_usable) {
            self.bad.offer(first);
            Errno::EINVAL.set();
            return libc::EINVAL;
        }
        let Some(queue) = queue.filter(|it| it.is_live()) else { return self.forward(|_, _| ()) };
        let start = layer.context.mode().traces.then(now);
        R::count(queue, from(first), true);
        let state = || Some(layer.query(qp?)?.0.qp_state);
        let posting = queue.post(
            name,
            R::IS_RECEIVE,
            from(first).map(|it| move |work: &mut Work| it.describe(queue, work)),
            state,
        );
        let status = self.forward(|errno, refused| {
            R::count(queue, from(refused), false);
            queue.refused(name, posting, from(refused).count(), errno);
        });
        if let Some(start) = start {
            trace::data_call(
                name,
                start,
                qp.map_or(0, |qp| get!(qp.qp_num)),
                from(first).count() as u64,
            );
        }
        status
    }
}

macro_rules! posts {
    ($($name:ident: fn $op:ident($queue:ident: $type:ty, $request:ty) = $qp:expr, |$layer:ident| $find:expr;)*) => {$(
        unsafe extern "C" fn $op<const TRACKS: bool>($queue: Live<$type>, first: *mut $request, bad: Out<'_, *mut $request>) -> c_int {
            let $layer = Layer::of($queue);
            // SAFETY: as the module requires.
            unsafe {
                let below = |refused| below!($layer.below.verbs, $op($queue, first, refused) -> c_int);
                Post { name: stringify!($name), layer: $layer, qp: $qp, first, bad, below }.run::<TRACKS>($queue.context(), || $find)
            }
        }
    )*};
}

posts! {
    ibv_post_send: fn post_send(qp: ibv_qp, ibv_send_wr) = Some(qp), |layer| layer.context.qp(get!(qp.qp_num), Some(address(qp)));
    ibv_post_recv: fn post_recv(qp: ibv_qp, ibv_recv_wr) = Some(qp), |layer| layer.context.qp(get!(qp.qp_num), Some(address(qp)));
    ibv_post_srq_recv: fn post_srq_recv(srq: ibv_srq, ibv_recv_wr) = None, |layer| layer.context.srq(address(srq));
}
