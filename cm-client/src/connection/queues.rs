//! A connection's QP, as two halves that never wait.

use std::collections::{HashMap, VecDeque};

use ibvrs_core::Errno;
use libibverbs_rs::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Context, CqOptions, QueuePair, Rc,
    ReceiveQueue, Refused, Request,
    data::{Owned, Source},
};

use crate::{Error, Options, Result};

/// The id of each message's request. Each other has its ticket in place of its own.
const MESSAGE: u64 = u64::MAX;

/// Each half has a CQ of its own, so that one thread can poll each.
pub(crate) struct Queues {
    pub sender: Sender,
    pub receiver: Receiver,
    /// Of both CQs, to wait for while they are unlocked.
    pub channel: CompletionChannel,
    pub message_size: u32,
}

impl Queues {
    /// Makes them with every receive posted.
    pub fn new(context: &Context, options: &Options) -> Result<Self> {
        let Options { send_depth, receive_depth, message_size, .. } = *options;
        // The send queue has room for as many requests as messages, so that posting never waits.
        let most = context.limits().queue_depth;
        let sizes = [
            ("send_depth", send_depth, most / 2),
            ("receive_depth", receive_depth, most),
            ("message_size", message_size, u32::MAX),
        ];
        if let Some((name, given, most)) = sizes.into_iter().find(|it| !(1..=it.2).contains(&it.1))
        {
            let cause = format!("{name} is {given}, but must be from 1 to {most}");
            return Err(Error::of("create queues")(ibvrs_core::Error::invalid(cause)));
        }
        let pd = options.pd.clone().map_or_else(|| context.create_pd(), Ok)?;
        let channel = context.create_channel()?;
        let sent = context.create_cq(CqOptions::new(2 * send_depth).channel(&channel))?;
        let received = context.create_cq(CqOptions::new(receive_depth).channel(&channel))?;
        let builder =
            pd.qp_builder::<Rc>(&sent).send_depth(2 * send_depth).path(options.path.clone());
        let mut qp = builder.receive_cq(&received).receive_depth(receive_depth).build()?;

        let queue = qp.split_receives().expect("a new QP has its receive queue");
        let mut receiver = Receiver { queue, cq: received, posted: 0 };
        let buffers = pd.pool(receive_depth as usize, message_size)?;
        std::iter::from_fn(|| buffers.take()).try_for_each(|buffer| receiver.offer(buffer))?;

        let depth = send_depth as usize;
        let (pool, finished) = (pd.pool(depth, message_size)?, VecDeque::with_capacity(depth));
        let spare = Vec::from_iter((0..depth).map_while(|_| pool.take()));
        let sender = Sender {
            qp,
            cq: sent,
            spare,
            depth,
            messages: 0,
            requests: HashMap::with_capacity(2 * depth),
            last_ticket: 0,
            unclaimed: 0,
            finished,
            claims: HashMap::new(),
            lost: false,
        };
        Ok(Self { sender, receiver, channel, message_size })
    }
}

/// Messages and requests, from their posting to their completion.
pub(crate) struct Sender {
    pub qp: QueuePair<Rc>,
    pub cq: CompletionQueue,
    /// The buffers that no message has. Each is sent only as far as it has been overwritten, so they
    /// need not be cleared as a pool's are.
    spare: Vec<Buffer>,
    depth: usize,
    /// How many the device has.
    messages: usize,
    /// Those that it has, by their tickets.
    requests: HashMap<u64, Posted>,
    last_ticket: u64,
    /// How many of them are for `finished`.
    unclaimed: usize,
    /// The completions of requests, until the application takes them.
    pub finished: VecDeque<Completion>,
    /// By their tickets, the requests that a caller waits for, and their completions once those have come.
    claims: HashMap<u64, Option<Completion>>,
    /// A message has failed.
    pub lost: bool,
}

struct Posted {
    id: u64,
    is_claimed: bool,
}

impl Sender {
    pub fn has_room(&self) -> bool {
        self.messages < self.depth
    }

    pub fn has_room_for_request(&self) -> bool {
        self.requests.len() < self.depth
    }

    pub fn has_room_to_post(&self) -> bool {
        self.requests.len() + self.finished.len() < self.depth
    }

    /// Whether any is to come to `finished`.
    pub fn has_requests(&self) -> bool {
        self.unclaimed > 0
    }

