//! What the two ends of a stream send each other.
//!
//! Each end hands the other one half of its receive buffer at a time, as a [`Target`]. Data is
//! written straight into that, and a 32-bit [`Message`] says how much. The message is the write's
//! immediate data; iWARP has none, so there it is a send that follows.

use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    network_endian::{U16, U32, U64},
};

/// Why a peer's bytes cannot be accepted.
pub type ProtocolError = &'static str;

/// How many targets an end can hold for its peer.
pub const SLOTS: usize = 2;

/// A range of the peer's memory. In a slot it is in the byte order of the slot's owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

impl Target {
    pub fn swapped(self) -> Self {
        Self {
            address: self.address.swap_bytes(),
            key: self.key.swap_bytes(),
            length: self.length.swap_bytes(),
        }
    }

    /// What is left after `length` bytes of it.
    pub fn after(self, length: u32) -> Self {
        Self {
            address: self.address.wrapping_add(length.into()),
            length: self.length.saturating_sub(length),
            ..self
        }
    }
}

/// A target of `riomap`, under the offset by which `riowrite` names it. A table of these follows
/// the slots.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mapping {
    pub offset: u64,
    pub target: Target,
}

/// The size of that table, in a byte: up to 128 as it is, and above that in units of 256.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TableSize(u8);

impl TableSize {
    /// The largest size that is not above `entries`.
    pub fn near(entries: u32) -> Self {
        Self(if entries <= 128 { entries } else { 128 | (entries >> 8).min(127) } as u8)
    }

    pub fn entries(self) -> u32 {
        if self.0 <= 128 { self.0.into() } else { u32::from(self.0 & 127) << 8 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    /// This many bytes have been written to the current target.
    Data(u32),
    /// The receiver may send until it has sent this many messages. A slot may have been filled too.
    Credit(u16),
    /// This entry of the table has been filled.
    Mapped(u32),
    /// The sender will neither send nor read any more.
    Close,
    KeepAlive,
    /// It will not send any more.
    EndOfData,
}

impl Message {
    const VALUE: u32 = (1 << 29) - 1;

    pub fn encode(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(length) => (0, length),
            Self::Credit(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index),
            Self::Close => (7, 0),
            Self::KeepAlive => (7, 1),
            Self::EndOfData => (7, 2),
        };
        kind << 29 | value
    }

    pub fn parse(word: u32) -> Result<Self, ProtocolError> {
        Ok(match (word >> 29, word & Self::VALUE) {
            (0, length) => Self::Data(length),
            // The count wraps at 16 bits, and rdma-core leaves the carry in.
            (4, limit) => Self::Credit(limit as u16),
            (6, index) => Self::Mapped(index),
            (7, 0) => Self::Close,
            (7, 1) => Self::KeepAlive,
            (7, 2) => Self::EndOfData,
            _ => return Err("a message is of no known kind"),
        })
    }
}

/// The connection data: the private data of a request, and of its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ConnData {
    pub big_endian: bool,
    /// How many messages the peer may send at first.
    pub credits: u16,
    /// The sender's slots. The length is their number.
    pub slots: Target,
    pub table: TableSize,
    /// The first target, which counts as having been in slot 0.
    pub first: Target,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnDataBytes {
    version: u8,
    flags: u8,
    credits: U16,
    reserved: [u8; 3],
    table: u8,
    targets: [TargetBytes; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TargetBytes(U64, U32, U32);

impl ConnData {
    const VERSION: u8 = 1;
    const BIG_ENDIAN: u8 = 1 << 0;
    const HAS_TABLE: u8 = 1 << 1;

    pub fn encode(&self) -> ConnDataBytes {
        ConnDataBytes {
            version: Self::VERSION,
            flags: Self::HAS_TABLE | if self.big_endian { Self::BIG_ENDIAN } else { 0 },
            credits: self.credits.into(),
            reserved: [0; 3],
            table: self.table.0,
            targets: [self.slots, self.first]
                .map(|t| TargetBytes(t.address.into(), t.key.into(), t.length.into())),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ProtocolError> {
        let (found, _) =
            ConnDataBytes::read_from_prefix(bytes).map_err(|_| "its private data is too short")?;
        let [slots, first] = found.targets.map(|TargetBytes(address, key, length)| Target {
            address: address.get(),
            key: key.get(),
            length: length.get(),
        });
        if found.version != Self::VERSION {
            return Err("it does not speak version 1 of rsockets");
        } else if found.credits.get() == 0 || first.length == 0 || (slots.length as usize) < SLOTS {
            return Err("its private data leaves no room to send");
        }
        Ok(Self {
            big_endian: found.flags & Self::BIG_ENDIAN != 0,
            credits: found.credits.get(),
            slots,
            table: TableSize(if found.flags & Self::HAS_TABLE != 0 { found.table } else { 0 }),
            first,
        })
    }
}
