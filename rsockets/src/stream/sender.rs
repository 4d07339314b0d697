//! A stream's send queue, and the buffer that holds data until it has been written.

use std::sync::Arc;

use ibvrs_abi::verbs::*;
use ibvrs_core::Result;

use super::wire::{Mapping, Message, Target};
use crate::{
    buffer::{Buffer, Gather},
    options::LOW_WATER,
    verbs::{DataPath, Operation, Payload, Queues, SendWr},
};

/// Entries of the queue that data may not use, so that credits and the end always get through.
pub const RESERVE: u32 = 8;
/// The size of the largest payload that is not data.
const CONTROL_SIZE: usize = size_of::<Mapping>();

/// Entries of the queue and bytes of the ring. A completion's id says how many it frees.
#[derive(Clone, Copy, Default)]
struct Load {
    entries: u32,
    bytes: u32,
}

pub struct Sender<D: DataPath> {
    queues: Arc<D::Queues>,
    /// The ring, and then a control message for each entry of the queue.
    buffer: Buffer<D>,
    capacity: Load,
    used: Load,
    /// The part of that which no completion will free yet. Most requests ask for none.
    unsignalled: Load,
    head: usize,
    next_control: usize,
    inline: usize,
    /// Messages are sends, for want of immediate data.
    separate_messages: bool,
}

impl<D: DataPath> Sender<D> {
    pub fn new(
        device: &D,
        queues: Arc<D::Queues>,
        entries: u32,
        bytes: u32,
        inline: u32,
    ) -> Result<Self> {
        Ok(Self {
            queues,
            buffer: Buffer::new(
                device,
                bytes as usize + entries as usize * CONTROL_SIZE,
                ibv_access_flags::empty(),
            )?,
            capacity: Load { entries, bytes },
            used: Load::default(),
            unsignalled: Load::default(),
            head: 0,
            next_control: 0,
            inline: inline as usize,
            separate_messages: device.attributes().is_iwarp(),
        })
    }

    fn has_entries(&self, reserve: u32) -> bool {
        self.used.entries + 2 + reserve <= self.capacity.entries
    }

    pub fn has_room_for_control(&self) -> bool {
        self.has_entries(0)
    }

    /// How many bytes of data one request could take now.
    pub fn room(&self) -> usize {
        let free = (self.capacity.bytes - self.used.bytes) as usize;
        if free >= LOW_WATER && self.has_entries(RESERVE) { free } else { 0 }
    }

    /// How many requests a completion is still due for. After a control message, that is all of them.
    pub fn outstanding(&self) -> u32 {
        self.used.entries - self.unsignalled.entries
    }

    pub fn complete(&mut self, id: u64) {
        self.used.entries -= (id >> 32) as u32;
        self.used.bytes -= id as u32;
    }

    /// Writes `length` bytes of data, for which there is [`room`](Self::room).
    pub fn write(
        &mut self,
        data: &mut Gather<'_>,
        length: usize,
        to: Target,
        message: Option<Message>,
    ) -> Result<()> {
        let mut first = data.take(length);
        if first.len() == length && length <= self.inline {
            return self.post(Payload::Inline(first), 0, to, message, false);
        }
        let (size, start) = (self.capacity.bytes as usize, self.head);
        let mut left = length;
        while left > 0 {
            let fits;
            (fits, first) = first.split_at(first.len().min(size - self.head));
            self.buffer.write(self.head, fits);
            (self.head, left) = ((self.head + fits.len()) % size, left - fits.len());
            if first.is_empty() {
                first = data.take(left);
            }
        }
        let before_end = length.min(size - start);
        let sges = [self.buffer.sge(start, before_end), self.buffer.sge(0, length - before_end)];
        self.post(Payload::Registered(sges), length as u32, to, message, false)
    }

    /// Writes a target, a mapping or nothing. It always completes, and so accounts for all before it.
    pub fn write_control(
        &mut self,
        bytes: &[u8],
        to: Target,
        message: Option<Message>,
    ) -> Result<()> {
        let payload = self.small(bytes);
        self.post(payload, 0, to, message, true)
    }

    fn small<'a>(&mut self, bytes: &'a [u8]) -> Payload<'a> {
        if bytes.len() <= self.inline {
            return Payload::Inline(bytes);
        }
        let at = self.capacity.bytes as usize + self.next_control * CONTROL_SIZE;
        self.next_control = (self.next_control + 1) % self.capacity.entries as usize;
        self.buffer.write(at, bytes);
        Payload::Registered([self.buffer.sge(at, bytes.len()), ibv_sge::default()])
    }

    fn post(
        &mut self,
        payload: Payload<'_>,
        bytes: u32,
        to: Target,
        message: Option<Message>,
        signal: bool,
    ) -> Result<()> {
        let word = message.map(Message::encode);
        let (immediate, separate) =
            if self.separate_messages { (None, word.map(u32::to_ne_bytes)) } else { (word, None) };
        let skips_write = separate.is_some() && matches!(payload, Payload::Inline([]));
        let entries = 1 + u32::from(separate.is_some() && !skips_write);
        for load in [&mut self.used, &mut self.unsignalled] {
            *load = Load { entries: load.entries + entries, bytes: load.bytes + bytes };
        }
        // What is unsignalled stays under a quarter, so a full queue or ring has a completion coming.
        let due = self.unsignalled.entries >= self.capacity.entries / 4
            || self.unsignalled.bytes >= self.capacity.bytes / 4;
        let freed = (signal || due).then(|| std::mem::take(&mut self.unsignalled));
        let id = freed.map(|load| u64::from(load.entries) << 32 | u64::from(load.bytes));

        let write = SendWr {
            id,
            payload,
            operation: Operation::Write { address: to.address, rkey: to.key, immediate },
        };
        let Some(word) = &separate else { return self.queues.send(write, None) };
        let send = SendWr { id, payload: self.small(word), operation: Operation::Send };
        match skips_write {
            true => self.queues.send(send, None),
            false => self.queues.send(SendWr { id: None, ..write }, Some(send)),
        }
    }
}
