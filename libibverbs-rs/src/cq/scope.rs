//! Lending borrowed memory to the device.

use std::{
    fmt,
    marker::PhantomData,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::WorkError;
use smallvec::SmallVec;

use super::{Completion, CompletionQueue, reader};
use crate::{
    Error, ProtectionDomain, QueuePair, Refused, Request, Result, Slice, SliceMut,
    data::{Lent, Sink},
    memory::{registration::Registration, slice::Span},
    qp::core::Core,
    service::{Receives, Service},
};

/// How often a scope that hears nothing checks that its device is still there.
const PULSE: Duration = Duration::from_millis(500);

/// Posts requests on memory that is borrowed for `'env`. See [`CompletionQueue::scope`].
pub struct Scope<'env> {
    cq: &'env mut CompletionQueue,
    /// How many of its requests have not come back.
    outstanding: usize,
    /// The QPs that it has posted to, which this keeps from being destroyed.
    qps: SmallVec<[Arc<Core>; 4]>,
    registrations: Vec<Registration>,
    /// `'env` must not shrink, or a loan could end before the scope does.
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl CompletionQueue {
    /// Runs `body`, which may lend borrowed memory to QPs that complete here, and returns only once
    /// the device is done with all of it.
    ///
    /// If `body` succeeds, the scope waits for the completions that it has not taken, and fails if
    /// one of those did. If `body` fails or panics with requests outstanding, the QPs that it posted to
    /// are [shut down](QueuePair::shutdown), since a receive might never end otherwise.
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
        self.fault.clone().map_or(Ok(()), Err)?;
        let (qps, registrations, invariant) = Default::default();
        let mut scope = Scope { cq: self, outstanding: 0, qps, registrations, invariant };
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
    pub fn register(&mut self, pd: &ProtectionDomain, bytes: &'env [u8]) -> Result<Slice<'env>> {
        self.borrow(pd, bytes.into(), ibv_access_flags::empty()).map(Slice::new)
    }

    /// As [`register`](Self::register), for the device to write too.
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
    ) -> Result<Span> {
        // SAFETY: the memory is borrowed for longer than the scope lives, mutably if it is writable.
        let made = unsafe { Registration::new(pd, bytes, access) };
        Ok(Span::new(
            bytes,
            self.registrations.push_mut(made.map_err(Error::of("register memory"))?),
        ))
    }

    /// Posts a request to a QP whose sends complete on this CQ. It is always signalled.
    pub fn post<T: Service, D: Lent<'env>>(
        &mut self,
        qp: &mut QueuePair<T>,
        request: Request<T, D>,
    ) -> Result<(), Refused<D>> {
        if let Err(error) = self.admit("post", qp.core(), qp.core().send_cq()) {
            return Err(Refused::new(error, request.into_data()));
        }
        // SAFETY: the data outlives the scope, which does not end before the request has.
        unsafe { qp.sends().post(request, true) }.map(|()| self.outstanding += 1)
    }

    /// Posts a receive to a QP whose receives complete on this CQ. A datagram comes after a
    /// [header](crate::Ud::HEADER).
    pub fn receive<T: Receives, D: Lent<'env> + Sink>(
        &mut self,
        qp: &mut QueuePair<T>,
        id: u64,
        into: D,
    ) -> Result<(), Refused<D>> {
        let admitted = self.admit("post receive", qp.core(), qp.core().receive_cq());
        match admitted.and_then(|()| qp.receives()) {
            // SAFETY: as in `post`.
            Ok(queue) => unsafe { queue.lend(id, into) }.map(|()| self.outstanding += 1),
            Err(error) => Err(Refused::new(error, into)),
        }
    }

    fn admit(
        &mut self,
        call: &'static str,
        qp: &Arc<Core>,
        cq: Option<&Arc<reader::Shared>>,
    ) -> Result<()> {
        self.cq.fault.clone().map_or(Ok(()), Err)?;
        if !cq.is_some_and(|cq| Arc::ptr_eq(cq, self.cq.shared())) {
            let elsewhere = WorkError::Invalid(&"the request would not complete on the scope's CQ");
            return Err(Error::new(call, elsewhere));
        }
        // From the end, since a loop mostly posts to one QP several times.
        if !self.qps.iter().rev().take(8).any(|known| Arc::ptr_eq(known, qp)) {
            self.qps.push(qp.clone());
        }
        Ok(())
    }

    /// Waits for the next of the scope's completions, or returns `None` if none is outstanding. The
    /// memory stays borrowed.
    pub fn wait(&mut self) -> Result<Option<Completion>> {
        while self.outstanding > 0 {
            if let Some(completion) = self.wait_timeout(PULSE)? {
                return Ok(Some(completion));
            }
            self.qps.first().map_or(Ok(()), |qp| qp.check_completing())?;
        }
        Ok(None)
    }

    /// As [`wait`](Self::wait), but also returns `None` once the time is up.
    pub fn wait_timeout(&mut self, time: Duration) -> Result<Option<Completion>> {
        let deadline = Instant::now().checked_add(time);
        while self.outstanding > 0 {
            match self.cq.wait_until(deadline, CompletionQueue::poll_device)? {
                Some(completion) if completion.is_lent() => {
                    self.outstanding -= 1;
                    return Ok(Some(completion));
                }
                Some(other) => self.cq.backlog.push_back(other),
                None => break,
            }
        }
        Ok(None)
    }

    /// Takes the memory back from requests that would go on.
    #[cold]
    fn cancel(&mut self) {
        let mut flush = || {
            // A device that has been removed refuses, and flushes by itself or not at all.
            let mut refusals = self.qps.iter().filter_map(|qp| qp.shutdown().err());
            refusals.find(|error| error.errno() != libc::EIO).map_or(Ok(()), Err)?;
            while self.wait()?.is_some() {}
            Ok(())
        };
        if let Err(error) = flush() {
            self.cq.fault = Some(error);
            self.qps.iter().for_each(|qp| qp.halt());
        }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if self.outstanding > 0 {
            self.cancel();
        }
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("outstanding", &self.outstanding).finish_non_exhaustive()
    }
}
