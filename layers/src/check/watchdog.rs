//! The thread that notices hangs, in which the program may make no call at all.

use std::{sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{log, spawn};

use super::work::{Posted, Work};
use crate::{Context, Queue, board::QueueRecord, finding::Finding, process::Process, trace::Span};

const TICK: Duration = Duration::from_millis(250);
/// After so many ticks, waiting is a hang. A stopped process counts none.
pub const PATIENCE: u32 = 10;

pub fn start(process: &'static Process) {
    let mut context = Box::new(Context::stand_in(process));
    let watch = move || loop {
        sleep(TICK);
        let tick = process.tick.fetch_add(1, Relaxed) + 1;
        for (index, record) in process.board.live::<QueueRecord>().filter(|it| it.1.is_ready()) {
            context.number = record.context.get();
            let queue = Queue { context: &context, index, record };
            let findings =
                [queue.watch_sends(tick - PATIENCE), queue.watch_receives(tick - PATIENCE)];
            findings.into_iter().flatten().for_each(|finding| finding.found_later().explain());
        }
        context
            .unarmed_channel(tick - PATIENCE)
            .into_iter()
            .for_each(|it| it.found_later().explain());
    };
    if let Err(error) = spawn("ibvrs-watchdog", watch) {
        log::say(format_args!("hangs will not be noticed: {error}"));
    }
}

impl Queue<'_> {
    /// Looks at a send queue in which nothing has ended `since` that tick.
    fn watch_sends(self, since: u32) -> Option<Box<Finding>> {
        let pending = self.pending(false).lock();
        if pending.work.is_empty()
            || pending.moved_at > since
            || pending.is_stalled
            || self.record.state() != IBV_QPS_RTS
        {
            return None;
        }
        let old = || pending.work.iter().take_while(|it| it.tick <= since);
        let has_signalled = old().any(|it| it.is_signalled);
        // The requests before it may have been carried out, with nothing to show it.
        let awaited = old().position(|it| it.is_signalled).unwrap_or(usize::MAX);
        let (link, suspects) = (
            pending.link.clone(),
            Vec::from_iter(old().take(awaited.saturating_add(1)).map(Posted::copy)),
        );
        let is_explained = old().any(|it| it.is_reported);
        drop(pending);

        let cq = self.cq(false);
        let is_awaited =
            has_signalled && cq.is_some_and(|cq| cq.record.empty_at.get() > since + PATIENCE / 2);
        let finding = match (cq, suspects.last()?) {
            _ if is_explained => None,
            (Some(cq), _) if is_awaited && cq.record.was_oversubscribed.get() != 0 => cq.overrun(),
            (_, last) => {
                let posted = if is_awaited {
                    last
                } else {
                    suspects.iter().rfind(|it| it.message != 0).unwrap_or(last)
                };
                let stall = self
                    .stall(link, posted, is_awaited)
                    .map(|it| self.blame(it, posted, " has not completed for seconds"));
                let is_ignored = |cq: &crate::CompletionQueue<'_>| {
                    has_signalled && cq.record.touched_at.get() <= since
                };
                stall.or_else(|| self.overslept(cq.filter(is_ignored)?, since))
            }
        };
        self.pending(false).lock().is_stalled = finding.is_some() || is_explained;
        finding
    }

    /// Looks at a QP that has had a message waiting `since` that tick.
    fn watch_receives(self, since: u32) -> Option<Box<Finding>> {
        let cq = self
            .cq(true)
            .filter(|it| it.record.channel.get() != 0 || it.record.was_oversubscribed.get() != 0)?;
        let waiting = self.has_unpolled_message().then(|| self.record.received.value.get());
        let mut pending = self.pending(true).lock();
        if waiting.is_none() || pending.waiting.map(|it| it.0) != waiting {
            pending.waiting = waiting.map(|received| (received, since + PATIENCE));
        }
        pending.waiting.filter(|it| it.1 <= since)?;
        drop(pending);
        match cq.record.touched_at.get() <= since {
            true => self.overslept(cq, since),
            false => {
                let is_lost = cq.record.was_oversubscribed.get() != 0
                    && cq.record.empty_at.get() > since + PATIENCE / 2;
                is_lost.then(|| cq.overrun())?
            }
        }
    }

    fn overslept(self, cq: crate::CompletionQueue<'_>, since: u32) -> Option<Box<Finding>> {
        let finding = (cq.record.channel.get() != 0 && cq.record.is_reported.get() == 0)
            .then(|| cq.oversleeping(self, since))??;
        cq.record.is_reported.set(true);
        Some(finding)
    }
}

impl Posted {
    /// For looking at without its queue's lock.
    fn copy(&self) -> Self {
        let work = Work { sges: self.work.sges.clone(), ..self.work };
        Self { work, span: Span::NONE, inspection: self.inspection.clone(), ..*self }
    }
}
