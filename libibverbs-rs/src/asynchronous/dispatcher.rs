//! A task that polls a CQ for others.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    task::Waker,
};

use ibvrs_core::{Errno, lock};
use tokio::{sync::Notify, task::AbortHandle};

use super::{AsyncCompletions, AsyncQueuePair};
use crate::{
    Completion, CompletionQueue, Error, Operation, ProtectionDomain, QpBuilder, QueuePair, Refused,
    Result,
    cq::{self, FUTURE},
    service::Service,
};

/// A CQ that a tokio task polls, so that any number of tasks and QPs can share it. It needs the feature
/// `tokio`.
///
/// The completion of an [`AsyncQueuePair`]'s request goes to that request's future. All others, such as
/// receives, come from [`next`](Self::next). Clones share the task, which ends with the last of them and of
/// their QPs.
///
/// ```
/// use libibverbs_rs::{Access, Dispatcher, Rc, Request};
/// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, cq) = (context.create_pd()?, context.create_cq(64)?);
/// # let theirs = pd.register_shared(b"leftright", Access::READ)?;
/// # let (left, right) = (theirs.part(..4).remote().unwrap(), theirs.part(4..).remote().unwrap());
///
/// let dispatcher = Dispatcher::spawn(cq)?;
/// let qp = dispatcher.qp_builder::<Rc>(&pd).build()?;
/// # qp.connect(&qp.endpoint())?;
/// let qp = dispatcher.adopt(qp)?;
///
/// let (four, five) = (pd.buffer(4)?, pd.buffer(5)?);
/// let other = qp.clone();
/// let other = tokio::spawn(async move { other.post(Request::read(five, right)).await });
/// assert_eq!(&qp.post(Request::read(four, left)).await?.into_buffer()?[..], b"left");
/// assert_eq!(&other.await??.into_buffer()?[..], b"right");
/// # Ok::<(), std::io::Error>(())
/// # })?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Dispatcher(Arc<Running>);

struct Running {
    board: Arc<Board>,
    cq: Arc<cq::Shared>,
    task: AbortHandle,
}

/// What the task shares with those that wait. Nothing that runs the program's code, as dropping a buffer
/// can, is done while it is locked.
#[derive(Default)]
struct Board {
    state: Mutex<State>,
    /// For [`Dispatcher::next`].
    arrived: Notify,
}

#[derive(Default)]
pub(super) struct State {
    /// By the id that the device has in place of the request's own. None is used twice.
    pub requests: HashMap<u64, Awaited>,
    pub last_ticket: u64,
    /// By their numbers, the QPs for which a request waits for room.
    pub full: HashMap<u32, Waker>,
    unclaimed: VecDeque<Completion>,
    /// Why the task has ended.
    pub failure: Option<Error>,
}

pub(super) enum Awaited {
    Pending(Waker),
    Done(Completion),
}

impl Dispatcher {
    /// Takes a CQ, whose channel must be its own, and starts the task.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O enabled.
    #[expect(clippy::result_large_err, reason = "it gives the CQ back")]
    pub fn spawn(cq: CompletionQueue) -> Result<Self, Refused<CompletionQueue>> {
        let (shared, board) = (cq.shared().clone(), Arc::<Board>::default());
        let (completions, ending) = (AsyncCompletions::new(cq)?, Ending(board.clone()));
        let task = tokio::spawn(ending.run(completions)).abort_handle();
        Ok(Self(Arc::new(Running { board, cq: shared, task })))
    }

    /// Starts to describe a QP whose requests complete here.
    pub fn qp_builder<T: Service>(&self, pd: &ProtectionDomain) -> QpBuilder<T> {
        QpBuilder::new(pd, &self.0.cq)
    }

    /// Takes a QP whose sends complete here, for tasks to share.
    #[expect(clippy::result_large_err, reason = "it gives the QP back")]
    pub fn adopt<T: Service>(
        &self,
        qp: QueuePair<T>,
    ) -> Result<AsyncQueuePair<T>, Refused<QueuePair<T>>> {
        if !qp.shared().send_cq().is_some_and(|cq| Arc::ptr_eq(cq, &self.0.cq)) {
            let error =
                Error::invalid("adopt QP", "its sends do not complete on the dispatcher's CQ");
            return Err(Refused::new(error, qp));
        }
        Ok(AsyncQueuePair::new(qp, self.clone()))
    }

    /// Waits for the next completion that has no future. Each goes to one caller, in their order. They are
    /// kept until they are taken, with their buffers.
    ///
    /// If it is cancelled, none has been taken. An error is that of the CQ, and comes after its completions.
    pub async fn next(&self) -> Result<Completion> {
        tokio::task::coop::consume_budget().await;
        let board = &self.0.board;
        loop {
            let mut arrived = pin!(board.arrived.notified());
            arrived.as_mut().enable();
            if let Some(outcome) = board.take_unclaimed() {
                return outcome;
            }
            arrived.await;
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.board.state)
    }
}

impl Board {
    fn deliver(&self, completion: Completion) {
        let mut state = lock(&self.state);
        let is_receive =
            matches!(completion.operation(), Operation::Receive | Operation::WriteReceived);
        let has_room = (!is_receive && !state.full.is_empty())
            .then(|| state.full.remove(&completion.qp_number()));
        let (mut waiter, mut cancelled) = (None, None);
        if completion.waiter != FUTURE {
            state.unclaimed.push_back(completion);
            self.arrived.notify_one();
        } else if let Some(awaited) = state.requests.get_mut(&completion.id()) {
            waiter = std::mem::replace(awaited, Awaited::Done(completion)).into_waker();
        } else {
            cancelled = Some(completion);
        }
        drop(state);
        waiter.into_iter().chain(has_room.flatten()).for_each(Waker::wake);
        drop(cancelled);
    }

    fn take_unclaimed(&self) -> Option<Result<Completion>> {
        let mut state = lock(&self.state);
        let next = state.unclaimed.pop_front();
        // A caller that was woken for one may have taken another first, and then been dropped.
        if !state.unclaimed.is_empty() {
            self.arrived.notify_one();
        }
        next.map(Ok).or_else(|| state.failure.clone().map(Err))
    }

    fn fail(&self, error: Error) {
        let mut state = lock(&self.state);
        state.failure.get_or_insert(error);
        let mut waiters = Vec::from_iter(state.full.drain().map(|(_, waiter)| waiter));
        waiters.extend(state.requests.values().filter_map(|awaited| match awaited {
            Awaited::Pending(waiter) => Some(waiter.clone()),
            Awaited::Done(_) => None,
        }));
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
        self.arrived.notify_waiters();
    }
}

impl Awaited {
    fn into_waker(self) -> Option<Waker> {
        if let Self::Pending(waiter) = self { Some(waiter) } else { None }
    }
}

/// However the task ends, nothing goes on waiting for it.
struct Ending(Arc<Board>);

impl Ending {
    async fn run(self, mut completions: AsyncCompletions) {
        loop {
            match completions.next().await {
                Ok(completion) => self.0.deliver(completion),
                Err(error) => return self.0.fail(error),
            }
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        const WHY: &str = "the dispatcher's task has panicked, or its runtime has shut down";
        self.0.fail(Error::custom("wait with tokio", Errno::ECANCELED as i32, WHY));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dispatcher").field(&self.0.cq.id).finish()
    }
}
