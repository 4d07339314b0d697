//! What processes write to each other's FIFOs: a message, and the connection that it belongs to.

use ibvrs_core::log;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    folder::ProcessId,
    message::{Message, Wire},
};
use crate::transport::Handle;

/// Starts every packet, so that stray bytes in a FIFO cost no packet but their own.
const MAGIC: [u8; 8] = *b"ibvrs cm";

/// A connection, as one of its ends names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId {
    pub peer: ProcessId,
    /// Whether this end sent the request.
    pub is_active: bool,
    /// The id that did.
    pub active_id: Handle,
}

#[derive(FromBytes, IntoBytes, Immutable, Default)]
#[repr(C)]
pub struct Packet {
    magic: [u8; 8],
    sender: u64,
    active_id: Handle,
    /// The id that a request is for.
    pub listener: Handle,
    /// The sender's and the receiver's.
    pub ports: [u16; 2],
    from_active: u16,
    is_end: u16,
    message: Wire,
}

// Only then is a write whole, or not made at all, among those of other processes.
const _: () = assert!(size_of::<Packet>() <= libc::PIPE_BUF);

impl Packet {
    /// Without a message it is the sender's last on the connection.
    pub fn new(
        sender: ProcessId,
        connection: ConnectionId,
        ports: [u16; 2],
        message: Option<&Message>,
    ) -> Self {
        Self {
            magic: MAGIC,
            sender: sender.0,
            active_id: connection.active_id,
            listener: 0,
            ports,
            from_active: connection.is_active.into(),
            is_end: message.is_none().into(),
            message: message.map(Message::encode).unwrap_or_default(),
        }
    }

    /// As the receiver names it.
    pub fn connection(&self) -> ConnectionId {
        let (peer, is_active) = (ProcessId(self.sender), self.from_active == 0);
        ConnectionId { peer, is_active, active_id: self.active_id }
    }

    pub fn is_end(&self) -> bool {
        self.is_end != 0
    }

    pub fn is_request(&self) -> bool {
        matches!(self.message(false), Some(Ok(Message::Request { .. })))
    }

    /// Its message to an id of this kind, or what is wrong with that.
    pub fn message(&self, to_datagram: bool) -> Option<Result<Message, &'static str>> {
        (!self.is_end()).then(|| Message::parse(self.message.as_bytes(), to_datagram))
    }

    /// Takes the whole packets out of `bytes`, and leaves what may be the start of another.
    pub fn extract(bytes: &mut Vec<u8>) -> Vec<Self> {
        let (mut packets, mut rest) = (Vec::new(), &bytes[..]);
        while let Ok((packet, after)) = Self::read_from_prefix(rest) {
            if packet.magic == MAGIC {
                packets.push(packet);
                rest = after;
            } else {
                rest = &rest[1..];
            }
        }
        let used = bytes.len() - rest.len();
        if used != size_of_val(&packets[..]) {
            log::warn(format_args!("shm0's connection manager ignores bytes that are no message"));
        }
        bytes.drain(..used);
        packets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_are_found_among_stray_bytes_and_across_reads() {
        let packet = |active_id| {
            let connection = ConnectionId { peer: ProcessId(2), is_active: true, active_id };
            Packet::new(ProcessId(1), connection, [1; 2], Some(&Message::ReadyToUse))
                .as_bytes()
                .to_vec()
        };
        let stream =
            [b"stray".to_vec(), packet(1), vec![0xff; 1000], packet(2), packet(3)].concat();
        let (mut bytes, mut active_ids) = (Vec::new(), Vec::new());
        for piece in stream.chunks(100) {
            bytes.extend(piece);
            active_ids
                .extend(Packet::extract(&mut bytes).iter().map(|it| it.connection().active_id));
        }
        assert_eq!((active_ids, bytes), (vec![1, 2, 3], vec![]));
    }
}
