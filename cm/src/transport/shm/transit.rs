//! Packets that a link's faults hold up.
//!
//! They wait at their receiver, since their sender may exit. To the two ends that is what the repeats of
//! a real manager come to: a message arrives once its link is back, unless its time has run out by then.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    connection::RESPONSE_TIMEOUT,
    host::Host,
    packet::{ConnectionId, Packet},
};

/// How often a link is looked at while something waits for it.
pub const RECHECK: Duration = Duration::from_millis(10);

/// In order for each connection, with the times at which they were sent.
#[derive(Default)]
pub struct Transit(BTreeMap<ConnectionId, VecDeque<(Instant, Packet)>>);

impl Transit {
    /// Returns the packet if it has arrived, and otherwise keeps it.
    pub fn pass(&mut self, host: &Host, packet: Packet) -> Option<Packet> {
        let (connection, delay) = (packet.connection(), host.delay(packet.ports));
        match self.0.get(&connection).and_then(VecDeque::front) {
            None if delay == Some(Duration::ZERO) => return Some(packet),
            // The requester has given up on a request that never got through.
            Some((_, first)) if delay.is_none() && first.is_request() && packet.is_end() => {
                self.0.remove(&connection);
            }
            _ => self.0.entry(connection).or_default().push_back((Instant::now(), packet)),
        }
        None
    }

    /// Takes the packets that have arrived by now, and says when to ask again.
    pub fn release(&mut self, host: &Host) -> (Vec<Packet>, Option<Instant>) {
        let (now, mut arrived) = (Instant::now(), Vec::new());
        let mut next = now + RECHECK;
        self.0.retain(|_, packets| {
            while let Some((sent, packet)) = packets.front() {
                match host.delay(packet.ports).map(|delay| *sent + delay) {
                    Some(due) if due <= now => {
                        arrived.extend(packets.pop_front().map(|(_, it)| it))
                    }
                    None if *sent + RESPONSE_TIMEOUT <= now => _ = packets.pop_front(),
                    due => {
                        next = due.map_or(next, |due| due.min(next));
                        break;
                    }
                }
            }
            !packets.is_empty()
        });
        (arrived, (!self.0.is_empty()).then_some(next))
    }
}
