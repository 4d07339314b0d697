//! A connection's work, for either way of waiting.
//!
//! A future changes nothing before its last poll, which is what makes cancelling it safe.
//!
//! Callers wait for their half's CQ and for the link. Whichever reads the link's last event
//! flushes the QP, and that wakes the others. Nothing else would, so until the link is established
//! only one caller waits for it.
//!
//! Locks are taken in the order receiver, sender, link, and none is held while waiting.

use std::{
    net::SocketAddr,
    os::fd::AsFd,
    sync::{Mutex, OnceLock},
    time::Instant,
};

use ibvrs_core::{Errno, lock};
use libibverbs_rs::{
    Completion, CompletionQueue, Failure, ProtectionDomain, Rc, Refused, Request, Transport,
    data::Owned,
};

use super::{
    Message,
    alarm::{Alarm, Wakeups},
    queues::{Queues, Receiver, Sender},
};
use crate::{
    Error, Link, Options, Result, Route,
    addresses::Attempts,
    id::removed,
    link::Stage,
    runtime::{Deadline, Runtime},
};

pub(crate) struct Engine<R: Runtime> {
    watch: R::Watch,
    alarm: Alarm<R>,
    handshake: R::Turn,
    /// Before the queues, so that dropping tells the peer first.
    pub link: Link,
    sending: Half<R, Sender>,
    receiving: Half<R, Receiver>,
    pub pd: ProtectionDomain,
    message_size: u32,
    /// Why it has ended, if neither end meant it to.
    failure: OnceLock<Error>,
}

struct Half<R: Runtime, Q> {
    turn: R::Turn,
    /// When its CQ was last armed.
    armed: Mutex<Option<Wakeups>>,
    queue: Mutex<Q>,
    cq: fn(&mut Q) -> &mut CompletionQueue,
}

impl<R: Runtime> Engine<R> {
    pub async fn connect(
        attempts: Attempts,
        private_data: &[u8],
        options: &Options,
    ) -> Result<Self> {
        let deadline = options.deadline();
        let attempt = async |address: SocketAddr| {
            let route = Route::find::<R>(address, options, deadline).await?;
            let queues = Queues::new(route.context(), options)?;
            let link = route.request::<R>(&queues.sender.qp, private_data, deadline).await?;
            Self::new(link, queues)
        };
        attempts.first(attempt).await
    }

    pub fn new(link: Link, queues: Queues) -> Result<Self> {
        let Queues { sender, receiver, channel, message_size } = queues;
        let (pd, failed) = (sender.qp.pd().clone(), Error::of("create queues"));
        let sending = Half::new(sender, |sender| &mut sender.cq);
        let receiving = Half::new(receiver, |receiver| &mut receiver.cq);
        let alarm = Alarm::new(channel).map_err(&failed)?;
        let watch = link.id.watch::<R>().map_err(failed)?;
        let (handshake, failure) = Default::default();
        Ok(Self { watch, alarm, handshake, link, sending, receiving, pd, message_size, failure })
    }

