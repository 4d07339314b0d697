//! A message that has been received.

use std::{fmt, ops::Deref, sync::Mutex};

use ibvrs_core::lock;
use libibverbs_rs::Buffer;

use super::queues::Receiver;

/// The bytes of a message, where the device put them.
///
/// It occupies one of its connection's [receives](crate::Options::receive_depth) until it is
/// dropped, so copy what is to be kept.
pub struct Message<'a> {
    /// `None` only while it is being dropped.
    buffer: Option<Buffer>,
    immediate: Option<u32>,
    receiver: &'a Mutex<Receiver>,
}

impl<'a> Message<'a> {
    pub(super) fn new(
        buffer: Buffer,
        immediate: Option<u32>,
        receiver: &'a Mutex<Receiver>,
    ) -> Self {
        Self { buffer: Some(buffer), immediate, receiver }
    }

    /// The [immediate data](libibverbs_rs::Request::immediate) that it came with. A peer's write
    /// with such data arrives as an empty message.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message<'_> {
    fn drop(&mut self) {
        // The queue has room, so only a QP that has stopped refuses.
        let _ = self.buffer.take().map(|buffer| lock(self.receiver).offer(buffer));
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("len", &self.len()).finish_non_exhaustive()
    }
}
