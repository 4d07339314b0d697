//! Waiting with tokio.

use std::{os::fd::AsFd, time::Duration};

use ibvrs_core::{Result, readiness::Watch};
use tokio::{
    sync::{Mutex, Notify},
    time::timeout,
};

use crate::runtime::{Deadline, Runtime, Source};

pub(crate) struct Tokio;

impl Runtime for Tokio {
    type Watch = Watch;
    type Turn = Mutex<()>;
    type Crowd = Notify;

    const SPIN: Duration = Duration::ZERO;

    fn watch(owner: impl AsFd + Send + Sync + 'static) -> Result<Self::Watch> {
        Watch::new(owner)
    }

    async fn readable(
        first: Source<'_, Self>,
        second: Option<Source<'_, Self>>,
        deadline: Deadline,
    ) -> Result<()> {
        let either = async {
            tokio::select! {
                woken = first.1.changed() => woken,
                woken = second.unwrap_or(first).1.changed() => woken,
            }
        };
        until(deadline, either).await?
    }

    /// The lock also makes a task yield now and then, though it never has to wait.
    async fn take(turn: &Self::Turn, deadline: Deadline) -> Result<impl Sized> {
        until(deadline, turn.lock()).await
    }

    /// Every caller listens, since the program may keep any one's future without polling it.
    async fn wait_among<T>(
        crowd: &Self::Crowd,
        is_due: impl Fn() -> bool,
        listen: impl Future<Output = Result<T>>,
        _: Deadline,
    ) -> Result<Option<T>> {
        let told = crowd.notified();
        if is_due() {
            return Ok(None);
        }
        tokio::select! {
            biased;
            () = told => Ok(None),
            heard = listen => heard.map(Some).inspect(|_| crowd.notify_waiters()),
        }
    }
}

async fn until<T>(deadline: Deadline, wait: impl Future<Output = T>) -> Result<T> {
    match deadline.left() {
        Some(left) => timeout(left, wait).await.map_err(|_| deadline.missed()),
        None => Ok(wait.await),
    }
}
