//! Lending borrowed memory to the device.

use std::{
    fmt,
    marker::PhantomData,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, WorkError};
use smallvec::SmallVec;

use super::{Completion, CompletionQueue, FUTURE, Shared};
use crate::{
    Error, Failure, ProtectionDomain, QueuePair, Refused, Request, Result, Slice, SliceMut,
    data::{Lent, Sink},
    memory::{registration::Registration, slice::Span},
    qp::shared::SharedQp,
    service::{Receives, Service},
};

/// How often a scope that hears nothing checks that its requests can still complete.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Posts requests on memory that is borrowed for `'env`. See [`CompletionQueue::scope`].
pub struct Scope<'env> {
    cq: &'env mut CompletionQueue,
    /// The QPs that have requests of this scope's.
    pending_qps: SmallVec<[PendingQp; 4]>,
    registrations: Vec<Registration>,
    /// `'env` must not shrink, or a borrow could end before the scope does.
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

struct PendingQp {
    /// Holding it keeps it from being destroyed.
    qp: Arc<SharedQp>,
    number: u32,
    requests: usize,
    /// Whether it has been told again to flush them.
    is_reminded: bool,
}

impl CompletionQueue {
    /// Runs `body`, which may lend borrowed memory to QPs that complete here, and returns only once
    /// the device is done with all of it.
    ///
    /// If `body` succeeds, the scope waits for the completions that it has not taken, and fails at the
    /// first of those that did. If the scope or `body` fails or panics, what is still outstanding is
    /// [cancelled](Scope::cancel), since a receive might never end otherwise.
    ///
    /// Other completions that arrive meanwhile are kept for [`poll`](Self::poll).
    ///
    /// ```
    /// use libibverbs_rs::{Access, Rc, Request};
    /// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
    /// # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
    /// # let mut qp = pd.create_qp::<Rc>(&cq)?;
    /// # qp.connect(&qp.endpoint())?;
    /// # let theirs = pd.allocate(64)?.expose(Access::READ)?;
    /// # theirs.write(0, b"on the stack");
    /// # let remote = theirs.remote();
    ///
    /// let mut text = [0; 12];
    /// cq.scope(|scope| {
    ///     let into = scope.register_mut(&pd, &mut text)?;
    ///     scope.post(&mut qp, Request::read(into, remote))?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(&text, b"on the stack");
    /// # Ok::<(), libibverbs_rs::Error>(())
    /// ```
    pub fn scope<'env, R>(
        &'env mut self,
        body: impl FnOnce(&mut Scope<'env>) -> Result<R>,
    ) -> Result<R> {
        self.try_scope(body)
    }

    /// As [`scope`](Self::scope), for a body that fails with an error of the caller's own.
    ///
    /// ```
    /// # let mut cq = libibverbs_rs::shm::Fabric::private()?.open()?.create_cq(64)?;
    /// let outcome: Result<u32, Box<dyn std::error::Error>> = cq.try_scope(|_scope| Ok("many".parse()?));
    /// assert!(outcome.unwrap_err().is::<std::num::ParseIntError>());
    /// # Ok::<(), libibverbs_rs::Error>(())
    /// ```
    pub fn try_scope<'env, R, E: From<Error>>(
        &'env mut self,
        body: impl FnOnce(&mut Scope<'env>) -> Result<R, E>,
    ) -> Result<R, E> {
        let (pending_qps, registrations, invariant) = Default::default();
        let mut scope = Scope { cq: self, pending_qps, registrations, invariant };
        let value = body(&mut scope)?;
        while let Some(completion) = scope.wait()? {
            completion.check()?;
        }
        Ok(value)
    }
}

impl<'env> Scope<'env> {
    /// Registers any memory until the scope ends, for the device to read. Registering takes
    /// microseconds at least, so memory that is used again belongs in a [`Region`](crate::Region).
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&mut self, pd: &ProtectionDomain, bytes: &'env [u8]) -> Result<Slice<'env>> {
        self.borrow(pd, bytes.into(), ibv_access_flags::empty()).map(Slice::new)
    }

