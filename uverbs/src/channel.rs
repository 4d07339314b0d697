//! Completion channels for adapters, whose CQs are armed with the number of events read so far.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ibvrs_core::{Cookie, Result, lock};
use rustc_hash::FxHashMap;

use crate::{Uverbs, read_cq_event, refused};

type Counts = Arc<Mutex<FxHashMap<Cookie, Arc<AtomicU32>>>>;

/// A completion channel that counts each CQ's events.
#[derive(Debug)]
pub struct Channel {
    fd: OwnedFd,
    counts: Counts,
}

/// How many of one CQ's events have been read.
#[derive(Debug)]
pub struct Sequence {
    count: Arc<AtomicU32>,
    listed: Option<(Counts, Cookie)>,
}

impl Channel {
    /// `CREATE_COMP_CHANNEL`.
    pub fn create(uverbs: &Uverbs) -> Result<Self> {
        Ok(Self { fd: uverbs.create_channel().map_err(refused)?, counts: Counts::default() })
    }

    /// Takes the next event. The thread may be cancelled while it waits.
    pub fn event(&self) -> Result<Cookie> {
        let cookie = read_cq_event(self.fd.as_fd()).map_err(refused)?;
        self.count(cookie);
        Ok(cookie)
    }

    /// A frame that cancelling unwinds may own nothing.
    #[inline(never)]
    fn count(&self, cookie: Cookie) {
        lock(&self.counts).get(&cookie).map(|count| count.fetch_add(1, Relaxed));
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Sequence {
    /// Starts to count the events that carry `cookie`.
    pub fn new(channel: Option<&Channel>, cookie: Cookie) -> Self {
        let count = Arc::<AtomicU32>::default();
        channel.map(|channel| lock(&channel.counts).insert(cookie, count.clone()));
        Self { count, listed: channel.map(|channel| (channel.counts.clone(), cookie)) }
    }

    /// The two bits by which the adapter tells a new request to arm from a repeated one.
    #[inline(always)]
    pub fn get(&self) -> u32 {
        self.count.load(Relaxed) & 3
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        if let Some((counts, cookie)) = &self.listed {
            lock(counts).remove(cookie);
        }
    }
}
