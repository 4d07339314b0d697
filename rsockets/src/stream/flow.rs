//! Flow control, in bytes and in messages. Nothing here does I/O, and nothing trusts the peer.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::wire::{ConnData, ProtocolError, SLOTS, Target};

/// What this end may send.
#[derive(Default)]
pub struct Outbound {
    sent: u16,
    limit: u16,
    /// Credits left unused, for the sake of the messages that need none.
    reserve: u16,
    targets: ArrayVec<Target, SLOTS>,
    /// The slot that the peer fills next.
    slot: usize,
}

impl Outbound {
    /// rdma-core has no receives beyond its credits, and a message that finds none waits for its
    /// program or, on iWARP, ends the connection. So some are kept back. They are under half, as the
    /// peer grants more by halves.
    pub fn new(peer: &ConnData) -> Self {
        let reserve = (peer.credits / 3).min(8);
        Self {
            sent: 0,
            limit: peer.credits,
            reserve,
            targets: [peer.first].into_iter().collect(),
            slot: 1,
        }
    }

    pub fn has_credit(&self) -> bool {
        self.limit.wrapping_sub(self.sent) > self.reserve
    }

    /// Where the next message's data goes, if one may be sent.
    pub fn target(&self) -> Option<Target> {
        self.targets.first().copied().filter(|_| self.has_credit())
    }

    /// Counts a message that wrote `length` bytes to the target.
    pub fn spend(&mut self, length: u32) {
        self.sent = self.sent.wrapping_add(1);
        if let Some(target) = self.targets.first_mut() {
            *target = target.after(length);
        }
        self.targets.retain(|target| target.length > 0);
    }

    pub fn credit(&mut self, limit: u16) {
        self.limit = limit;
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Takes the target that the peer has put in that slot.
    pub fn add(&mut self, target: Target) -> Result<(), ProtocolError> {
        self.slot = (self.slot + 1) % SLOTS;
        self.targets.try_push(target).map_err(|_| "it offers a third buffer while two are unused")
    }
}

/// What this end has received, in a ring that it hands out by halves.
pub struct Inbound {
    size: u32,
    depth: u16,
    /// The unread bytes of each message.
    messages: VecDeque<u32>,
    unread: u32,
    start: u32,
    /// How many more bytes the peer may write.
    granted: u32,
    /// The half that is granted next.
    half: u32,
    consumed: u16,
    /// `consumed`, as the peer knows it.
    told: u16,
}

/// What is due to the peer.
#[derive(Debug, PartialEq)]
pub struct Grant {
    pub limit: u16,
    /// The offset of a half that is free again.
    pub half: Option<u32>,
}

impl Inbound {
    /// The connection data grants `depth` messages, and the first half.
    pub fn new(size: u32, depth: u16) -> Self {
        let messages = VecDeque::with_capacity(depth.into());
        Self {
            size,
            depth,
            messages,
            unread: 0,
            start: 0,
            granted: size / 2,
            half: size / 2,
            consumed: 0,
            told: 0,
        }
    }

    pub fn half_size(&self) -> u32 {
        self.size / 2
    }

    pub fn unread(&self) -> usize {
        self.unread as usize
    }

    /// Counts a message with `length` bytes of data. One without needs no reading.
    pub fn arrive(&mut self, length: u32) -> Result<(), ProtocolError> {
        self.granted = self
            .granted
            .checked_sub(length)
            .ok_or("it sent more bytes than it was given room for")?;
        if self.messages.len() == self.depth.into() {
            return Err("it sent more messages than it had credits for");
        }
        self.unread += length;
        match length {
            0 => self.consumed = self.consumed.wrapping_add(1),
            _ => self.messages.push_back(length),
        }
        Ok(())
    }

    /// The unread bytes, as the offsets and lengths of the ring's two parts.
    pub fn parts(&self) -> [(usize, usize); 2] {
        let first = self.unread.min(self.size - self.start);
        [(self.start as usize, first as usize), (0, (self.unread - first) as usize)]
    }

    pub fn consume(&mut self, length: usize) {
        let mut left = length.min(self.unread()) as u32;
        (self.unread, self.start) = (self.unread - left, (self.start + left) % self.size);
        while let Some(whole) = self.messages.pop_front_if(|message| *message <= left) {
            (left, self.consumed) = (left - whole, self.consumed.wrapping_add(1));
        }
        self.messages.iter_mut().take(1).for_each(|partly| *partly -= left);
    }

    fn has_free_half(&self) -> bool {
        self.size - self.granted - self.unread >= self.half_size()
    }

    pub fn owes(&self) -> bool {
        self.has_free_half() || self.consumed.wrapping_sub(self.told) >= self.depth / 2
    }

    /// Grants all the credits that are due, and a half if one is.
    pub fn grant(&mut self) -> Grant {
        let half = self.has_free_half().then_some(self.half);
        if half.is_some() {
            (self.granted, self.half) =
                (self.granted + self.half_size(), self.half_size() - self.half);
        }
        self.told = self.consumed;
        Grant { limit: self.consumed.wrapping_add(self.depth), half }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a sender against a receiver, with grants delayed at random.
    #[test]
    fn a_stream_never_stalls_and_never_overwrites_what_is_unread() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (size, depth) = (2 * random.u32(1..200), random.u16(16..40));
            let mut inbound = Inbound::new(size, depth);
            let half = |offset: u32| Target { address: offset.into(), key: 0, length: size / 2 };
            let conn_data = ConnData { credits: depth, first: half(0), ..Default::default() };
            let mut outbound = Outbound::new(&conn_data);
            let (mut ring, mut grants) = (vec![None; size as usize], VecDeque::new());
            let (mut written, mut read) = (0u32, 0u32);
            // The first seeds go on until the counts of messages have wrapped.
            for _ in 0..if seed < 2 { 400_000 } else { 5000 } {
                let idle = grants.is_empty() && inbound.unread() == 0 && !inbound.owes();
                assert!(outbound.target().is_some() || !idle, "seed {seed} stalls");
                match (random.u8(..4), outbound.target()) {
                    (0, Some(target)) => {
                        let length = random.u32(1..=target.length.min(1 + seed as u32));
                        for place in &mut ring[target.address as usize..][..length as usize] {
                            assert_eq!(place.replace(written), None, "seed {seed}");
                            written += 1;
                        }
                        outbound.spend(length);
                        inbound.arrive(length).unwrap();
                    }
                    (1, _) => {
                        let length = random.usize(..=inbound.unread());
                        for at in
                            inbound.parts().into_iter().flat_map(|(at, n)| at..at + n).take(length)
                        {
                            assert_eq!(ring[at].take(), Some(read), "seed {seed}");
                            read += 1;
                        }
                        inbound.consume(length);
                    }
                    (2, _) if inbound.owes() => grants.push_back(inbound.grant()),
                    _ => grants.pop_front().into_iter().for_each(|grant| {
                        outbound.credit(grant.limit);
                        grant.half.into_iter().for_each(|at| outbound.add(half(at)).unwrap());
                    }),
                }
            }
            assert!(read > 100, "seed {seed} moved {read} bytes");
        }
    }
}
