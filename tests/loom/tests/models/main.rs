//! The models. Each calls shm0's own code, in the order that its queues do.

#![allow(unsafe_code)]

mod claim;
mod inbox;
mod pool;
mod ready;

use ibvrs_abi::verbs::*;
use ibvrs_loom::{
    model,
    os::Span,
    shared::{Message, Segment},
};

/// A segment serves every execution of a model, since its atomics are only names for loom's.
fn segment() -> &'static Segment {
    leak(Segment::create().unwrap())
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// A message of `length` bytes, whose immediate data is the value of each.
fn message(byte: u8, length: u32, receive: u16) -> (Message, Vec<u8>) {
    let message = Message {
        status: IBV_WC_SUCCESS,
        length,
        flags: IBV_WC_WITH_IMM,
        word: byte.into(),
        is_write: false,
        solicited: false,
        receive,
    };
    (message, vec![byte; length as usize])
}

/// Reads data in a queue.
fn bytes(span: Span) -> Vec<u8> {
    model::reads(span.address);
    // SAFETY: the queues are never unmapped.
    unsafe { std::slice::from_raw_parts(span.address as *const u8, span.length) }.to_vec()
}
