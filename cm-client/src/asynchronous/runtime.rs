//! Waiting with tokio.

use std::{os::fd::BorrowedFd, time::Duration};

use ibvrs_core::{Result, readiness::Watch};
use tokio::{sync::Mutex, time::timeout};

use crate::runtime::{Deadline, Runtime, Source};

pub(crate) struct Tokio;

impl Runtime for Tokio {
    type Watch = Watch;
    type Turn = Mutex<()>;

    const SPIN: Duration = Duration::ZERO;

    fn watch(fd: BorrowedFd<'_>) -> Result<Self::Watch> {
        Watch::new(fd)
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
}

async fn until<T>(deadline: Deadline, wait: impl Future<Output = T>) -> Result<T> {
    match deadline.left() {
        Some(left) => timeout(left, wait).await.map_err(|_| deadline.missed()),
        None => Ok(wait.await),
    }
}
