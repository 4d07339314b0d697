//! The counters that `ibvrs top` shows. They take no lock, and no atomic instruction while one thread posts
//! to a queue and one polls it.

use ibvrs_abi::verbs::*;

use crate::shared::{U64, now, records, this_thread};

/// How many signalled requests can be outstanding before a send queue's depth is an estimate.
const MARKS: usize = 16;
/// Requests are timed about this often, in nanoseconds, and at least one in [`MOST_SKIPPED`].
const TIMING_PERIOD: u64 = 100_000;
const MOST_SKIPPED: u64 = 256;

records! {
    /// The thread that has a set of counters to itself, or [`Writer::MANY`].
    struct Writer {
        thread: U64,
    }

    /// Of a send queue. What the posting and the polling thread write is in cache lines apart.
    #[repr(align(64))]
    pub struct Sending {
        poster: Writer,
        /// How many requests were posted.
        pub requests: U64,
        /// Their lengths.
        pub bytes: U64,
        signalled: U64,
        /// The value of `signalled` for the next request to time, that for the one being timed, and its start.
        next_timed: U64,
        timed: U64,
        timed_at: U64,
        skipped: U64,
        /// The value of `requests` after each of the latest signalled ones.
        marks: [U64; MARKS],
        poller: Writer,
        completions: U64,
        /// The value of `requests` when the queue last failed or was reset.
        abandoned: U64,
        /// How many have failed, other than by a flush.
        pub errors: U64,
        /// How many were timed from their post until their completion was polled.
        pub times: U64,
        /// The sum of those times, in nanoseconds.
        pub total_time: U64,
        /// The longest of them.
        pub longest_time: U64,
    }

    /// Of a receive queue, or of the receives that a QP takes from its SRQ.
    #[repr(align(64))]
    pub struct Receiving {
        poster: Writer,
        posted: U64,
        _apart: [U64; 6],
        poller: Writer,
        ended: U64,
        /// How many have succeeded.
        pub messages: U64,
        /// The lengths of their messages.
        pub bytes: U64,
        /// How many have failed, other than by a flush.
        pub errors: U64,
    }
}

/// Adds to the counters of one [`Writer`].
#[derive(Clone, Copy)]
struct Adder {
    is_alone: bool,
}

impl Writer {
    const MANY: u64 = 1;

    /// An addition that the first thread is making just as a second one appears may be lost.
    #[inline(always)]
    fn adder(&self) -> Adder {
        let thread = this_thread();
        Adder { is_alone: self.thread.get() == thread || self.meet(thread) }
    }

    #[cold]
    fn meet(&self, thread: u64) -> bool {
        let before = self.thread.get();
        if before != Self::MANY {
            self.thread.set(if before == 0 { thread } else { Self::MANY });
        }
        before == 0
    }
}

impl Adder {
    #[inline(always)]
    fn add(self, counter: &U64, more: u64) -> u64 {
        if !self.is_alone {
            return counter.add(more);
        }
        let sum = counter.get().wrapping_add(more);
        counter.set(sum);
        sum
    }
}

impl Sending {
    /// Counts requests, by their lengths and whether they are signalled, before the device has them.
    #[inline(always)]
    pub(crate) fn post(&self, requests: impl Iterator<Item = (u64, bool)>) {
        let adder = self.poster.adder();
        for (length, is_signalled) in requests {
            let ordinal = adder.add(&self.requests, 1);
            adder.add(&self.bytes, length);
            if is_signalled {
                let count = adder.add(&self.signalled, 1);
                self.marks[count as usize % MARKS].set(ordinal);
                if count >= self.next_timed.get() {
                    self.start_timing(count);
                }
            }
        }
    }

    #[inline(never)]
    fn start_timing(&self, count: u64) {
        let mut skipped = self.skipped.get();
        if self.timed.get() <= self.completions.get() {
            let start = now();
            skipped = match start.wrapping_sub(self.timed_at.get()) < TIMING_PERIOD {
                true => (2 * skipped + 1).min(MOST_SKIPPED),
                false => skipped / 2,
            };
            self.timed_at.set(start);
            self.timed.set(count);
            self.skipped.set(skipped);
        }
        self.next_timed.set(count + 1 + skipped);
    }