    pub async fn recv(&self, deadline: Deadline) -> Result<Option<Message<'_>>> {
        const CALL: &str = "receive";
        self.wait(CALL, &self.receiving, deadline, |receiver| {
            // Asked first: what arrived before the end is in the CQ by then.
            let is_over = self.link.is_over();
            match receiver.take() {
                Ok(Some((buffer, immediate))) => {
                    return Ok(Some(Some(Message::new(buffer, immediate, &self.receiving.queue))));
                }
                Ok(None) if is_over => self.reap(&mut lock(&self.sending.queue)),
                Ok(None) if receiver.posted > 0 => return Ok(None),
                Ok(None) => {
                    let cause = "every receive is occupied by a message that has not been dropped";
                    return Err(Error::of(CALL)(ibvrs_core::Error::new(Errno::ENOBUFS, cause)));
                }
                Err(error) => {
                    // If this is only a flush, a request may have the cause.
                    if error.failure() == Some(Failure::Flushed) {
                        self.reap(&mut lock(&self.sending.queue));
                    }
                    self.fail(error);
                }
            }
            self.check(CALL).map(|()| Some(None))
        })
        .await
    }

    pub async fn send(&self, message: &[u8], deadline: Deadline) -> Result<()> {
        const CALL: &str = "send";
        let (length, most) = (message.len(), self.message_size);
        if length > most as usize {
            let cause = format!("the message has {length} bytes, but message_size is {most}");
            return Err(Error::of(CALL)(ibvrs_core::Error::invalid(cause)));
        }
        self.with_sender(CALL, deadline, |sender| {
            if self.link.is_over() {
                return Err(self.broken(CALL, "the connection has ended"));
            }
            if !sender.has_room() {
                return Ok(None);
            }
            let refused = sender.send(message).err();
            refused.map_or(Ok(Some(())), |error| {
                // On iWARP the QP stops before the link has heard why.
                self.process_events()?;
                Err(match self.link.is_over() || self.is_iwarp() {
                    true => self.broken(CALL, "the connection has ended"),
                    false => error.into(),
                })
            })
        })
        .await
    }

    pub fn post<D: Owned>(&self, request: Request<Rc, D>) -> Result<(), Refused<D::Returned>> {
        let mut sender = lock(&self.sending.queue);
        // Requests that were cancelled may have finished since, with nobody waiting.
        if !sender.has_room_to_post() {
            self.reap(&mut sender);
        }
        sender.post(request)
    }

    /// Unlike the others, this future changes something before its last poll.
    pub async fn execute<D: Owned>(
        &self,
        request: Request<Rc, D>,
        deadline: Deadline,
    ) -> Result<Completion> {
        const CALL: &str = "execute";
        let mut request = Some(request);
        let post = |sender: &mut Sender| match request.take_if(|_| sender.has_room_for_request()) {
            _ if self.link.is_over() => Err(self.broken(CALL, "the connection has ended")),
            Some(request) => Ok(Some(sender.post_claimed(request)?)),
            None => Ok(None),
        };
        let claim = Claim(&self.sending.queue, self.with_sender(CALL, deadline, post).await?);
        // Without the turn, which another may have for as long as the peer has no receive.
        let finished = self.attempt(CALL, &self.sending, deadline, |sender| {
            self.reap(sender);
            sender
                .redeem(claim.1)
                .map_or_else(|| self.check_device(CALL).map(|()| None), |it| Ok(Some(it)))
        });
        let completion = finished.await?;
        completion.check()?;
        Ok(completion)
    }

    pub async fn next_completion(&self, deadline: Deadline) -> Result<Option<Completion>> {
        const CALL: &str = "wait for completion";
        self.with_sender(CALL, deadline, |sender| match sender.finished.pop_front() {
            None if sender.has_requests() => self.check_device(CALL).map(|()| None),
            next => Ok(Some(next)),
        })
        .await
    }

    pub async fn flush(&self, deadline: Deadline) -> Result<()> {
        const CALL: &str = "flush";
        self.with_sender(CALL, deadline, |sender| match sender.lost {
            true => {
                Err(self.broken(CALL, "the connection ended before the peer had every message"))
            }
            false if sender.is_idle() => Ok(Some(())),
            false => self.check_device(CALL).map(|()| None),
        })
        .await
    }

    pub async fn shutdown(&self, deadline: Deadline) -> Result<()> {
        self.flush(deadline).await?;
        self.link.disconnect()
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.sending.queue).is_idle()
    }

    async fn with_sender<T>(
        &self,
        call: &'static str,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Sender) -> Result<Option<T>>,
    ) -> Result<T> {
        self.wait(call, &self.sending, deadline, |sender| {
            self.reap(sender);
            attempt(sender)
        })
        .await
    }

    /// Makes its attempts in the half's turn, so that callers are served in their order.
    async fn wait<Q, T>(
        &self,
        call: &'static str,
        half: &Half<R, Q>,
        deadline: Deadline,
        attempt: impl FnMut(&mut Q) -> Result<Option<T>>,
    ) -> Result<T> {
        self.established(call, deadline).await?;
        let _turn = R::take(&half.turn, deadline).await.map_err(Error::of(call))?;
        self.attempt(call, half, deadline, attempt).await
    }

    /// Repeats `attempt`, which polls the half's CQ, until it has a result.
    async fn attempt<Q, T>(
        &self,
        call: &'static str,
        half: &Half<R, Q>,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Q) -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut start, mut woken) = (None, Ok(()));
        loop {
            if let Some(outcome) = attempt(&mut lock(&half.queue))? {
                return Ok(outcome);
            }
            if start.get_or_insert_with(Instant::now).elapsed() < R::SPIN {
                continue;
            }
            let seen = self.alarm.wakeups();
            let armed = woken.and_then(|()| half.arm(seen));
            self.process_events()?;
            // What has arrived before the arming raises no event.
            if let Some(outcome) = attempt(&mut lock(&half.queue))? {
                return Ok(outcome);
            }
            armed?;
            let link = (self.link.as_fd(), &self.watch);
            woken = self.alarm.wait(seen, link, deadline).await.map_err(Error::of(call))?;
        }
    }

    /// Waits until the peer has confirmed the reply, or has given up.
    async fn established(&self, call: &'static str, deadline: Deadline) -> Result<()> {
        if self.link.stage() != Stage::Accepted {
            return Ok(());
        }
        let _turn = R::take(&self.handshake, deadline).await.map_err(Error::of(call))?;
        loop {
            self.process_events()?;
            if self.link.stage() != Stage::Accepted || self.link.is_over() {
                return Ok(());
            }
            let link = (self.link.as_fd(), &self.watch);
            R::readable(link, None, deadline).await.map_err(Error::of(call))?;
        }
    }

    /// Lets the link act on its events.
    fn process_events(&self) -> Result<()> {
        while self.link.try_next_event()?.is_some() {}
        Ok(())
    }

    fn reap(&self, sender: &mut Sender) {
        if let Err(error) = sender.reap() {
            self.fail(error);
        }
    }

    /// Ends the connection for a failed completion, or a failed CQ.
    fn fail(&self, error: libibverbs_rs::Error) {
        let _ = self.process_events();
        let aborted = |cause: String| {
            Error::of("connection failed")(ibvrs_core::Error::new(Errno::ECONNABORTED, cause))
        };
        let failure = match error.failure() {
            // The peer is gone. On iWARP a flush is the first sign of that.
            Some(Failure::RetryExceeded) => None,
            Some(Failure::Flushed) if self.link.is_over() || self.is_iwarp() => None,
            Some(Failure::LocalLength) => Some(aborted(format!(
                "a message is longer than the message_size of {}, or than the port allows",
                self.message_size
            ))),
            Some(Failure::Flushed) => Some(aborted("the device has stopped the QP".to_owned())),
            Some(_) => Some(aborted(error.to_string())),
            None => Some(error.into()),
        };
        if let Some(failure) = failure {
            self.failure.get_or_init(|| failure);
        }
        // There is nothing more to try if this fails too.
        let _ = self.link.disconnect();
    }

    fn is_iwarp(&self) -> bool {
        self.pd.context().device().transport() == Transport::Iwarp
    }

    /// A device that is gone may flush nothing, so nothing may wait for it.
    fn check_device(&self, call: &'static str) -> Result<()> {
        if self.link.stage() == Stage::Removed { Err(Error::of(call)(removed())) } else { Ok(()) }
    }

    fn check(&self, call: &'static str) -> Result<()> {
        self.check_device(call)?;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The connection's failure, or else `cause`.
    fn broken(&self, call: &'static str, cause: &'static str) -> Error {
        let ended = || Error::of(call)(ibvrs_core::Error::new(Errno::EPIPE, cause));
        self.check(call).err().unwrap_or_else(ended)
    }
}

impl<R: Runtime, Q> Half<R, Q> {
    fn new(queue: Q, cq: fn(&mut Q) -> &mut CompletionQueue) -> Self {
        Self { turn: R::Turn::default(), armed: Mutex::default(), queue: Mutex::new(queue), cq }
    }

    /// Has the next completion cause a wakeup after `seen`. Once for each wakeup is enough, and keeps events
    /// from piling up for a caller that never has to sleep.
    fn arm(&self, seen: Wakeups) -> libibverbs_rs::Result<()> {
        let mut armed = lock(&self.armed);
        if *armed != Some(seen) {
            (self.cq)(&mut lock(&self.queue)).arm()?;
            *armed = Some(seen);
        }
        Ok(())
    }
}

/// A request whose completion is for one caller, and else for nobody.
struct Claim<'a>(&'a Mutex<Sender>, u64);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let unwanted = lock(self.0).renounce(self.1);
        drop(unwanted);
    }
}
