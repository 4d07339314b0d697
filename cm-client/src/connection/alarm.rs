//! Any number of callers, waiting on a connection's two descriptors.
//!
//! Both CQs have one channel, so whoever reads an event may take another's. It then counts a wakeup,
//! at which all the others look again.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use libibverbs_rs::CompletionChannel;

use crate::runtime::{Deadline, Runtime, Source};

pub(super) struct Alarm<R: Runtime> {
    watch: R::Watch,
    channel: CompletionChannel,
    crowd: R::Crowd,
    wakeups: AtomicU64,
}

/// How many wakeups there had been when a caller was about to look.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Wakeups(u64);

impl<R: Runtime> Alarm<R> {
    pub fn new(channel: CompletionChannel) -> ibvrs_core::Result<Self> {
        let (crowd, wakeups) = Default::default();
        Ok(Self { watch: R::watch(channel.clone())?, channel, crowd, wakeups })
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
        let listen = async {
            R::readable((self.channel.as_fd(), &self.watch), Some(link), deadline).await?;
            let read = self.read_events();
            self.wakeups.fetch_add(1, SeqCst);
            Ok(read)
        };
        let read = R::wait_among(&self.crowd, || self.wakeups() != seen, listen, deadline).await?;
        Ok(read.unwrap_or(Ok(())))
    }

    fn read_events(&self) -> libibverbs_rs::Result<()> {
        while self.channel.try_next_event()?.is_some() {}
        Ok(())
    }
}