    /// Uncounts requests that the device has refused.
    pub(crate) fn take_back(&self, requests: impl Iterator<Item = (u64, bool)>) {
        for (length, is_signalled) in requests {
            self.requests.add(1_u64.wrapping_neg());
            self.bytes.add(length.wrapping_neg());
            self.signalled.add(u64::from(is_signalled).wrapping_neg());
        }
        if self.timed.get() > self.signalled.get() {
            self.timed.set(0_u64);
        }
    }

    #[inline(always)]
    pub(crate) fn complete(&self, status: ibv_wc_status) {
        if status != IBV_WC_SUCCESS {
            self.errors.add((status != IBV_WC_WR_FLUSH_ERR).into());
            return self.abandon();
        }
        if self.poller.adder().add(&self.completions, 1) == self.timed.get() {
            self.end_timing();
        }
    }

    #[inline(never)]
    fn end_timing(&self) {
        let time = now().saturating_sub(self.timed_at.get());
        self.total_time.add(time);
        self.times.add(1);
        self.longest_time.set(self.longest_time.get().max(time));
    }

    /// None of the requests so far is outstanding.
    pub(crate) fn abandon(&self) {
        self.completions.set(self.signalled.get());
        self.abandoned.set(self.requests.get());
    }

    /// How many requests hold a place in the queue: all since the last whose completion was polled.
    pub fn depth(&self) -> u64 {
        let (completions, signalled) = (self.completions.get(), self.signalled.get());
        let mark = |count: u64| self.marks[count as usize % MARKS].get();
        let retired = match signalled.saturating_sub(completions) {
            _ if completions == 0 => 0,
            0 => mark(signalled),
            outstanding if outstanding < MARKS as u64 => mark(completions),
            // The earlier ones are taken to be as far apart as the latest.
            outstanding => {
                let span = mark(signalled).saturating_sub(mark(signalled + 1));
                mark(signalled)
                    .saturating_sub(span.saturating_mul(outstanding) / (MARKS as u64 - 1))
            }
        };
        self.requests.get().saturating_sub(retired.max(self.abandoned.get()))
    }
}

impl Receiving {
    /// Counts receives, or with a negative count those that were refused.
    #[inline(always)]
    pub(crate) fn post(&self, count: i64) {
        self.poster.adder().add(&self.posted, count.cast_unsigned());
    }

    #[inline(always)]
    pub(crate) fn complete(&self, wc: &ibv_wc) {
        let adder = self.poller.adder();
        adder.add(&self.ended, 1);
        if wc.status == IBV_WC_SUCCESS {
            adder.add(&self.messages, 1);
            adder.add(&self.bytes, wc.byte_len.into());
        } else {
            adder.add(&self.errors, (wc.status != IBV_WC_WR_FLUSH_ERR).into());
        }
    }

    pub(crate) fn abandon(&self) {
        self.ended.set(self.posted.get());
    }

    /// How many receives are posted, or have completed without being polled.
    pub fn depth(&self) -> u64 {
        let ended = self.ended.get();
        self.posted.get().saturating_sub(ended)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn the_depth_counts_the_unsignalled_requests_too() {
        for (period, lag) in [(1, 0), (1, 100), (8, 3), (8, 40), (32, 15)] {
            let queue = Sending::new_zeroed();
            for posted in 1..=4000_u64 {
                queue.post([(8, posted % period == 0)].into_iter());
                if posted % period == 0 && posted / period > lag {
                    queue.complete(IBV_WC_SUCCESS);
                }
                let retired = (posted / period).saturating_sub(lag) * period;
                assert_eq!(queue.depth(), posted - retired, "1 in {period}, {lag} behind");
            }
            assert!(queue.times.get() > 0 && queue.bytes.get() == 32_000);
            queue.complete(IBV_WC_RETRY_EXC_ERR);
            assert_eq!((queue.depth(), queue.errors.get()), (0, 1));
        }
    }

    #[test]
    fn threads_that_share_a_queue_lose_no_count() {
        let queue = Receiving::new_zeroed();
        queue.post(1);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..100_000).for_each(|_| queue.post(1)));
            }
        });
        assert_eq!(queue.depth(), 400_001);
    }
}