    /// As [`register`](Self::register), for the device to write too.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_mut(
        &mut self,
        pd: &ProtectionDomain,
        bytes: &'env mut [u8],
    ) -> Result<SliceMut<'env>> {
        self.borrow(pd, bytes.into(), IBV_ACCESS_LOCAL_WRITE).map(SliceMut::new)
    }

    fn borrow(
        &mut self,
        pd: &ProtectionDomain,
        bytes: NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Span<'env>> {
        // SAFETY: the memory is borrowed for longer than the scope lives, mutably if it is writable.
        let made = unsafe { Registration::new(pd, bytes, access) };
        let made = self.registrations.push_mut(made.map_err(Error::of("register memory"))?);
        Ok(Span::new(bytes, made).in_one_domain())
    }

    /// Posts a request to a QP whose sends complete on this CQ. It is always signalled.
    #[doc(alias = "ibv_post_send")]
    pub fn post<T: Service, D: Lent<'env>>(
        &mut self,
        qp: &mut QueuePair<T>,
        request: Request<T, D>,
    ) -> Result<(), Refused<D::Returned>> {
        if let Err(error) = self.admit("post", qp.shared().send_cq()) {
            return Err(Refused::new(error, request.into_data().returned()));
        }
        // SAFETY: the data outlives the scope, which does not end before the request has.
        unsafe { qp.sends().post(request, self.cq.scope_id) }
            .map(|()| self.count_posted(qp.shared(), 1))
            .inspect_err(|_| self.make_room())
    }

    /// Posts requests in order with one doorbell, and removes them from the vector. If one is refused, it
    /// and those after it are still there: after [`WouldBlock`](std::io::ErrorKind::WouldBlock), they can be
    /// posted once the scope has [waited](Self::wait).
    #[doc(alias("ibv_post_send", "ibv_wr_start", "ibv_wr_complete"))]
    pub fn post_all<T: Service, D: Lent<'env>>(
        &mut self,
        qp: &mut QueuePair<T>,
        requests: &mut Vec<Request<T, D>>,
    ) -> Result<()> {
        self.admit("post", qp.shared().send_cq())?;
        let (shared, scope_id) = (qp.shared().clone(), self.cq.scope_id);
        // SAFETY: the data outlives the scope, which does not end before the requests that it counts.
        unsafe {
            qp.sends().post_all(requests, scope_id, |count| self.count_posted(&shared, count))
        }
        .inspect_err(|_| self.make_room())
    }

    /// Posts a receive to a QP whose receives complete on this CQ. A datagram comes after a
    /// [header](crate::Ud::HEADER).
    #[doc(alias = "ibv_post_recv")]
    pub fn receive<T: Receives, D: Lent<'env> + Sink>(
        &mut self,
        qp: &mut QueuePair<T>,
        id: u64,
        into: D,
    ) -> Result<(), Refused<D::Returned>> {
        let admitted = self.admit("post receive", qp.shared().receive_cq());
        let queue = match admitted.and_then(|()| qp.receives()) {
            Ok(queue) => queue,
            Err(error) => return Err(Refused::new(error, into.returned())),
        };
        // SAFETY: the memory is borrowed for longer than the scope, which waits for the receive.
        unsafe { queue.post(id, into, self.cq.scope_id) }
            .map(|()| self.count_posted(qp.shared(), 1))
            .inspect_err(|_| self.make_room())
    }

    fn admit(&self, call: &'static str, cq: Option<&Arc<Shared>>) -> Result<()> {
        self.cq.reader.check_fault()?;
        let elsewhere = WorkError::Invalid(&"the request would not complete on the scope's CQ");
        let is_ours = cq.is_some_and(|cq| Arc::ptr_eq(cq, self.cq.shared()));
        if is_ours { Ok(()) } else { Err(Error::new(call, elsewhere)) }
    }

    /// A queue may be full of requests from before the scope, and a wait polls only while it has its own.
    #[cold]
    fn make_room(&mut self) {
        while self.pending_qps.is_empty()
            && let Ok(Some(other)) = self.cq.reader.next_of_device()
        {
            self.cq.reader.put_off(other);
        }
    }

    fn count_posted(&mut self, qp: &Arc<SharedQp>, requests: usize) {
        match self.pending_qps.iter_mut().rev().find(|pending| pending.number == qp.number) {
            _ if requests == 0 => {}
            Some(pending) => {
                (pending.requests, pending.is_reminded) = (pending.requests + requests, false)
            }
            None => {
                let (qp, number) = (qp.clone(), qp.number);
                self.pending_qps.push(PendingQp { qp, number, requests, is_reminded: false });
            }
        }
    }

    fn count_completed(&mut self, number: u32) {
        if let Some(at) = self.pending_qps.iter().position(|pending| pending.number == number) {
            self.pending_qps[at].requests -= 1;
            if self.pending_qps[at].requests == 0 {
                self.pending_qps.swap_remove(at);
            }
        }
    }

    /// How many of its requests and receives have yet to come back.
    pub fn outstanding(&self) -> usize {
        self.pending_qps.iter().map(|pending| pending.requests).sum()
    }

    /// Takes the next of the scope's completions, if there is one now.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.wait_until(Instant::now())
    }

    /// Waits for the next of the scope's completions, or returns `None` if none is outstanding. The
    /// memory stays borrowed.
    pub fn wait(&mut self) -> Result<Option<Completion>> {
        self.wait_timeout(Duration::MAX)
    }

    /// As [`wait`](Self::wait), but fails with [`TimedOut`](std::io::ErrorKind::TimedOut) once the time is
    /// up. The requests go on, unless the body passes the error on and so cancels them.
    pub fn wait_timeout(&mut self, time: Duration) -> Result<Option<Completion>> {
        let start = Instant::now();
        while !self.pending_qps.is_empty() {
            let left = time.saturating_sub(start.elapsed());
            if let Some(completion) = self.wait_until(Instant::now() + left.min(CHECK_INTERVAL))? {
                return Ok(Some(completion));
            } else if left <= CHECK_INTERVAL {
                let cause =
                    format!("{} requests are outstanding after {time:?}", self.outstanding());
                return Err(Error::custom("wait in scope", Errno::ETIMEDOUT as i32, cause));
            }
            self.pending_qps.iter_mut().try_for_each(PendingQp::check)?;
        }
        Ok(None)
    }

    fn wait_until(&mut self, deadline: Instant) -> Result<Option<Completion>> {
        while !self.pending_qps.is_empty() {
            match self.cq.wait_until(Some(deadline), |cq| cq.reader.next_of_device())? {
                Some(completion) if completion.waiter == self.cq.scope_id => {
                    self.count_completed(completion.qp_number());
                    return Ok(Some(completion));
                }
                Some(other) => self.cq.reader.put_off(other),
                None => break,
            }
        }
        Ok(None)
    }

    /// Ends the scope's outstanding requests, and drops their completions. A request cannot be taken
    /// back alone, so their QPs are [shut down](QueuePair::shutdown).
    pub fn cancel(&mut self) {
        /// Polling can drop memory, whose owner may panic.
        struct LastResort<'a, 'env>(&'a mut Scope<'env>);

        impl Drop for LastResort<'_, '_> {
            fn drop(&mut self) {
                self.0.halt();
            }
        }

        let scope = LastResort(self);
        // A device that has been removed refuses, and flushes by itself or not at all.
        let mut refusals =
            scope.0.pending_qps.iter().filter_map(|pending| pending.qp.shutdown().err());
        if refusals.all(|error| error.errno() == Errno::EIO as i32) {
            while let Ok(Some(_)) = scope.0.wait() {}
        }
    }

    /// Takes the memory back from requests whose completions do not come.
    fn halt(&mut self) {
        if self.pending_qps.is_empty() {
            return;
        }
        self.cq.scope_id = self.cq.scope_id % (FUTURE - 1) + 1;
        for pending in &self.pending_qps {
            // What a removed adapter has left in the CQ may hold data, which a poll would copy out.
            if let Err(removed) = pending.qp.halt() {
                self.cq.reader.fail(removed);
            }
        }
        self.pending_qps.clear();
    }
}

impl PendingQp {
    /// Fails if its requests may never complete. The CQ of an adapter that has been removed may just
    /// stay empty. rxe flushes a receive that is posted after an error only when it is told to again,
    /// and siw never does. shm0 always flushes.
    fn check(&mut self) -> Result<()> {
        if self.qp.context.device().binding.node().is_none() || self.qp.state()? != IBV_QPS_ERR {
            return Ok(());
        }
        match std::mem::replace(&mut self.is_reminded, true) {
            false => self.qp.shutdown(),
            true => Err(Error::new("wait in scope", Failure::Flushed)),
        }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("outstanding", &self.outstanding()).finish_non_exhaustive()
    }
}
