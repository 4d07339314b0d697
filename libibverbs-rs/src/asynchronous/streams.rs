//! Completions and events, one after the other.

use std::{future::poll_fn, pin::pin, task::Poll};

use ibvrs_core::readiness::Watch;
use tokio::task::coop::consume_budget;

use crate::{Completion, CompletionQueue, Context, Error, Event, Refused, Result};

const REGISTER: &str = "register with tokio";
const WAIT: &str = "wait with tokio";

/// The completions of a CQ, on tokio. It needs the feature `tokio`.
///
/// Its futures hold nothing while they wait, so dropping one loses nothing. For a future for each request,
/// see [`Dispatcher`](crate::Dispatcher).
///
/// ```
/// use libibverbs_rs::{AsyncCompletions, Rc, Request};
/// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, cq) = (context.create_pd()?, context.create_cq(64)?);
/// # let mut qp = pd.create_qp::<Rc>(&cq)?;
/// # qp.connect(&qp.endpoint())?;
///
/// let mut completions = AsyncCompletions::new(cq)?;
/// qp.receive(0, pd.buffer(64)?)?;
/// qp.post(Request::send(b"hello").unsignalled())?;
/// assert_eq!(&completions.next().await?.into_buffer()?[..], b"hello");
/// # Ok::<(), std::io::Error>(())
/// # })?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct AsyncCompletions {
    watch: Watch,
    cq: CompletionQueue,
}

impl AsyncCompletions {
    /// Takes a CQ, whose channel must be its own.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O enabled.
    #[expect(clippy::result_large_err, reason = "success is as large")]
    pub fn new(cq: CompletionQueue) -> Result<Self, Refused<CompletionQueue>> {
        let watch = match cq.shares_channel() {
            true => Err(Error::invalid(REGISTER, "the CQ shares its channel")),
            false => Watch::new(cq.shared().channel.clone()).map_err(Error::of(REGISTER)),
        };
        match watch {
            Ok(watch) => Ok(Self { watch, cq }),
            Err(error) => Err(Refused::new(error, cq)),
        }
    }

    /// Waits for the next completion. It yields now and then even if there always is one.
    pub async fn next(&mut self) -> Result<Completion> {
        consume_budget().await;
        loop {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
            self.cq.arm()?;
            // What arrived before the arming raises no event.
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
            // A QP that has been dropped lets go of its buffers only when the CQ is polled.
            let mut dropped = pin!(self.cq.shared().retains_more.notified());
            let mut changed = pin!(self.watch.changed());
            let either = poll_fn(|task| match dropped.as_mut().poll(task) {
                Poll::Ready(()) => Poll::Ready(Ok(())),
                Poll::Pending => changed.as_mut().poll(task),
            });
            either.await.map_err(Error::of(WAIT))?;
        }
    }

    /// Takes the next completion, if there is one now.
    #[inline]
    pub fn try_next(&mut self) -> Result<Option<Completion>> {
        self.cq.poll()
    }

    /// The CQ, such as to make QPs on it.
    pub fn get_ref(&self) -> &CompletionQueue {
        &self.cq
    }

    /// Gives the CQ back.
    pub fn into_inner(self) -> CompletionQueue {
        self.cq
    }
}

/// The events of a device, on tokio. It needs the feature `tokio`. Each event goes to one reader.
#[derive(Debug)]
pub struct AsyncEvents {
    watch: Watch,
    context: Context,
}

impl AsyncEvents {
    /// Starts to read the events of `context`.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O enabled.
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            watch: Watch::of_duplicate(context).map_err(Error::of(REGISTER))?,
            context: context.clone(),
        })
    }

    /// Waits for the next event.
    pub async fn next(&mut self) -> Result<Event> {
        consume_budget().await;
        loop {
            if let Some(event) = self.context.try_next_event()? {
                return Ok(event);
            }
            self.watch.changed().await.map_err(Error::of(WAIT))?;
        }
    }
}
