//! A connection's work, for either way of waiting.
//!
//! A future changes nothing before its last poll, which is what makes cancelling it safe.
//!
//! The two halves wait for their own CQ and for the link. Whichever reads the link's last event
//! flushes the QP, and that wakes the other. Nothing else would, so until the link is established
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
    Completion, CompletionChannel, CompletionQueue, Failure, ProtectionDomain, Rc, Refused,
    Request, Transport, data::Owned,
};

use super::{
    Message,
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
    watch: R::Watch,
    turn: R::Turn,
    channel: CompletionChannel,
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
        let Queues { sender, receiver, channels: [sent, received], message_size } = queues;
        let failed = Error::of("create queues");
        let pd = sender.qp.pd().clone();
        let sending = Half::new(sender, |sender| &mut sender.cq, sent).map_err(&failed)?;
        let receiving =
            Half::new(receiver, |receiver| &mut receiver.cq, received).map_err(&failed)?;
        let watch = R::watch(link.as_fd()).map_err(failed)?;
        let (handshake, failure) = Default::default();
        Ok(Self { watch, handshake, link, sending, receiving, pd, message_size, failure })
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

    pub fn post<D: Owned>(&self, request: Request<Rc, D>) -> Result<(), Refused<D>> {
        lock(&self.sending.queue).post(request)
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
        attempt: impl Fn(&mut Sender) -> Result<Option<T>>,
    ) -> Result<T> {
        self.wait(call, &self.sending, deadline, |sender| {
            self.reap(sender);
            attempt(sender)
        })
        .await
    }

    /// Repeats `attempt`, which polls the half's CQ, until it has a result.
    async fn wait<Q, T>(
        &self,
        call: &'static str,
        half: &Half<R, Q>,
        deadline: Deadline,
        attempt: impl Fn(&mut Q) -> Result<Option<T>>,
    ) -> Result<T> {
        self.established(call, deadline).await?;
        let _turn = R::take(&half.turn, deadline).await.map_err(Error::of(call))?;
        let mut start = None;
        loop {
            if let Some(outcome) = attempt(&mut lock(&half.queue))? {
                return Ok(outcome);
            }
            if start.get_or_insert_with(Instant::now).elapsed() < R::SPIN {
                continue;
            }
            let armed = half.arm();
            self.process_events()?;
            // What has arrived before the arming raises no event.
            if let Some(outcome) = attempt(&mut lock(&half.queue))? {
                return Ok(outcome);
            }
            armed?;
            let (cq, link) =
                ((half.channel.as_fd(), &half.watch), (self.link.as_fd(), &self.watch));
            R::readable(cq, Some(link), deadline).await.map_err(Error::of(call))?;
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
    fn new(
        queue: Q,
        cq: fn(&mut Q) -> &mut CompletionQueue,
        channel: CompletionChannel,
    ) -> ibvrs_core::Result<Self> {
        let (watch, turn) = (R::watch(channel.as_fd())?, R::Turn::default());
        Ok(Self { watch, turn, channel, queue: Mutex::new(queue), cq })
    }

    /// Makes the channel readable at the next completion, and not before.
    fn arm(&self) -> libibverbs_rs::Result<()> {
        while self.channel.try_next_event()?.is_some() {}
        (self.cq)(&mut lock(&self.queue)).arm()
    }
}
