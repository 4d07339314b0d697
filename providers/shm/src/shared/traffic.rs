//! Counts of what an endpoint has sent and received, as its port's cable would see it.

use std::{
    ops::Add,
    sync::atomic::{AtomicU64, Ordering::*},
};

use super::{QpRecord, Segment};

/// Messages, and their payload. The answer to a read or an atomic adds bytes but no message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Traffic {
    pub sent: u64,
    pub sent_bytes: u64,
    pub received: u64,
    pub received_bytes: u64,
}

impl Traffic {
    pub(crate) fn from_array([sent, sent_bytes, received, received_bytes]: [u64; 4]) -> Self {
        Self { sent, sent_bytes, received, received_bytes }
    }

    pub(crate) fn to_array(self) -> [u64; 4] {
        [self.sent, self.sent_bytes, self.received, self.received_bytes]
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self::from_array(std::array::from_fn(|at| with(self.to_array()[at], other.to_array()[at])))
    }

    pub(crate) fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }
}

crate::shared_struct! {
    /// A [`Traffic`] that anyone may add to.
    pub struct Totals {
        counts: [AtomicU64; 4],
    }
}

impl Totals {
    pub fn get(&self) -> Traffic {
        Traffic::from_array(self.counts.each_ref().map(|count| count.load(SeqCst)))
    }

    pub fn add(&self, more: Traffic) {
        self.counts.iter().zip(more.to_array()).for_each(|(to, it)| _ = to.fetch_add(it, SeqCst));
    }

    pub fn raise_to(&self, least: Traffic) {
        self.counts.iter().zip(least.to_array()).for_each(|(to, it)| _ = to.fetch_max(it, SeqCst));
    }
}

impl QpRecord {
    /// `read` loads a count, and may clear it.
    pub fn traffic(&self, read: impl Fn(&AtomicU64) -> u64) -> Traffic {
        let (sending, served) = (&self.sending, &self.requests.served);
        // In this order, a request that completes meanwhile makes neither direction too large.
        let (all, fetched) = (sending.tally.bytes.load(SeqCst), read(&sending.fetched_bytes));
        Traffic {
            sent: sending.tally.done.load(SeqCst),
            sent_bytes: all.saturating_sub(fetched).wrapping_add(read(&served.fetched_bytes)),
            received: read(&served.requests),
            received_bytes: fetched.wrapping_add(read(&served.placed_bytes)),
        }
    }
}

impl Segment {
    /// A QP that is being destroyed meanwhile may be left out, but is never counted twice.
    pub fn traffic(&self) -> Traffic {
        let departed = self.departed_traffic.get();
        let records = self.existing.iter().filter_map(|index| self.qp(index));
        records.fold(departed, |sum, (record, _)| sum + record.traffic(|count| count.load(SeqCst)))
    }
}
