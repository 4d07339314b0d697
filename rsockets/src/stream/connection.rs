//! A stream's data path: its queues and buffers, and what it does with each completion.

use std::mem::MaybeUninit;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, log};
use nix::sys::epoll::EpollFlags;
use zerocopy::IntoBytes;

use super::{
    flow::{Grant, Inbound, Outbound},
    mappings::Mappings,
    sender::{RESERVE, Sender},
    wire::{ConnData, Mapping, Message, ProtocolError, SLOTS, Target},
};
use crate::{
    buffer::{Buffer, Gather, Scatter},
    monitor::CqNotifier,
    options::Options,
    readiness::Readiness,
    verbs::{DataPath, Queues},
};

const MIN_DEPTH: u32 = 16;
/// Receives beyond the credits, for the messages that need none.
const SPARE_RECEIVES: u32 = 16;
/// Marks the id of a receive, whose other bits are its index.
const RECEIVE: u64 = 1 << 63;
/// A long send starts with a short request, so that the device works while the rest is copied.
const FIRST_REQUEST: usize = 16 << 10;
const LONGEST_REQUEST: usize = 64 << 10;
const BIG_ENDIAN: bool = cfg!(target_endian = "big");

/// Where things are in the memory that the peer writes to. The slots come first, then the table.
#[derive(Clone, Copy)]
struct Layout {
    /// A word for each receive, on iWARP.
    words: usize,
    ring: usize,
}

pub struct Connection<D: DataPath> {
    pub notifier: CqNotifier<D::Queues>,
    pub mappings: Mappings<D>,
    pub peer: ConnData,
    own: ConnData,
    sender: Sender<D>,
    outbound: Outbound,
    inbound: Inbound,
    /// The peer's slot that this end fills next.
    peer_slot: u32,
    memory: Buffer<D>,
    layout: Layout,
    receives: u32,
    iwarp: bool,
    is_kernels: bool,
    /// It [has accepted](Self::accept) on iWARP, and neither end has sent anything yet.
    holds_back: bool,
    /// More data may come.
    reads: bool,
    /// The application has not shut down sending.
    writes: bool,
    /// An end to announce, once the queue has room.
    pending_shutdown: Option<Message>,
    /// The peer has closed or is gone, so nothing more is posted.
    over: bool,
    /// Why, if that was not orderly.
    pub failure: Option<Error>,
    /// As in [`Readiness`].
    arrivals: u64,
    stalls: u64,
}

impl<D: DataPath> Connection<D> {
    /// Makes the queues and buffers, and updates `options` to their real sizes.
    pub fn new(device: &D, options: &mut Options) -> Result<Self> {
        let (iwarp, deepest) = (device.attributes().is_iwarp(), device.attributes().max_qp_wr);
        options.send_depth = options.send_depth.min(deepest.saturating_sub(RESERVE)).max(MIN_DEPTH);
        options.receive_depth =
            options.receive_depth.min(deepest.saturating_sub(SPARE_RECEIVES)).max(MIN_DEPTH);
        let (sends, receives) =
            (options.send_depth + RESERVE, options.receive_depth + SPARE_RECEIVES);
        let mut cap = ibv_qp_cap {
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: options.inline,
        };
        let notifier = CqNotifier::new(device.create_queues(IBV_QPT_RC, &mut cap)?);
        options.inline = cap.max_inline_data;

        let words = table_entry(options.mappings.entries());
        let layout = Layout { words, ring: (words + 4 * receives as usize).next_multiple_of(64) };
        let size = layout.ring + options.receive_buffer as usize;
        let memory = Buffer::new(device, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)?;
        let inbound = Inbound::new(options.receive_buffer, options.receive_depth as u16);
        let own = ConnData {
            big_endian: BIG_ENDIAN,
            credits: options.receive_depth as u16,
            slots: target(&memory, 0, SLOTS as u32),
            table: options.mappings,
            first: target(&memory, layout.ring, inbound.half_size()),
        };
        Ok(Self {
            sender: Sender::new(
                device,
                notifier.queues.clone(),
                sends,
                options.send_buffer,
                options.inline,
            )?,
            notifier,
            mappings: Mappings::new(),
            peer: ConnData::default(),
            own,
            outbound: Outbound::default(),
            inbound,
            peer_slot: 1,
            memory,
            layout,
            receives,
            iwarp,
            is_kernels: device.attributes().is_kernels,
            holds_back: false,
            reads: true,
            writes: true,
            pending_shutdown: None,
            over: false,
            failure: None,
            arrivals: 0,
            stalls: 0,
        })
    }