    pub fn is_idle(&self) -> bool {
        self.messages == 0 && self.requests.is_empty()
    }

    /// The caller has seen to it that there is room, and that the message fits.
    pub fn send(&mut self, message: &[u8]) -> libibverbs_rs::Result<()> {
        if message.len() <= self.qp.max_inline() as usize {
            self.qp.post(Request::send(message).id(MESSAGE))?;
        } else {
            let mut buffer = self.spare.pop().expect("a buffer for each message");
            buffer.assign(message);
            if let Err(refused) = self.qp.post(Request::send(buffer).id(MESSAGE)) {
                let (error, buffer) = refused.into_parts();
                self.spare.push(buffer);
                return Err(error);
            }
        }
        self.messages += 1;
        Ok(())
    }

    pub fn post<D: Owned>(&mut self, request: Request<Rc, D>) -> Result<(), Refused<D::Returned>> {
        let refuse = |errno: Errno, reason: &str, request: Request<Rc, D>| {
            let error = libibverbs_rs::Error::custom("post", errno as i32, reason);
            Err(Refused::new(error, Source::returned(request.into_data())))
        };
        if request.get_id() == MESSAGE {
            return refuse(Errno::EINVAL, "the id u64::MAX is that of messages", request);
        }
        if !self.has_room_to_post() {
            let reason = format!("the completions of {} requests have yet to be taken", self.depth);
            return refuse(Errno::EAGAIN, &reason, request);
        }
        self.enter(request, false).map(|_| self.unclaimed += 1)
    }

    /// Posts a request for which there is room, and returns the ticket by which to [redeem](Self::redeem) it.
    pub fn post_claimed<D: Owned>(
        &mut self,
        request: Request<Rc, D>,
    ) -> libibverbs_rs::Result<u64> {
        let ticket = self.enter(request, true)?;
        self.claims.insert(ticket, None);
        Ok(ticket)
    }

    fn enter<D: Owned>(
        &mut self,
        request: Request<Rc, D>,
        is_claimed: bool,
    ) -> Result<u64, Refused<D::Returned>> {
        let (ticket, id) = (self.last_ticket + 1, request.get_id());
        self.qp.post(request.signalled().id(ticket))?;
        self.requests.insert(ticket, Posted { id, is_claimed });
        self.last_ticket = ticket;
        Ok(ticket)
    }

    pub fn redeem(&mut self, ticket: u64) -> Option<Completion> {
        self.claims.get_mut(&ticket)?.take()
    }

    /// Ends a claim. If the request has yet to finish, its completion is dropped then.
    pub fn renounce(&mut self, ticket: u64) -> Option<Completion> {
        self.claims.remove(&ticket).flatten()
    }

    /// Takes all completions, and returns the first failure among them.
    pub fn reap(&mut self) -> libibverbs_rs::Result<()> {
        let mut outcome = Ok(());
        while let Some(mut completion) = self.cq.poll()? {
            outcome = outcome.and(completion.check());
            if completion.id() == MESSAGE {
                self.messages -= 1;
                self.spare.extend(completion.take_buffer());
                self.lost |= completion.failure().is_some();
            } else if let Some((ticket, posted)) = self.requests.remove_entry(&completion.id()) {
                let completion = completion.with_id(posted.id);
                if !posted.is_claimed {
                    self.unclaimed -= 1;
                    self.finished.push_back(completion);
                } else if let Some(claim) = self.claims.get_mut(&ticket) {
                    *claim = Some(completion);
                }
            }
        }
        outcome
    }
}

/// Receives, from their posting to their completion.
pub(crate) struct Receiver {
    queue: ReceiveQueue<Rc>,
    pub cq: CompletionQueue,
    pub posted: u32,
}

impl Receiver {
    pub fn offer(&mut self, buffer: Buffer) -> libibverbs_rs::Result<()> {
        self.queue.receive(0, buffer)?;
        self.posted += 1;
        Ok(())
    }

    /// The next message, with its immediate data.
    pub fn take(&mut self) -> libibverbs_rs::Result<Option<(Buffer, Option<u32>)>> {
        let Some(completion) = self.cq.poll()? else { return Ok(None) };
        self.posted -= 1;
        let immediate = completion.immediate();
        Ok(Some((completion.into_buffer()?, immediate)))
    }
}
