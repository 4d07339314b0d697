//! Posting to a send queue.

use std::{
    mem::{self, ManuallyDrop},
    ptr,
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Rejected, Target, WorkError, log};

use super::QueuePair;
use crate::{
    Buffer, Error, Refused, Request, Result,
    backend::{self, Job, Why},
    data::{Owned, Source},
    domain::DomainId,
    error::Cause,
    in_flight::{Dependency, Entry, Producer},
    raw::Sge,
    service::Service,
};

const CALL: &str = "post";

/// The posting side of a send queue.
pub struct Sends {
    pub object: backend::Handle<dyn backend::Qp>,
    pub producer: Producer,
    pub domain: DomainId,
}

/// Checks a request, and calls `post` with it as the device wants it, its length and its XRC SRQ.
#[inline(always)]
fn prepare<T: Service, D: Source, R>(
    request: &Request<T, D>,
    domain: DomainId,
    post: impl FnOnce(Job<'_>, u32, u32) -> Result<R, Cause>,
) -> Result<R, Cause> {
    let (work, invalid) = (&request.work, |why| Err(WorkError::Invalid(why).into()));
    let pieces = request.data.pieces(domain)?;
    let sges = pieces.as_ref();
    let length: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
    if let Some(flaw) = work.flaw {
        return invalid(flaw);
    } else if matches!(work.target, Target::Atomic { .. }) && length != 8 {
        return invalid(&"an atomic needs a buffer whose length is 8");
    } else if length > work.room {
        return Err(Cause::PastRemote { length, room: work.room });
    } else if T::KIND == IBV_QPT_XRC_SEND && work.srq.is_none() {
        return invalid(&"an XRC request must name an SRQ, with `via`");
    }
    let target = match &request.destination {
        Some(to) if T::IS_DATAGRAM => to.target(domain, work.target)?,
        _ => work.target,
    };
    let flags = if D::IS_INLINE { work.flags | IBV_SEND_INLINE } else { work.flags };
    let job =
        Job { id: work.id, opcode: work.opcode, flags, immediate: work.immediate, target, sges };
    // A sum that does not fit is refused by the provider.
    post(job, length as u32, work.srq.unwrap_or(0))
}

/// What the completion of such a request is called, and whether it can wait for a later one's.
///
/// That is only so where the device writes nothing here. siw, for one, completes a send while an
/// earlier read is still being filled.
#[inline(always)]
fn completion_kind(opcode: ibv_wr_opcode) -> (ibv_wc_opcode, bool) {
    match opcode {
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => (IBV_WC_RDMA_WRITE, true),
        IBV_WR_RDMA_READ => (IBV_WC_RDMA_READ, false),
        IBV_WR_ATOMIC_CMP_AND_SWP => (IBV_WC_COMP_SWAP, false),
        IBV_WR_ATOMIC_FETCH_AND_ADD => (IBV_WC_FETCH_ADD, false),
        IBV_WR_BIND_MW => (IBV_WC_BIND_MW, false),
        IBV_WR_LOCAL_INV => (IBV_WC_LOCAL_INV, false),
        _ => (IBV_WC_SEND, true),
    }
}

/// Enters a request in the in-flight table and gives it to `push`. If that takes it, the table has a
/// bitwise copy of its buffer, and whoever polls the completion may own that already.
///
/// # Safety
///
/// Once this succeeds, the request's data is only disposed of, unless its entry is rolled
/// back.
#[inline(always)]
unsafe fn enter<T: Service, D: Source>(
    (producer, domain): (&mut Producer, DomainId),
    request: &Request<T, D>,
    (dependency, waiter): (Option<Arc<dyn Dependency>>, u32),
    push: impl FnOnce(&Job<'_>, u32) -> Result<(), WorkError>,
) -> Result<(), Cause> {
    prepare(
        request,
        domain,
        #[inline(always)]
        |mut job, length, srq| {
            let (free_slot, (opcode, can_wait)) =
                (producer.next_in_turn()?, completion_kind(job.opcode));
            let is_signalled = job.flags.contains(IBV_SEND_SIGNALED)
                || waiter != 0
                || !(can_wait && free_slot.may_be_unsignalled());
            job.flags.set(IBV_SEND_SIGNALED, is_signalled);
            // SAFETY: of the two copies, one is forgotten.
            let mut buffer = request.data.as_buffer().map(|buffer| unsafe { ptr::read(buffer) });
            if !can_wait {
                buffer.iter_mut().for_each(Buffer::mark_dirty);
            }
            let mut holds = request.data.holds();
            let destination = request.destination.as_ref().filter(|_| T::IS_DATAGRAM);
            if let Some(dependency) =
                dependency.or_else(|| destination.map(|to| to.as_dependency()))
            {
                holds.add(dependency);
            }
            let entry = Entry { id: job.id, buffer, opcode, length, waiter };
            job.id = free_slot.insert_send(entry, holds, is_signalled);
            // SAFETY: a request that is refused has not reached the device.
            Ok(push(&job, srq).inspect_err(|_| unsafe { producer.roll_back() })?)
        },
    )
}

/// Enters a raw request in the in-flight table and gives it to `push`. One that the queue has to
/// signal is still not reported.
#[inline(always)]
fn enter_raw<T: Service>(
    (producer, domain): (&mut Producer, DomainId),
    request: &Request<T, &[Sge]>,
    push: impl FnOnce(&Job<'_>, u32) -> Result<(), WorkError>,
) -> Result<(), Cause> {
    prepare(
        request,
        domain,
        #[inline(always)]
        |mut job, _, srq| {
            let (free_slot, is_quiet) =
                (producer.next_in_turn()?, !job.flags.contains(IBV_SEND_SIGNALED));
            let is_signalled = !(is_quiet && free_slot.may_be_unsignalled());
            job.flags.set(IBV_SEND_SIGNALED, is_signalled);
            job.id = free_slot.insert_raw_send(job.id, is_signalled, is_quiet);
            // SAFETY: a request that is refused has not reached the device.
            Ok(push(&job, srq).inspect_err(|_| unsafe { producer.roll_back() })?)
        },
    )
}

/// The queue has taken the requests, so they cannot be given back, and the device may never hear of
/// them. Failing the QP makes them come back as flushed.
#[cold]
fn lost_doorbell(object: &dyn backend::Qp, error: WorkError) {
    log::warn(format_args!("{CALL}: {error}; the QP is shut down"));
    let _ =
        object.modify(&ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE);
}

/// # Safety
///
/// As for [`backend::Qp::send`].
#[inline(always)]
unsafe fn send(object: &dyn backend::Qp, job: &Job<'_>, srq: u32) -> Result<(), WorkError> {
    // SAFETY: this function has the contract of `Qp::send`, and the other two have no other.
    let sent = unsafe {
        match (job.opcode, job.target, job.sges, srq) {
            (IBV_WR_SEND, Target::None, &[piece], 0) => {
                Why::ask(|why| match job.flags.contains(IBV_SEND_INLINE) {
                    true => object.send_inline(job.id, piece.into(), job.flags, why),
                    false => object.send_piece(job.id, piece.into(), job.flags, why),
                })
            }
            // Copies, so that the first arm needs neither the job nor its piece in memory.
            (_, _, &[], _) => object.send(&Job { sges: &[], ..*job }, srq),
            _ => object.send(&Job { ..*job }, srq),
        }
    };
    match sent {
        Err(Rejected { accepted: 0, error }) => return Err(error),
        Err(Rejected { error, .. }) => lost_doorbell(object, error),
        Ok(()) => {}
    }
    Ok(())
}

impl Sends {
    /// SRD finishes requests in any order, and one that is slow must not hold up the queue. Returns whether
    /// this is such a queue.
    #[inline(always)]
    fn skip_busy<T: Service>(&mut self) -> bool {
        (T::KIND == IBV_QPT_DRIVER).then(|| self.producer.skip_busy()).is_some()
    }

    #[cfg(feature = "tokio")]
    pub fn has_room<T: Service>(&mut self) -> bool {
        self.skip_busy::<T>();
        self.producer.has_room()
    }

    /// # Safety
    ///
    /// Data that is borrowed and not inline stays so until the request's completion has been polled.
    #[inline(always)]
    pub unsafe fn post<T: Service, D: Source>(
        &mut self,
        request: Request<T, D>,
        waiter: u32,
    ) -> Result<(), Refused<D::Returned>> {
        self.skip_busy::<T>();
        let (request, object) = (ManuallyDrop::new(request), &*self.object);
        // SAFETY: the table keeps what is owned or shared and a destination, and the caller anything else.
        let entered = unsafe {
            enter(
                (&mut self.producer, self.domain),
                &request,
                (None, waiter),
                #[inline(always)]
                |job, srq| send(object, job, srq),
            )
        };
        let data = ManuallyDrop::into_inner(request).data;
        match entered {
            Ok(()) => {
                data.dispose();
                Ok(())
            }
            Err(cause) => Err(Refused::new(Error::new(CALL, cause), data.returned())),
        }
    }

    #[cfg(feature = "tokio")]
    pub fn post_for_future<T: Service, D: Owned>(
        &mut self,
        request: Request<T, D>,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: such data is owned, shared or inline.
        unsafe { self.post(request, crate::cq::FUTURE) }
    }

    /// Posts requests with one doorbell, tells `count` how many the device took, and removes those.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post), of each.
    pub unsafe fn post_all<T: Service, D: Source>(
        &mut self,
        requests: &mut Vec<Request<T, D>>,
        waiter: u32,
        count: impl FnOnce(usize),
    ) -> Result<()> {
        // Until it is known which requests the table has, a panic must drop none of them.
        let mut all = ManuallyDrop::new(mem::take(requests));
        // SAFETY: the caller keeps what is borrowed, and the data that was taken is disposed of.
        let (accepted, outcome) = unsafe {
            self.batches(&all, |queue, request, push| enter(queue, request, (None, waiter), push))
        };
        count(accepted);
        // Disposing of data can run the program's code, and a drain that unwinds would drop the rest.
        let mut taken = ManuallyDrop::new(all.drain(..accepted));
        taken.by_ref().for_each(|request| request.data.dispose());
        drop(ManuallyDrop::into_inner(taken));
        *requests = ManuallyDrop::into_inner(all);
        outcome.map_err(Error::of(CALL))
    }

    /// Posts a request without data, which holds `dependency` until it completes.
    pub fn command<T: Service>(
        &mut self,
        request: &Request<T, &[Sge]>,
        dependency: Arc<dyn Dependency>,
    ) -> Result<(), Cause> {
        assert!(request.data.is_empty());
        let object = &*self.object;
        // SAFETY: it names no memory.
        unsafe {
            let push = |job: &Job<'_>, srq| send(object, job, srq);
            enter((&mut self.producer, self.domain), request, (Some(dependency), 0), push)
        }
    }

    /// One [batch](Self::batch), or more if that has met the slot of a request which later ones have overtaken.
    ///
    /// # Safety
    ///
    /// As for a batch.
    unsafe fn batches<T: Service, D>(
        &mut self,
        requests: &[Request<T, D>],
        mut step: impl FnMut(
            (&mut Producer, DomainId),
            &Request<T, D>,
            backend::Push<'_>,
        ) -> Result<(), Cause>,
    ) -> (usize, Result<(), Cause>) {
        let mut accepted = 0;
        loop {
            let is_unordered = self.skip_busy::<T>();
            // SAFETY: by this function's contract.
            let (more, outcome) = unsafe { self.batch(&requests[accepted..], &mut step) };
            accepted += more;
            if !(is_unordered
                && more > 0
                && matches!(outcome, Err(Cause::Work(WorkError::QueueFull(_)))))
            {
                return (accepted, outcome);
            }
        }
    }

    /// Has `step` enter and push requests until one is refused, and rings one doorbell. Returns how many
    /// the device took, and why it did not take the next. The others are rolled back.
    ///
    /// # Safety
    ///
    /// As for [`backend::Qp::send_all`]. Each step that succeeds enters one request.
    unsafe fn batch<R>(
        &mut self,
        requests: &[R],
        mut step: impl FnMut((&mut Producer, DomainId), &R, backend::Push<'_>) -> Result<(), Cause>,
    ) -> (usize, Result<(), Cause>) {
        let Self { object, producer, domain } = self;
        let (mut pushed, mut outcome) = (0, Ok(()));
        let mut fill = |push: backend::Push<'_>| {
            let mut next = |request| step((producer, *domain), request, push).map(|()| pushed += 1);
            outcome = requests.iter().try_for_each(&mut next);
        };
        // SAFETY: this function has the contract of `send_all`, for all that `step` pushes.
        match unsafe { object.send_all(&mut fill) } {
            Err(Rejected { accepted, error }) if accepted < pushed => {
                // SAFETY: these are the last entries, and the device has not had their wr_ids.
                (accepted..pushed).for_each(|_| unsafe { producer.roll_back() });
                return (accepted, Err(error.into()));
            }
            sent => sent.unwrap_or_else(|rejected| lost_doorbell(&**object, rejected.error)),
        }
        (pushed, outcome)
    }
}

impl<T: Service> QueuePair<T> {
    /// Posts a request. Its [`Buffer`] comes back with its completion, or here if it is
    /// refused. Connect the QP first: not every adapter refuses a request before that.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<D: Owned>(&mut self, request: Request<T, D>) -> Result<(), Refused<D::Returned>> {
        // SAFETY: such data is owned, shared or inline.
        unsafe { self.sends.post(request, 0) }
    }

    /// Posts requests in order with one doorbell, and removes them from the vector. If one is
    /// refused, it and those after it are still there.
    #[doc(alias("ibv_post_send", "ibv_wr_start", "ibv_wr_complete"))]
    pub fn post_all<D: Owned>(&mut self, requests: &mut Vec<Request<T, D>>) -> Result<()> {
        // SAFETY: such data is owned, shared or inline.
        unsafe { self.sends.post_all(requests, 0, drop) }
    }

    /// Posts a [raw](crate::raw) request.
    ///
    /// # Safety
    ///
    /// Until the request has completed, or this QP has been destroyed, its memory stays registered and
    /// its [`Destination`](crate::Destination) alive. Meanwhile nothing writes memory that it sends or
    /// writes from, and nothing refers to memory that it reads into.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post_raw(&mut self, request: &Request<T, &[Sge]>) -> Result<()> {
        self.sends.skip_busy::<T>();
        let Sends { object, producer, domain } = &mut self.sends;
        let posted = enter_raw(
            (producer, *domain),
            request,
            // SAFETY: the caller keeps what the request names.
            #[inline(always)]
            |job, srq| unsafe { send(&**object, job, srq) },
        );
        posted.map_err(Error::of(CALL))
    }

    /// Posts raw requests in order with one doorbell. The error holds how many were posted.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw), of each.
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post_all_raw(
        &mut self,
        requests: &[Request<T, &[Sge]>],
    ) -> Result<(), Refused<usize>> {
        // SAFETY: the caller keeps what the requests name.
        let (accepted, outcome) = unsafe {
            self.sends.batches(requests, |queue, request, push| enter_raw(queue, request, push))
        };
        outcome.map_err(|cause| Refused::new(Error::new(CALL, cause), accepted))
    }
}