    /// Posts the receives, for which the QP must be in INIT, and returns what to tell the peer.
    pub fn open(&mut self) -> Result<ConnData> {
        (0..self.receives).try_for_each(|index| self.post_receive(index)).map(|()| self.own)
    }

    pub fn set_peer(&mut self, peer: ConnData) {
        (self.outbound, self.peer) = (Outbound::new(&peer), peer);
    }

    /// siw fails a connection if data arrives together with the reply. So on iWARP, the end that accepts offers
    /// the rest of its ring only once there is other traffic.
    pub fn accept(&mut self, peer: ConnData) {
        self.set_peer(peer);
        self.holds_back = self.iwarp;
    }

    fn word(&self, index: u32) -> usize {
        self.layout.words + 4 * index as usize
    }

    fn post_receive(&self, index: u32) -> Result<()> {
        let into = self.memory.sge(self.word(index), if self.iwarp { 4 } else { 0 });
        self.notifier.queues.receive(RECEIVE | u64::from(index), into)
    }

    /// Deals with the completions that have arrived, and sends what is due.
    pub fn progress(&mut self) {
        let mut room = [MaybeUninit::uninit(); 16];
        while !self.over {
            match self.notifier.queues.poll(&mut room) {
                Ok(completions) => {
                    completions.iter().for_each(|completion| self.complete(completion));
                    if completions.len() < 16 {
                        break;
                    }
                }
                Err(error) => self.fail(error),
            }
        }
        self.send_control_messages();
    }

    fn complete(&mut self, completion: &ibv_wc) {
        match (completion.status, completion.wr_id) {
            _ if self.over => {}
            (IBV_WC_SUCCESS, id) if id & RECEIVE == 0 => self.sender.complete(id),
            (IBV_WC_SUCCESS, id) => match self.receive_message(completion, id as u32) {
                Ok(()) => {
                    self.post_receive(id as u32).unwrap_or_else(|error| _ = self.refused(&error))
                }
                Err(fault) => self.fail(Error::new(
                    Errno::EPROTO,
                    format!("the peer broke the protocol: {fault}"),
                )),
            },
            // The receives are flushed last of all, so all data has been seen by then.
            (IBV_WC_WR_FLUSH_ERR, id) if id & RECEIVE != 0 => self.end(),
            (IBV_WC_WR_FLUSH_ERR, _) => {}
            (status, id) => {
                let errno = match status {
                    // shm0 tells a broken link from a peer that has ended.
                    IBV_WC_RETRY_EXC_ERR if self.is_kernels || completion.vendor_err != 0 => {
                        Errno::ETIMEDOUT
                    }
                    IBV_WC_RETRY_EXC_ERR => Errno::ECONNRESET,
                    _ => Errno::EIO,
                };
                let error = Error::new(errno, format!("a request ended with {status:?}"));
                if id & RECEIVE != 0 { self.fail(error) } else { self.lose_sending(error) }
            }
        }
    }

    fn receive_message(&mut self, completion: &ibv_wc, index: u32) -> Result<(), ProtocolError> {
        let has_immediate = completion.wc_flags.contains(IBV_WC_WITH_IMM);
        let word = match (has_immediate, self.iwarp, completion.byte_len) {
            (true, ..) => u32::from_be(completion.imm_data),
            (false, true, 4) => self.memory.get(self.word(index)),
            _ => return Err("it sent something that is no message"),
        };
        self.holds_back = false;
        match Message::parse(word)? {
            Message::Data(length) => {
                self.inbound.arrive(length)?;
                self.arrivals += 1;
            }
            Message::Credit(limit) => {
                self.outbound.credit(limit);
                // A later message's write to the slot may be under way, so it is read only if this
                // one may have filled it.
                if !has_immediate || completion.byte_len > 0 {
                    self.take_target()?;
                }
            }
            Message::Mapped(index) if index < self.own.table.entries() => {
                self.inbound.arrive(0)?;
                self.mappings.learn(index, self.memory.get(table_entry(index)));
            }
            Message::Mapped(_) => return Err("it named an entry past the end of the table"),
            Message::Close => {
                // The end is orderly, even if this end's last credits found the peer gone.
                self.failure = None;
                self.end();
            }
            Message::EndOfData => self.reads = false,
            Message::KeepAlive => {}
        }
        Ok(())
    }

