//! A future for each request.

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use ibvrs_core::lock;

use super::{Dispatcher, dispatcher::Awaited};
use crate::{
    Completion, Error, Failure, QueuePair, Request, Result, data::Owned, service::Service,
};

/// A QP that tasks share, each awaiting its own requests. A [`Dispatcher`] makes one, and has an example.
/// Clones share the QP, which is dropped with the last.
pub struct AsyncQueuePair<T>(Arc<Shared<T>>);

struct Shared<T> {
    qp: Mutex<QueuePair<T>>,
    /// Has requests take the queue's room in the order in which they came.
    turn: tokio::sync::Mutex<()>,
    dispatcher: Dispatcher,
}

impl<T: Service> AsyncQueuePair<T> {
    pub(super) fn new(qp: QueuePair<T>, dispatcher: Dispatcher) -> Self {
        Self(Arc::new(Shared { qp: qp.into(), turn: Default::default(), dispatcher }))
    }

    /// Waits for room in the send queue, posts the request, and waits for its completion. It is always
    /// signalled. Nothing is posted until the future is first polled.
    ///
    /// It fails if the request is refused or fails, and the request's buffer is then dropped. If it is
    /// cancelled, a request that has been posted goes on, and its buffer is dropped when it has finished.
    ///
    /// On siw, a request that is posted just as the peer leaves may never finish. So wait for the end of the
    /// link beside it.
    #[doc(alias = "ibv_post_send")]
    pub async fn post<D: Owned>(&self, request: Request<T, D>) -> Result<Completion> {
        let id = request.get_id();
        let ticket = {
            let _turn = self.0.turn.lock().await;
            let mut request = Some(request);
            poll_fn(|task| self.poll_post(&mut request, task.waker())).await?
        };
        let completion = poll_fn(|task| ticket.poll(task)).await?.with_id(id);
        completion.check().map(|()| completion)
    }

    fn poll_post<D: Owned>(
        &self,
        request: &mut Option<Request<T, D>>,
        waker: &Waker,
    ) -> Poll<Result<Ticket<'_>>> {
        let (mut qp, dispatcher) = (self.lock(), &self.0.dispatcher);
        // Room is made before the state is locked for the completion, so it is either seen here or told.
        let mut state = dispatcher.state();
        if let Some(failure) = &state.failure {
            return Poll::Ready(Err(failure.clone()));
        } else if qp.shared.is_shut_down.load(Relaxed) {
            // siw would never flush it.
            return Poll::Ready(Err(Error::new("post", Failure::Flushed)));
        } else if !qp.sends().has_room::<T>() {
            state.full.insert(qp.number(), waker.clone());
            return Poll::Pending;
        }
        state.last_ticket += 1;
        let number = state.last_ticket;
        state.requests.insert(number, Awaited::Pending(waker.clone()));
        drop(state);
        let (ticket, request) = (Ticket { number, dispatcher }, request.take().expect("one post"));
        let posted = qp.sends().post_for_future(request.id(number));
        drop(qp);
        Poll::Ready(posted.map(|()| ticket).map_err(Into::into))
    }

    /// The QP itself, such as to post a receive or to shut it down. Other tasks' posts block their threads
    /// meanwhile. What is posted here comes back from [`Dispatcher::next`]. Unsignalled raw requests do not, so a
    /// future that waits for room does not hear of their end.
    pub fn lock(&self) -> MutexGuard<'_, QueuePair<T>> {
        lock(&self.0.qp)
    }
}

/// A claim to a request's completion.
struct Ticket<'a> {
    number: u64,
    dispatcher: &'a Dispatcher,
}

impl Ticket<'_> {
    fn poll(&self, task: &Context<'_>) -> Poll<Result<Completion>> {
        let mut state = self.dispatcher.state();
        if let Some(Awaited::Done(completion)) = state.requests.remove(&self.number) {
            return Poll::Ready(Ok(completion));
        } else if let Some(failure) = &state.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        state.requests.insert(self.number, Awaited::Pending(task.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let unwanted = self.dispatcher.state().requests.remove(&self.number);
        drop(unwanted);
    }
}

impl<T> Drop for Shared<T> {
    /// A request that was cancelled while it waited for room has left its waker.
    fn drop(&mut self) {
        let number = lock(&self.qp).shared.number;
        let stale = self.dispatcher.state().full.remove(&number);
        drop(stale);
    }
}

impl<T> Clone for AsyncQueuePair<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for AsyncQueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncQueuePair").field(&self.0.qp).finish()
    }
}
