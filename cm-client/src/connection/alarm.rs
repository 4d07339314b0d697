//! Any number of callers, waiting on a connection's two descriptors.
//!
//! Both CQs have one channel, so whoever reads an event may take another's. One caller, the sleeper, waits for
//! the descriptors and alone reads the channel. It then counts a wakeup, at which all the others look again.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use libibverbs_rs::CompletionChannel;

use crate::runtime::{Deadline, Runtime, Source};

pub(super) struct Alarm<R: Runtime> {
    watch: R::Watch,
    channel: CompletionChannel,
    bell: R::Bell,
    has_sleeper: AtomicBool,
    wakeups: AtomicU64,
}

/// How many wakeups there had been when a caller was about to look.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Wakeups(u64);

impl<R: Runtime> Alarm<R> {
    pub fn new(channel: CompletionChannel) -> ibvrs_core::Result<Self> {
        let (bell, has_sleeper, wakeups) = Default::default();
        Ok(Self { watch: R::watch(channel.clone())?, channel, bell, has_sleeper, wakeups })
    }

    pub fn wakeups(&self) -> Wakeups {
        Wakeups(self.wakeups.load(SeqCst))
    }

    /// Waits for a wakeup after `seen`. The inner error is that of reading the channel.
    pub async fn wait(
        &self,
        seen: Wakeups,
        link: Source<'_, R>,
        deadline: Deadline,
    ) -> ibvrs_core::Result<libibverbs_rs::Result<()>> {
        let is_due = || self.wakeups() != seen;
        while !is_due() {
            if self.has_sleeper.swap(true, SeqCst) {
                R::park(&self.bell, || is_due() || !self.has_sleeper.load(SeqCst), deadline)
                    .await?;
                continue;
            }
            let _sleeper = Sleeper(self);
            if !is_due() {
                R::readable((self.channel.as_fd(), &self.watch), Some(link), deadline).await?;
                let read = self.read_events();
                self.wakeups.fetch_add(1, SeqCst);
                return Ok(read);
            }
        }
        Ok(Ok(()))
    }

    fn read_events(&self) -> libibverbs_rs::Result<()> {
        while self.channel.try_next_event()?.is_some() {}
        Ok(())
    }
}

/// However the sleeper leaves, another can take its place.
struct Sleeper<'a, R: Runtime>(&'a Alarm<R>);

impl<R: Runtime> Drop for Sleeper<'_, R> {
    fn drop(&mut self) {
        self.0.has_sleeper.store(false, SeqCst);
        R::ring(&self.0.bell);
    }
}
