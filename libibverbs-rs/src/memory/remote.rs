//! What a peer needs to reach memory, and what it may do there.

use std::{
    fmt,
    ops::{BitOr, RangeBounds},
};

use ibvrs_abi::verbs::*;
use zerocopy::{
    FromBytes, IntoBytes,
    network_endian::{U32, U64},
    transmute,
};

use super::part;

/// What peers may do to memory, and how the device reaches it. Flags are joined with `|`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(alias = "ibv_access_flags")]
pub struct Access(pub(crate) ibv_access_flags);

impl Access {
    /// Nothing, except through a [`Window`](crate::Window).
    pub const NONE: Self = Self(ibv_access_flags::empty());
    /// RDMA reads.
    #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
    pub const READ: Self = Self(IBV_ACCESS_REMOTE_READ);
    /// RDMA writes.
    #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
    pub const WRITE: Self = Self(IBV_ACCESS_REMOTE_WRITE);
    /// Fetch-and-add and compare-and-swap.
    #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
    pub const ATOMIC: Self = Self(IBV_ACCESS_REMOTE_ATOMIC);

    /// Lets the adapter's reads and writes of the memory pass each other on the bus, which some hosts need for
    /// full bandwidth. A completion still comes after its data. But a flag that a peer writes after some
    /// data may be seen before it. A device that lacks this ignores it.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub const RELAXED_ORDERING: Self = Self(IBV_ACCESS_RELAXED_ORDERING);
    /// Pins nothing: the device faults pages in when it needs them. So the memory can be larger than the limit
    /// on locked memory, or than the machine's. It needs a device that
    /// [has this](crate::Limits::on_demand_paging).
    #[doc(alias = "IBV_ACCESS_ON_DEMAND")]
    pub const ON_DEMAND: Self = Self(IBV_ACCESS_ON_DEMAND);

    /// What it lets peers do.
    pub(crate) fn rights(self) -> Self {
        Self(self.0 & (Self::READ | Self::WRITE | Self::ATOMIC).0)
    }

    /// How it has the device reach the memory.
    pub(crate) fn manner(self) -> Self {
        Self(self.0 & (Self::RELAXED_ORDERING | Self::ON_DEMAND).0)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A range of a peer's memory, with the key to it. Its owner sends it to the peer, as
/// [bytes](Self::to_bytes) or with the `serde` feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Remote {
    address: u64,
    length: u64,
    key: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire(U64, U64, U32);

impl Remote {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 20;

    /// One from its parts, such as a C program sends them.
    #[inline]
    pub fn new(address: u64, length: u64, key: u32) -> Self {
        Self { address, length, key }
    }

    /// The address by which requests name its first byte.
    #[inline]
    #[doc(alias = "remote_addr")]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> u64 {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Its rkey.
    #[inline]
    #[doc(alias = "rkey")]
    pub fn key(&self) -> u32 {
        self.key
    }

    /// A part of it, unless the range is out of bounds. The bounds are a peer's word, so this does
    /// not panic.
    #[inline]
    pub fn get(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        let range = part(range, usize::try_from(self.length).unwrap_or(usize::MAX))?;
        Some(Self::new(self.address.checked_add(range.start as u64)?, range.len() as u64, self.key))
    }

    /// The address, the length and the key, in network byte order.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        transmute!(Wire(self.address.into(), self.length.into(), self.key.into()))
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let Wire(address, length, key) = transmute!(bytes);
        Self::new(address.get(), length.get(), key.get())
    }
}
