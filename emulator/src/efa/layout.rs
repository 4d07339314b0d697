//! What the efa driver and the adapter exchange with a library. All of it is little-endian.

pub mod capability {
    pub const READ: u32 = 1;
    pub const RNR_RETRY: u32 = 1 << 1;
    pub const NOTIFICATIONS: u32 = 1 << 2;
    pub const SOURCE_GID: u32 = 1 << 3;
    pub const WRITE: u32 = 1 << 5;
    pub const UNSOLICITED: u32 = 1 << 6;
    pub const WIDE_IDS: u32 = 1 << 9;
}

pub const SEND: u8 = 0;
pub const READ: u8 = 1;
pub const WRITE: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Flushed = 1,
    Unsupported = 3,
    BadAh = 4,
    BadKey = 5,
    BadLength = 6,
    RemoteBadAddress = 7,
    RemoteAbort = 8,
    RemoteBadQp = 9,
    RemoteNotReady = 10,
    RemoteBadLength = 11,
    RemoteFailure = 12,
    Unreachable = 15,
}

layouts! {
    /// A 64-byte WQE has only the first two descriptors. Inline data takes their place.
    struct SendWqe {
        id: u16,
        /// The operation, and above it the bits of `operation`.
        control: u8,
        flags: u8,
        qp: u16,
        length: u16,
        immediate: u32,
        ah: u16,
        hints: u8,
        reserved: u8,
        qkey: u32,
        reserved2: [u8; 6],
        wide_id: [u8; 6],
        descriptors: [Descriptor; 6],
    }

    struct Descriptor {
        length: u32,
        key: u32,
        address: u64,
    }

    struct ReceiveDescriptor {
        address: u64,
        id: u16,
        length: u16,
        /// The key's 24 bits, and the bits for a receive's first and last descriptor.
        key: u32,
    }

    struct Cqe {
        id: u16,
        status: u8,
        flags: u8,
        qp: u16,
        /// In the completion of a send, these three are the rest of a wide id.
        length: u16,
        ah: u16,
        source_qp: u16,
        immediate: u32,
        /// The source's GID, or the upper half of a write's length.
        more: [u8; 16],
    }

    struct ContextReply {
        mask: u32,
        commands: u32,
        sub_cqs: u16,
        inline_size: u16,
        send_queue_bytes: u32,
        batch: u16,
        least_sends: u16,
        wide_inline_size: u16,
        reserved: u16,
    }

    struct DeviceReply {
        mask: u32,
        sends: u32,
        receives: u32,
        send_buffers: u16,
        receive_buffers: u16,
        rdma_size: u32,
        capabilities: u32,
    }

    struct CqRequest {
        mask: u32,
        entry_size: u32,
        sub_cqs: u16,
        flags: u8,
        reserved: [u8; 5],
    }

    struct CqReply {
        mask: u32,
        reserved: u32,
        ring_key: u64,
        ring_size: u64,
        number: u32,
        doorbell_offset: u32,
        doorbell_key: u64,
    }

    struct QpRequest {
        mask: u32,
        receive_bytes: u32,
        send_bytes: u32,
        driver_type: u32,
        flags: u16,
        level: u8,
        reserved: [u8; 5],
    }

    struct QpReply {
        mask: u32,
        receive_doorbell_offset: u32,
        send_doorbell_offset: u32,
        send_offset: u32,
        receive_key: u64,
        receive_size: u64,
        receive_doorbell_key: u64,
        send_doorbell_key: u64,
        send_key: u64,
        send_sub_cq: u16,
        receive_sub_cq: u16,
        reserved: u32,
    }
}

const _: () =
    assert!(size_of::<SendWqe>() == 128 && size_of::<Cqe>() == 32 && size_of::<QpReply>() == 64);

impl SendWqe {
    pub fn operation(&self) -> u8 {
        self.control & 15
    }

    pub fn has_immediate(&self) -> bool {
        self.control & 0x10 != 0
    }

    pub fn is_inline(&self) -> bool {
        self.control & 0x20 != 0
    }

    /// Those of local memory, which come after that of the remote.
    pub fn local(&self) -> &[Descriptor] {
        &self.descriptors[usize::from(self.operation() != SEND)..]
    }
}
