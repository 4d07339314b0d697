//! What mlx5_ib and the adapter exchange with a library. The adapter's own fields are big-endian.

use zerocopy::big_endian::{U16, U32, U64};

/// A send queue is made of blocks, and a WQE of segments.
pub const BLOCK: usize = 64;
pub const SEGMENT: usize = 16;
/// Ends a list of receive buffers.
pub const INVALID_LKEY: u32 = 0x100;
pub const INLINE: u32 = 1 << 31;

/// The words of a doorbell record.
pub const RECEIVES_POSTED: u64 = 0;
pub const BLOCKS_POSTED: u64 = 4;
pub const CQES_READ: u64 = 0;
pub const ARMING: u64 = 4;

pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const UMR: u8 = 0x25;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalQpOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    WindowBind = 0x06,
    BadResponse = 0x10,
    LocalAccess = 0x11,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CqeKind {
    Request = 0,
    WriteImmediate = 1,
    Send = 2,
    SendImmediate = 3,
    SendInvalidate = 4,
    Resize = 5,
    RequestError = 13,
    ResponseError = 14,
    Invalid = 15,
}

layouts! {
    struct Control {
        modifier: u8,
        index: U16,
        opcode: u8,
        /// The QP's number, and below it the WQE's size in segments.
        qp_and_size: U32,
        signature: u8,
        reserved: U16,
        flags: u8,
        immediate: U32,
    }

    struct Data {
        length: U32,
        key: U32,
        address: U64,
    }

    struct Remote {
        address: U64,
        key: U32,
        reserved: U32,
    }

    struct Operands {
        swap_or_add: U64,
        compare: U64,
    }

    struct AddressVector {
        qkey: U32,
        reserved: U32,
        /// Bit 31 says that the fields after the first 16 bytes are there.
        qp: U32,
        rate_and_level: u8,
        path_bits: u8,
        lid: U16,
        reserved2: U32,
        mac: [u8; 6],
        traffic_class: u8,
        hop_limit: u8,
        /// Bit 30 asks for a GRH. The source's index and the flow label are below it.
        route: U32,
        gid: [u8; 16],
    }

    /// What follows the control segment of a UMR that changes a window.
    struct WindowChange {
        flags: u8,
        reserved: [u8; 7],
        mask: U64,
        reserved2: [u8; 32],
        free: u8,
        reserved3: u8,
        access: u8,
        reserved4: u8,
        qp_and_variant: U32,
        reserved5: U64,
        start: U64,
        length: U64,
        reserved6: [u8; 32],
        target: Data,
    }

    struct Cqe {
        reserved: [u8; 22],
        source_lid: U16,
        /// Whether there is a GRH, the service level and the source QP.
        source: U32,
        reserved2: U32,
        user_index: U32,
        immediate: U32,
        reserved3: U32,
        length: U32,
        /// An error has its syndrome in the last byte.
        timestamp: U64,
        opcode_and_qp: U32,
        index: U16,
        signature: u8,
        kind_and_owner: u8,
    }

    struct ContextRequest {
        registers: u32,
        fast_registers: u32,
        flags: u32,
        mask: u32,
        cqe_version: u8,
        reserved: [u8; 7],
        capabilities: u64,
    }

    struct ContextReply {
        qps: u32,
        register_size: u32,
        static_registers: u32,
        cache_line: u32,
        longest_send: u16,
        longest_receive: u16,
        send_blocks: u32,
        receives: u32,
        shared_receives: u32,
        ports: u16,
        flow_actions: u16,
        mask: u32,
        length: u32,
        cqe_version: u8,
        commands: u8,
        least_inline: u8,
        clock_versions: u8,
        clock_offset: u64,
        log_uar_size: u32,
        uars_per_page: u32,
        dynamic_registers: u32,
        null_key: u32,
    }

    /// The page that says how the adapter's clock relates to the time of day.
    struct ClockInfo {
        sequence: u64,
        nanoseconds: u64,
        cycles: u64,
        fraction: u64,
        multiplier: u32,
        shift: u32,
        mask: u64,
    }

    struct CqRequest {
        buffer: u64,
        record: u64,
        entry_size: u32,
        compresses: u8,
        format: u8,
        flags: u16,
        uar: u16,
        reserved: [u8; 6],
    }

    struct ResizeRequest {
        buffer: u64,
        entry_size: u16,
        reserved: [u8; 6],
    }

    struct SrqRequest {
        buffer: u64,
        record: u64,
        flags: u32,
        reserved: u32,
        user_index: u32,
        reserved2: u32,
    }

    struct QpRequest {
        buffer: u64,
        record: u64,
        send_blocks: u32,
        receives: u32,
        receive_shift: u32,
        flags: u32,
        user_index: u32,
        uar: u32,
        send_buffer: u64,
        options: u64,
    }
}

const _: () = assert!(size_of::<Cqe>() == 64 && size_of::<AddressVector>() == 48);
const _: () = assert!(size_of::<WindowChange>() == 128 && size_of::<ContextReply>() == 72);
