//! What the way from one port to another does to packets.

use std::time::Duration;

/// A share is counted in these parts.
const PARTS: u32 = 1_000_000;

/// One direction. By default it is sound.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Link {
    /// Whether nothing passes.
    pub is_cut: bool,
    microseconds: u32,
    lost_parts: u32,
}

impl Link {
    /// The longest delay.
    pub const LONGEST_DELAY: Duration = Duration::from_secs(60);

    /// How long a packet takes.
    pub fn delay(self) -> Duration {
        Duration::from_micros(self.microseconds.into())
    }

    /// The share of datagrams that it loses.
    pub fn loss(self) -> f64 {
        f64::from(self.lost_parts) / f64::from(PARTS)
    }

    /// Whether a connection cannot tell it from a sound one.
    pub fn is_clear(self) -> bool {
        !self.is_cut && self.microseconds == 0
    }

    /// Whether it loses the datagram for which this number was drawn.
    pub(super) fn loses(self, draw: impl FnOnce() -> u64) -> bool {
        self.lost_parts != 0 && draw() % u64::from(PARTS) < self.lost_parts.into()
    }

    /// Both round up, so that no small value does nothing.
    pub(crate) fn with_delay(self, delay: Duration) -> Self {
        Self { microseconds: delay.as_nanos().div_ceil(1000) as u32, ..self }
    }

    pub(crate) fn with_loss(self, share: f64) -> Self {
        let parts = (share * f64::from(PARTS)).round() as u32;
        Self { lost_parts: parts.max((share > 0.0).into()), ..self }
    }

    pub(super) fn pack(self) -> u64 {
        u64::from(self.microseconds) << 32
            | u64::from(self.lost_parts << 1 | u32::from(self.is_cut))
    }

    #[inline]
    pub(super) fn unpack(word: u64) -> Self {
        Self {
            is_cut: word & 1 != 0,
            microseconds: (word >> 32) as u32,
            lost_parts: word as u32 >> 1,
        }
    }
}