    fn take_target(&mut self) -> Result<(), ProtocolError> {
        let slot = self.outbound.slot() * size_of::<Target>();
        let found: Target = self.memory.get(slot);
        if found.address != 0 && found.length != 0 {
            // The peer fills it again only after this target has been used up.
            self.memory.write(slot, Target::default().as_bytes());
            self.outbound.add(found)?;
        }
        Ok(())
    }

    /// Sends the credits and the end that are due, as far as there is room.
    fn send_control_messages(&mut self) {
        while self.can_post() && self.sender.has_room_for_control() {
            let sent = match self.pending_shutdown.take() {
                Some(message) => self.sender.write_control(&[], self.peer.slots, Some(message)),
                None if self.holds_back => return,
                None if (self.reads || self.writes) && self.inbound.owes() => self.grant(),
                None => return,
            };
            sent.unwrap_or_else(|error| _ = self.refused(&error));
        }
    }

    fn grant(&mut self) -> Result<()> {
        let Grant { limit, half } = self.inbound.grant();
        let (message, slots) = (Some(Message::Credit(limit)), self.peer.slots);
        let Some(half) = half else { return self.sender.write_control(&[], slots, message) };
        let offered = self.for_peer(target(
            &self.memory,
            self.layout.ring + half as usize,
            self.inbound.half_size(),
        ));
        let slot = self.in_peers_slots(u64::from(self.peer_slot) * size_of::<Target>() as u64);
        self.peer_slot = (self.peer_slot + 1) % slots.length;
        self.sender.write_control(offered.as_bytes(), slot, message)
    }

    fn in_peers_slots(&self, offset: u64) -> Target {
        Target { address: self.peer.slots.address.wrapping_add(offset), ..self.peer.slots }
    }

    fn for_peer(&self, target: Target) -> Target {
        if self.peer.big_endian == BIG_ENDIAN { target } else { target.swapped() }
    }

    fn can_post(&self) -> bool {
        !self.over && self.failure.is_none()
    }

    /// The peer has closed, or is gone. What it sent can still be read.
    pub fn end(&mut self) {
        (self.over, self.reads) = (true, false);
    }

    /// Nothing more can be sent. Data may still be among the completions, until they are flushed.
    fn lose_sending(&mut self, error: Error) {
        if self.can_post() {
            log::warn(format_args!("an rsocket's connection has failed: {error}"));
            self.failure = Some(error);
        }
    }

    /// A post has failed, which some devices make it do once the peer is gone.
    fn refused(&mut self, error: &Error) -> Error {
        let error = Error::new(Errno::ECONNRESET, error.cause().to_owned());
        self.lose_sending(error.clone());
        error
    }

    fn fail(&mut self, error: Error) {
        self.lose_sending(error);
        self.end();
    }

    /// Copies out what has arrived. `None` means that there is nothing yet, and 0 the end.
    pub fn read(&mut self, into: &mut Scatter<'_, '_>, peek: bool) -> Result<Option<usize>> {
        if self.inbound.unread() == 0 {
            return match &self.failure {
                _ if self.reads => Ok(None),
                // A peer that has exited has ended its data, as on TCP. Anything else may have cut it.
                Some(error) if error.errno() != Errno::ECONNRESET => Err(error.clone()),
                _ => Ok(Some(0)),
            };
        }
        let copy = |(start, length)| {
            into.fill(length, |at, piece| self.memory.read(self.layout.ring + start + at, piece))
        };
        let copied = self.inbound.parts().into_iter().map(copy).sum();
        if !peek {
            self.inbound.consume(copied);
            self.send_control_messages();
        }
        Ok(Some(copied))
    }

    /// Tells the peer of new mappings, which must come before any later data. Returns whether it could.
    fn prepare_to_write(&mut self) -> Result<bool> {
        self.holds_back = false;
        if !self.writes {
            return Err(Error::new(Errno::EPIPE, "the rsocket has been shut down for sending"));
        } else if !self.can_post() {
            return Err(Error::new(
                Errno::ECONNRESET,
                "the peer has closed the connection, or is gone",
            ));
        }
        while let Some((index, Mapping { offset, target }, announced)) = self.mappings.unannounced()
        {
            if !self.outbound.has_credit() || self.sender.room() == 0 {
                return Ok(false);
            }
            *announced = true;
            let offset =
                if self.peer.big_endian == BIG_ENDIAN { offset } else { offset.swap_bytes() };
            let mapping = Mapping { offset, target: self.for_peer(target) };
            let table = u64::from(self.peer.slots.length) * size_of::<Target>() as u64;
            let entry = self.in_peers_slots(table + u64::from(index) * size_of::<Mapping>() as u64);
            self.outbound.spend(0);
            self.sender.write_control(mapping.as_bytes(), entry, Some(Message::Mapped(index)))?;
        }
        Ok(true)
    }

