//! What the device offers. The layout of shared memory follows from these.

/// The version of everything that endpoints share. Those of two versions refuse each other.
pub const VERSION: u64 = 5;

/// A QP number is an endpoint's slot in the fabric, above the QP's index in that endpoint.
pub const QP_INDEX_BITS: u32 = 14;
pub const SLOT_BITS: u32 = 24 - QP_INDEX_BITS;
/// The first and the last slot would give the QP numbers that the specification reserves.
pub const SLOTS: std::ops::Range<u32> = 1..(1 << SLOT_BITS) - 1;

// For each endpoint.
/// SRQs count as QPs, and windows as regions.
pub const MAX_QP: usize = 1 << QP_INDEX_BITS;
pub const MAX_CQ: usize = 1 << 14;
pub const MAX_MR: usize = 1 << 18;
pub const MAX_PD: usize = 1 << 16;
pub const MAX_AH: usize = 1 << 24;

pub const MAX_WR: u32 = 1 << 15;
pub const MAX_SGE: u32 = 30;
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 30;
pub const MAX_RD_ATOMIC: i32 = 16;

/// The adapters of one host, and of all of a fabric's. Each has one port.
pub const MAX_DEVICES: u8 = 8;
pub const MAX_PORTS: usize = 1024;
/// The IP addresses of a port.
pub const MAX_ADDRESSES: usize = 31;
/// What `gethostname` has room for.
pub const LONGEST_HOST_NAME: usize = 63;
/// The longest datagram.
pub const MTU: u32 = 4096;
/// How many entries a port's P_Key table has, and on InfiniBand its GID table.
pub const TABLE_LENGTH: usize = 8;
/// How many times QPs can be attached to multicast groups, in the whole fabric.
pub const MAX_ATTACHMENTS: usize = 1024;