    /// How much of `data` goes into one request to `to`, when `done` bytes of the call have gone.
    fn portion(&self, data: &Gather<'_>, to: Target, done: usize) -> usize {
        data.left()
            .min(done.clamp(FIRST_REQUEST, LONGEST_REQUEST))
            .min(to.length as usize)
            .min(self.sender.room())
    }

    /// Sends one request's worth of the data, if it can, and returns how much that was.
    pub fn write(&mut self, data: &mut Gather<'_>, done: usize) -> Result<Option<usize>> {
        let ready = self.prepare_to_write()?;
        let Some(to) = self.outbound.target().filter(|_| ready && self.sender.room() > 0) else {
            self.stalls += 1;
            return Ok(None);
        };
        let length = self.portion(data, to, done);
        if length > 0 {
            self.outbound.spend(length as u32);
            self.sender
                .write(data, length, to, Some(Message::Data(length as u32)))
                .map_err(|error| self.refused(&error))?;
        }
        Ok(Some(length))
    }

    /// As [`write`](Self::write), into the peer's mapping at `offset`. 0 means that there is none.
    pub fn write_mapped(
        &mut self,
        data: &mut Gather<'_>,
        done: usize,
        offset: u64,
    ) -> Result<Option<usize>> {
        if self.mappings.find(offset).is_none() {
            self.progress();
        }
        if !self.prepare_to_write()? || self.sender.room() == 0 {
            self.stalls += 1;
            return Ok(None);
        }
        let Some(to) = self.mappings.find(offset).filter(|_| data.left() > 0) else {
            return Ok(Some(0));
        };
        let length = self.portion(data, to, done);
        self.sender.write(data, length, to, None).map_err(|error| self.refused(&error))?;
        Ok(Some(length))
    }

    /// Stops reading, writing or both, and tells the peer what it needs to know.
    pub fn shut_down(&mut self, reading: bool, writing: bool) {
        let was = (self.reads, self.writes);
        (self.reads, self.writes) = (self.reads && !reading, self.writes && !writing);
        match (self.reads, self.writes) {
            now if now == was => {}
            (false, false) => self.pending_shutdown = Some(Message::Close),
            (true, false) => self.pending_shutdown = Some(Message::EndOfData),
            // The completion wakes a thread that waits to read.
            _ => self.probe(),
        }
        self.send_control_messages();
    }

    /// Writes nothing, which fails if the peer is gone and costs it no receive.
    pub fn probe(&mut self) {
        if self.can_post() && self.sender.has_room_for_control() {
            self.sender
                .write_control(&[], self.peer.slots, None)
                .unwrap_or_else(|error| _ = self.refused(&error));
        }
    }

    /// How many requests the peer has yet to take, after a shutdown.
    pub fn undelivered(&self) -> u32 {
        if self.can_post() {
            self.sender.outstanding() + u32::from(self.pending_shutdown.is_some())
        } else {
            0
        }
    }

    pub fn readiness(&self) -> Readiness {
        let (unread, sends) = (self.inbound.unread() > 0, self.writes && self.can_post());
        let mut flags = EpollFlags::empty();
        flags.set(EpollFlags::EPOLLIN, unread || !self.reads);
        flags.set(
            EpollFlags::EPOLLOUT,
            !sends || self.outbound.target().is_some() && self.sender.room() > 0,
        );
        flags.set(EpollFlags::EPOLLRDHUP, !self.reads);
        // Many programs stop at these two, so they wait until the data has been read.
        flags.set(EpollFlags::EPOLLHUP, !unread && !self.reads && !sends);
        flags.set(EpollFlags::EPOLLERR, !unread && !self.reads && self.failure.is_some());
        Readiness { flags, arrivals: self.arrivals, stalls: self.stalls }
    }
}

fn target<D: DataPath>(memory: &Buffer<D>, offset: usize, length: u32) -> Target {
    Target { address: memory.sge(offset, 0).addr, key: memory.rkey(), length }
}

fn table_entry(index: u32) -> usize {
    SLOTS * size_of::<Target>() + index as usize * size_of::<Mapping>()
}
